"""The ledger of nested dicts, against deep copies."""

import copy

from hypothesis import given, settings
from hypothesis import strategies as st

from statefx._state import ledger

KEYS, LEAVES = st.sampled_from("abc"), st.integers(0, 3)  # Equal small ints are one object.
VALUES = st.recursive(LEAVES, lambda inner: st.dictionaries(KEYS, inner), max_leaves=8)
EDITS = st.lists(st.tuples(st.lists(KEYS, max_size=2), KEYS, st.none() | VALUES), max_size=5)


def flat(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {inner: leaf for key, value in tree.items() for inner, leaf in flat(value, (*path, key)).items()}


def dicts(tree):
    return [tree, *(inner for value in tree.values() if isinstance(value, dict) for inner in dicts(value))]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(KEYS, VALUES), EDITS)
def test_rewinding_reports_each_new_leaf_and_puts_the_same_dicts_back(tree, edits):
    tree, edits = copy.deepcopy((tree, edits))
    before, objects, saved = copy.deepcopy(tree), dicts(tree), ledger.Tree(tree)
    for parents, key, value in edits:
        holder = tree
        for part in parents:
            holder = holder[part] if isinstance(holder.get(part), dict) else holder
        if value is None:
            holder.pop(key, None)
        else:
            holder[key] = value
    want = {path: leaf for path, leaf in flat(tree).items() if flat(before).get(path) != leaf}
    assert {path: change.new for path, change in saved.rewind().items()} == want
    assert tree == before and list(map(id, dicts(tree))) == list(map(id, objects))
