"""Fixed programs, so that a short run has each kind of statement in a place where it can go wrong."""

import pytest
from program_blocks import Nest
from program_collectives import may_be_refused
from program_draws import Program
from program_steps import Step
from program_transforms import FLOATS, Derivative, Devices, Vmap, Wrap
from programs import check

ALL = (0, 1, 2)
GRAD = Derivative("grad", ("w", *FLOATS))
LANES = Vmap(8, ALL, FLOATS)


def around_a_rule(step, axis, is_large):
    return Program([step], [Vmap(3, ALL, FLOATS, axis), Wrap("jit"), GRAD], is_large=is_large)


def on_devices(kind, nest, step, differing=ALL, agreed=None, inside=(), outside=()):
    block = [Nest(nest, [[Step("layer"), Step(step)]], agreed=agreed)]
    return Program(block, [*inside, Devices(kind, 2, differing), *outside], "gather")


RIGHT = {
    "float16 in a branch": Program([Step("narrow")], [LANES, GRAD], "select"),
    "bfloat16 product": Program([Step("narrow", variant=1, dtype="bfloat16")], [LANES, GRAD], "gather"),
    "float8 in a loop": Program([Step("narrow", variant=5, dtype="float8_e4m3fn")], [LANES, GRAD], "gather"),
    "int8 wraps around": Program([Step("narrow", dtype="int8")], [LANES]),
    "weak float in a branch": Program([Step("weak", 1)], []),
    "weak integer starts a loop": Program([Step("weak", variant=2, dtype="int8")], []),
    "weak float leaves a body": Program([Step("weak", 1, variant=3)], [LANES]),
    "rule around a large conditional": around_a_rule(Step("ruled"), 1, True),
    "rule around a large loop": around_a_rule(Step("ruled", variant=3), 1, True),
    "forward rule around a large write": around_a_rule(Step("ruled", 2, variant=2), 1, True),
    "rule around a small conditional": around_a_rule(Step("ruled", variant=5), 0, False),
    "stored in a module that is passed": Program([Step("cell")], []),
    "stored in a Variable that is passed": Program([Step("cell", variant=1)], []),
    "stored in a dict that is closed over": Program([Step("cell", 2, variant=5)], []),
    "stored in a model": Program([Nest("when", [[Step("stored")]])], [], leaves=("bfloat16",), framework="Haiku"),
    "no collective": on_devices("pmap", "while", "scale", inside=[GRAD]),
    "a predicate typed as shared": on_devices("shard_map", "when", "psum", differing=(1,), outside=[GRAD]),
    "a predicate from pmax": on_devices("pmap", "when", "psum_in_rule", agreed="pmax", inside=[GRAD]),
    "a test from psum": on_devices("unchecked", "while", "pmean", agreed="psum"),
}
RIGHT_OR_REFUSED = {
    "psum in a backward rule": on_devices("shard_map", "when", "psum_in_rule", outside=[GRAD]),
    "pmean in a batched branch": on_devices("pmap", "when", "pmean", inside=[LANES]),
    "psum in a body": on_devices("unchecked", "while", "psum"),
}
EXAMPLES = RIGHT | RIGHT_OR_REFUSED


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name):
    assert may_be_refused(EXAMPLES[name]) == (name in RIGHT_OR_REFUSED)
    check(EXAMPLES[name])
