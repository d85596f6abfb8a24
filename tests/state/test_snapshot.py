"""Noting and undoing changes to containers, against deep copies."""

import collections
import copy
import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from statefx._objects import containers
from statefx._objects.nested import NestedDicts
from statefx._objects.search import reached_from

KEYS, LEAVES = st.sampled_from("abc"), st.integers(0, 3)
VALUES = st.recursive(LEAVES, lambda inner: st.dictionaries(KEYS, inner) | st.lists(inner, max_size=2), max_leaves=8)
EDITS = st.lists(st.tuples(st.lists(KEYS, max_size=3), KEYS, st.none() | VALUES), max_size=5)


def flat(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {inner: leaf for key, value in tree.items() for inner, leaf in flat(value, (*path, key)).items()}


def holders(tree):
    if isinstance(tree, int):
        return []
    return [tree, *(inner for x in (tree.values() if isinstance(tree, dict) else tree) for inner in holders(x))]


def edit(tree, parents, key, value):
    """Goes down as far as the path leads, through the first item of a list. None deletes."""
    for part in parents:
        inner = tree.get(part) if isinstance(tree, dict) else next(iter(tree), None)
        tree = inner if isinstance(inner, dict | list) else tree
    if isinstance(tree, list):
        tree[:1] = [] if value is None else [value]
    elif value is None:
        tree.pop(key, None)
    else:
        tree[key] = value


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(KEYS, VALUES), EDITS)
def test_undoing_reports_each_new_leaf_and_puts_the_same_containers_back(tree, edits):
    tree, edits = copy.deepcopy((tree, edits))
    before, objects, noted = copy.deepcopy(tree), holders(tree), NestedDicts(tree)
    for each in edits:
        edit(tree, *each)
    old, new = flat(before), flat(copy.deepcopy(tree))
    try:
        changes = {path: change.new for path, change in noted.undo().items()}
    except ValueError as error:
        assert "is deleted" in str(error) and old.keys() - new.keys()
    else:
        assert {path: leaf for path, leaf in changes.items() if old.get(path) != leaf} == {
            path: leaf for path, leaf in new.items() if old.get(path) != leaf
        }
    assert tree == before and list(map(id, holders(tree))) == list(map(id, objects))


class Needle:
    pass


@dataclasses.dataclass(slots=True)
class Base:
    inherited: object


@dataclasses.dataclass(slots=True)
class Slotted(Base):
    pass


@pytest.mark.parametrize(
    ("hide", "name"),
    [
        (lambda x: collections.deque([0, x]), "root.1"),
        (lambda x: collections.ChainMap({"k": x}), "root.maps.0.k"),
        (lambda x: {x}, "root.0"),
        (Slotted, "root.inherited"),
        (lambda x: [lambda: x], "x"),
    ],
)
def test_the_search_goes_through_any_container_and_names_the_way(hide, name):
    needle, layout = Needle(), containers.empty()
    model = {Needle: layout}
    search = reached_from({"root": hide(needle)}, model)
    assert search.found(layout) == [needle] and search.name(needle) == name
