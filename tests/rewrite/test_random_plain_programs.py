"""Random plain-JAX programs give the same values with and without `rewrite`.

The run is seeded and short. STATEFX_PROGRAMS=2000 makes it long, and STATEFX_SEED draws other programs.
"""

import functools
import os

import hypothesis
import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, normal
from hypothesis import strategies as st
from jax import lax
from rewriting_helpers import WIDTH, W, heavy, sites

import statefx
from statefx._cost.overrides import Overrides
from statefx._cost.overrides import overrides as steered

PROGRAMS = int(os.environ.get("STATEFX_PROGRAMS", "50")) // 6
SEED = int(os.environ.get("STATEFX_SEED", "0"))
BATCH = 100
LANES = 5

# A program appends to a list of vectors. A statement names the ones that it reads by their distance from the end.
earlier = st.integers(0, 3)
predicate = st.tuples(st.integers(0, 2), st.booleans())


def blocks(depth):
    statements = [
        st.tuples(st.sampled_from(["heavy", "add"]), earlier, earlier),
        st.tuples(st.sampled_from(["where", "select", "guarded", "pair"]), predicate, earlier, earlier),
    ]
    if depth:
        inner = blocks(depth - 1)
        statements += [
            st.tuples(st.sampled_from(["jit", "checkpoint", "scan", "while", "custom_jvp"]), inner),
            st.tuples(st.sampled_from(["cond", "switch", "both"]), predicate, inner, inner),
        ]
    return st.lists(st.one_of(statements), min_size=1 + depth // 2, max_size=4)


def twice(body, init):
    return lax.scan(lambda carry, _: (body(carry), None), init, length=2)[0]


def repeated(body, trips, init):
    return lax.while_loop(lambda carry: carry[0] < trips, lambda carry: (carry[0] + 1, body(carry[1])), (0, init))[1]


def run(block, w, overrides, values):
    """Predicates come from `steering` alone, so rounding cannot change a path. Returns the last two vectors."""
    values = list(values)
    at = lambda distance: values[-1 - distance % len(values)]
    flag = lambda which, negated: ~(overrides[which] > 0) if negated else overrides[which] > 0
    for kind, *args in block:
        sub = lambda block: functools.partial(run, block, w, overrides)
        last = values[-2:]
        if kind == "heavy":
            new = [heavy(at(args[0]) - at(args[1]) / 2, w)]
        elif kind == "add":
            new = [(at(args[0]) + at(args[1])) / 2]
        elif kind in ("where", "select"):
            new = [(jnp.where if kind == "where" else lax.select)(flag(*args[0]), at(args[1]), at(args[2]))]
        elif kind == "guarded":
            new = [jnp.where(flag(*args[0]), heavy(at(args[1]), w), at(args[2]))]
        elif kind == "pair":
            fresh = heavy(at(args[1]), w)
            new = [jnp.where(flag(*args[0]), fresh, at(args[2])), jnp.where(flag(*args[0]), -fresh, 0.5)]
        elif kind in ("jit", "checkpoint"):
            new = getattr(jax, kind)(sub(args[0]))(last)
        elif kind == "scan":
            new = twice(sub(args[0]), last)
        elif kind == "while":
            new = repeated(sub(args[0]), 2 * overrides[0], last)
        elif kind == "custom_jvp":
            inner = jax.custom_jvp(functools.partial(run, args[0]))
            inner.defjvp(lambda primals, tangents, inner=inner: (inner(*primals), [t / 2 for t in tangents[2]]))
            new = inner(w, overrides, last)
        elif kind == "cond":
            new = lax.cond(flag(*args[0]), sub(args[1]), sub(args[2]), last)
        elif kind == "switch":
            new = lax.switch(overrides[args[0][0]].astype(int) + 1, [sub(args[1]), list, sub(args[2])], last)
        else:
            new = [jnp.where(flag(*args[0]), a, b) for a, b in zip(sub(args[1])(last), sub(args[2])(last))]
        values += new
    return values[-2:]


class Preferring:
    """A plan that picks one lowering wherever a site allows it. A branch that holds a loop allows no select."""

    def __init__(self, lowering):
        self.lowering = lowering

    def lowering_for(self, occurrence, candidates):
        return self.lowering if self.lowering in candidates else None


def over_lanes(fun, in_axes):
    return jax.vmap(fun, in_axes, axis_size=LANES)


def derivative(fun, mode):
    if mode == "jvp":
        return lambda w, overrides, xs: jax.jvp(lambda w, xs: fun(w, overrides, xs), (w, xs), (w, xs))
    if mode == "grad":
        return jax.value_and_grad(lambda *args: sum(jnp.sin(y).sum() for y in fun(*args)), (0, 2))
    return fun


@pytest.mark.parametrize("start", range(0, PROGRAMS, BATCH))
def test_random_programs(start):
    rewritten_sites = []

    @hypothesis.seed(SEED * PROGRAMS + start)
    @hypothesis.settings(
        max_examples=min(BATCH, PROGRAMS - start),
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        blocks(2),
        st.sampled_from(["values", "jvp", "grad"]),
        st.sampled_from([0, 0, None]),
        st.sampled_from(["gather", "loop", "select", None]),
        st.integers(0, 99),
    )
    def check(block, mode, steering_axis, lowering, seed):
        if mode == "grad" and "while" in str(block):
            mode = "jvp"  # Plain JAX has no reverse mode for it.
        plain = functools.partial(run, block)
        overrides = normal(seed, LANES, 3) if steering_axis == 0 else normal(seed, 3)
        args = W, overrides, [normal(seed + i, LANES, WIDTH) for i in (1, 2)]
        ours, theirs = (over_lanes(f, (None, steering_axis, 0)) for f in (statefx.rewrite(plain), plain))
        with steered(Overrides(Preferring(lowering))):
            rewritten_sites.extend(sites(ours, *args))
            got = jax.jit(derivative(ours, mode))(*args)
        assert_close(got, jax.jit(derivative(theirs, mode))(*args), 1e-3)

    check()
    assert rewritten_sites
    if PROGRAMS > BATCH:
        jax.clear_caches()
