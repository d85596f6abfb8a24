"""A random program, the strategies that draw one, and its comparison with the oracle.

A failure prints the smallest `Program` found. `check(Program(...))` runs that one again.
"""

import functools
import os
from typing import NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import program_models
import program_steps
import pytest
from frameworks import FRAMEWORKS, WIDTH
from helpers import assert_close
from hypothesis import strategies as st
from program_apis import POLICIES, Oracle, Ours
from program_blocks import Nest, run_pure
from program_sizes import DEVICES, on_device, preferring, taken_for_large
from program_steps import ROWS, Scope, Step
from program_transforms import FLOATS, Derivative, Vmap, Wrap, pattern, transformed

PROGRAMS = int(os.environ.get("STATEFX_PROGRAMS", "24"))
SEED = int(os.environ.get("STATEFX_SEED", "0"))
BATCH = 100

# Each program is compiled once and run on all of these. Their sums cover each share of lanes that `Vmap` varies.
CONTROLS = [(1, 1, 3), (0, 0, 0), (2, 3, 1), (3, 2, 2), (4, 0, 1), (1, 3, 0)]


class Program(NamedTuple):
    block: list
    transforms: list  # The innermost first.
    lowering: str | None = None  # For every "auto" that can take it. "eager" runs outside `jit`.
    device: str = "cpu"
    is_large: bool = False
    leaves: tuple = ()  # More state, of other types.
    framework: str | None = None


def subsets(*items, min_size=0):
    return st.lists(st.sampled_from(items), min_size=min_size, unique=True).map(lambda some: tuple(sorted(some)))


controls = st.integers(0, 2)
strategies = st.sampled_from(["auto", "gather", "select", "loop", "cond", "auto"])


def nests(kind, block, counts=(1, 1)):
    blocks = st.lists(block, min_size=counts[0], max_size=counts[1])
    return st.builds(Nest, st.just(kind), blocks, controls, strategies, st.integers(0, 3))


def steps(kinds):
    return st.builds(Step, st.sampled_from(kinds), controls, strategies)


@st.composite
def blocks(draw, depth, kinds=program_steps.KINDS, is_outermost=False):
    """Some steps, with at most one nest among them, since time to compile grows with each."""
    block = draw(st.lists(steps(kinds), min_size=0 if depth else 1, max_size=1 if is_outermost else 3))
    if depth and (is_outermost or draw(st.booleans())):
        inner, pure = blocks(depth - 1, kinds), blocks(depth - 1)
        nest = st.one_of(
            nests("when", inner),
            nests("cond", inner, (2, 2)),
            nests("while", inner),
            nests("switch", inner, (1, 3)),
            nests("while", inner),
            nests("scan", pure),
            nests("call", blocks(depth - 1, is_outermost=is_outermost)),
            nests("rewrite", blocks(depth - 1, is_outermost=True)),
        )
        block.insert(draw(st.integers(0, len(block))), draw(nest))
    return block


WEIGHTS = ("w", "table", "experts")
vmaps = st.builds(
    Vmap,
    st.sampled_from([3, 8, 17, 3, 8, 17, 1]),
    st.sampled_from([(0, 1, 2)] * 4 + [(0, 1), (0, 2), (1, 2), (0,), (1,), (2,), ()]),
    st.just((*FLOATS, "count", "rest")) | subsets(*FLOATS, "count", "rest", *WEIGHTS),
    st.integers(0, 1),
)
derivatives = st.builds(
    Derivative,
    st.sampled_from(["grad", "jvp", "grad"]),
    st.just((*WEIGHTS, *FLOATS)) | subsets(*WEIGHTS, *FLOATS, min_size=1),
    st.just(FLOATS) | subsets(*FLOATS, min_size=1),
)
wraps = st.builds(Wrap, st.sampled_from(["jit", "scan", *POLICIES]))


@st.composite
def stacks(draw):
    """At most two derivatives, since central differences lose digits with each."""
    pairs = [(vmaps, [0, 1, 1, 1, 1, 2]), (derivatives, [0, 1, 1, 0, 1, 1, 2]), (wraps, [0, 0, 1])]
    stack = [draw(kind) for kind, counts in pairs for _ in range(draw(st.sampled_from(counts)))]
    return list(draw(st.permutations(stack)))


lowerings = st.sampled_from([None, "gather", "select", "loop", "cond", "gather"] * 3 + ["eager"])
devices = st.sampled_from(list(DEVICES))
depths = st.sampled_from([1, 2, 2, 3])
pure_programs = st.builds(
    Program,
    depths.flatmap(lambda depth: blocks(depth, is_outermost=True)),
    stacks(),
    lowerings,
    devices,
    st.booleans(),
    subsets("bool", "bfloat16", "uint8", "key", "empty"),
    st.none(),
)
model_programs = st.builds(
    Program,
    blocks(2, program_models.KINDS * 5 + program_steps.KINDS, is_outermost=True),
    stacks(),
    lowerings,
    devices,
    st.booleans(),
    st.just(("bfloat16",)),
    st.sampled_from([framework.__name__ for framework in FRAMEWORKS]),
)


def inputs(leaves):
    weights = {
        "w": pattern(10, WIDTH, WIDTH),
        "table": pattern(11, ROWS, WIDTH),
        "experts": pattern(12, 3, WIDTH, WIDTH),
    }
    rest = {
        "bool": np.array([True, False]),
        "bfloat16": np.ones((), jnp.bfloat16),
        "uint8": np.uint8([1, 255]),
        "key": np.uint32([0, 7]),
        "empty": np.ones((0, 2), np.float32),
    }
    floats = dict(zip(FLOATS, [*pattern(13, 2, WIDTH), *pattern(14, 2, ROWS, WIDTH)]))
    return weights, floats | {"count": np.int32(0), "rest": {name: rest[name] for name in leaves}}


def as_function(program):
    fun = functools.partial(run_pure, program.block)
    if program.framework:
        (framework,) = (each for each in FRAMEWORKS if each.__name__ == program.framework)
        # Linen, and a stream that lanes share, draw other keys than a Python `if`.
        has_draws = program.framework != "Linen" and Vmap not in map(type, program.transforms)
        fun = program_models.as_function(framework, program.block, has_draws)
    return functools.reduce(transformed, program.transforms, fun)


def is_beyond_jax(program):
    """Whether JAX 0.10 fails on a second derivative in this program, with or without statefx."""
    if jax.__version_info__ >= (0, 11) or sum(isinstance(each, Derivative) for each in program.transforms) < 2:
        return False
    text = str(program)
    # It raises for a Ref. In `lax.scan` it loses the rule of a `custom_root`, and gives a wrong number.
    return "'scratch'" in text or ("'root'" in text and "'scan'" in text)


def check(program):
    hypothesis.assume(not is_beyond_jax(program))
    fun, (weights, state) = as_function(program), inputs(program.leaves)
    api = Ours(has_forward_mode=any(getattr(each, "mode", None) == "jvp" for each in program.transforms))
    ours = lambda weights, controls, state: fun(Scope(api, weights, controls), state)
    ours = ours if program.lowering == "eager" else jax.jit(ours)
    our_weights, our_state = jax.tree.map(jnp.asarray, (weights, state))
    if "key" in program.leaves:
        our_state["rest"]["key"] = jax.random.wrap_key_data(our_state["rest"]["key"])
    weights, floats = jax.tree.map(np.float64, (weights, {name: state[name] for name in FLOATS}))

    with preferring(program.lowering), on_device(program.device), taken_for_large(program.is_large):
        for numbers in CONTROLS[2:3] if program.lowering == "eager" else CONTROLS:
            numbers = tuple(map(np.int32, numbers))
            got = ours(our_weights, tuple(map(jnp.asarray, numbers)), our_state)
            assert_close(got, fun(Scope(Oracle(), weights, numbers), state | floats), 3e-4)
            assert jax.tree.map(lambda x: x.dtype, got) == jax.tree.map(lambda x: x.dtype, our_state)


def for_all(strategy, share):
    """Makes a test of `share` of the programs, in batches that each have a seed and start with empty caches."""
    total = round(PROGRAMS * share)

    def decorate(check):
        @pytest.mark.parametrize("start", range(0, total, BATCH))
        def test(start):
            settings = hypothesis.settings(
                max_examples=min(BATCH, total - start),
                deadline=None,
                database=None,
                phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
                report_multiple_bugs=False,
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            hypothesis.seed(f"{SEED}/{start}")(settings(hypothesis.given(strategy)(check)))()
            if total > BATCH:
                jax.clear_caches()

        return test

    return decorate
