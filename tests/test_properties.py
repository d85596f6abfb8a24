"""Random programs under random transforms, against a Python `if` a lane at a time.

The run is seeded and short. STATEFX_PROGRAMS=5000 makes it long.
"""

import functools
import os
import types

import flax.linen as nn
import haiku as hk
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import FRAMEWORKS, WIDTH, Linen
from helpers import assert_close, forced, loop_map, normal, python_if, python_switch
from hypothesis import strategies as st
from jax import lax

import statefx

PROGRAMS = int(os.environ.get("STATEFX_PROGRAMS", "50"))
BATCH = 250


def examples(share):
    """Runs `share` of the programs, in batches that each have a seed and start with empty caches."""
    total = round(PROGRAMS * share)

    def decorate(check):
        @pytest.mark.parametrize("start", range(0, total, BATCH))
        def test(start):
            settings = hypothesis.settings(
                max_examples=min(BATCH, total - start),
                deadline=None,
                database=None,
                phases=[hypothesis.Phase.generate],
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            hypothesis.seed(start)(settings(hypothesis.given(st.data())(lambda data: check(data))))()
            if total > BATCH:
                jax.clear_caches()

        return test

    return decorate


small = st.integers(0, 3)
strategies = st.sampled_from(["auto", "cond", "select"])
lowerings = st.sampled_from(["gather", "select", "loop", "cond", None])


def blocks(statements, depth):
    """A list of statements, which may be conditionals over blocks."""
    if not depth:
        return st.lists(statements, max_size=2)
    inner = blocks(statements, depth - 1)
    cond = st.tuples(st.just("cond"), small, strategies, st.tuples(inner, inner))
    switch = st.tuples(st.just("switch"), small, strategies, st.lists(inner, min_size=1, max_size=3))
    if depth == 1:
        return st.lists(st.one_of(statements, cond, statements, switch), max_size=2)
    return st.tuples(st.one_of(cond, switch), st.lists(statements, max_size=1)).map(lambda pair: [pair[0], *pair[1]])


def branch_on(api, statement, controls, run, state):
    kind, k, strategy, bodies = statement
    funs = [functools.partial(run, body, taken) for taken, body in enumerate(bodies)]
    if kind == "cond":
        return api.cond(controls[k] % 2, funs[0], funs[1], state, strategy=strategy)
    return api.switch(controls[k] % 4 - 1, funs, state, strategy=strategy)


# The core: a state of random leaves, and a vector "x" that carries gradients.


def python_reset(pred, state, init=None, *, axis=None, **_):
    fresh = lambda x: jnp.full_like(x, init or 0)
    if axis is None:
        return jax.tree.map(fresh, state) if pred else state
    return jnp.stack([fresh(row) if p else row for p, row in zip(pred, state)])


def python_scan(step, carry, xs):
    return functools.reduce(lambda carry, x: step(carry, x)[0], xs, carry), None


OURS = types.SimpleNamespace(
    cond=statefx.cond,
    switch=statefx.switch,
    reset_if=statefx.reset_if,
    periodic_reset=statefx.periodic_reset,
    jit=jax.jit,
    checkpoint=jax.checkpoint,
    vmap=jax.vmap,
    scan=lax.scan,
)
ORACLE = types.SimpleNamespace(
    cond=python_if,
    switch=python_switch,
    reset_if=python_reset,
    periodic_reset=lambda step, state, every, **_: python_reset(step > 0 and step % every == 0, state),
    jit=lambda f: f,
    checkpoint=lambda f: f,
    vmap=loop_map,
    scan=python_scan,
)

leaves = st.tuples(
    st.sampled_from(["float32", "int32", "bool", "bfloat16", "uint8", "key"]), st.sampled_from([(), (2,), (0,)])
)
trees = st.recursive(
    leaves.map(lambda leaf: types.SimpleNamespace(dtype=leaf[0], shape=leaf[1])),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)
core_statements = st.tuples(
    st.sampled_from(["layer", "root", "leaves", "scale", "reset", "periodic", "rows", "swap", "scan", "rule"]),
    small,
    strategies,
)


# Functions whose rules differ from their derivatives.
with_jvp, with_vjp = jax.custom_jvp(lambda x: jnp.tanh(x)), jax.custom_vjp(lambda x: jnp.tanh(x))
with_jvp.defjvp(lambda xs, ts: (with_jvp(*xs), ts[0] * jnp.cos(*xs)))
with_vjp.defvjp(lambda x: (with_vjp(x), x), lambda x, g: (g * jnp.cos(x),))


def is_key(x):
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def make_leaf(leaf):
    if leaf.dtype == "key":
        return jnp.broadcast_to(jax.random.key(0), leaf.shape)
    return jnp.ones(leaf.shape, leaf.dtype)


def step_leaf(x):
    if is_key(x):
        return jax.vmap(lambda key: jax.random.fold_in(key, 1))(x.ravel()).reshape(x.shape)
    return ~x if x.dtype == bool else -x if x.dtype == jnp.bfloat16 else x + 1


def run_core(api, block, w, controls, state, guard=1.0):
    def run(statement, body, taken, state):
        # Negative, and so a NaN under "root", wherever a cond's branch is not taken.
        sign = (2.0 * (controls[statement[1]] % 2) - 1) * (1 - 2 * taken) if statement[0] == "cond" else guard
        return run_core(api, body, w, controls, state, sign)

    for statement in block:
        kind, k, strategy = statement[:3]
        x, y, rest = state["x"], state["y"], state["rest"]
        if kind in ("cond", "switch"):
            state = branch_on(api, statement, controls, functools.partial(run, statement), state)
        elif kind == "reset":
            state = state | api.reset_if(controls[k] % 2, {"x": x, "y": y}, 0.5, strategy=strategy)
        elif kind == "periodic":
            plain = [leaf for leaf in jax.tree.leaves(rest) if not is_key(leaf)]
            new = iter(api.periodic_reset(controls[k], plain, every=2, strategy=strategy))
            state = state | {"rest": jax.tree.map(lambda leaf, new=new: leaf if is_key(leaf) else next(new), rest)}
        elif kind == "rows":
            state = state | {
                "x": api.reset_if((controls[k] + np.arange(5)) % 3 == 0, x, 0.25, axis=0, strategy=strategy)
            }
        elif kind == "scan":
            state = state | {"x": api.scan(lambda x, row: (jnp.sin(x + row), None), x, w[:2])[0]}
        elif kind == "leaves":
            state = state | {"rest": jax.tree.map(step_leaf, rest)}
        elif kind == "swap":
            state = state | {"x": y, "y": x}
        else:
            new = {
                "layer": lambda x, y: jnp.tanh(x @ w),
                "root": lambda x, y: x * w[0] * jnp.sqrt(guard),
                "scale": jnp.multiply,
                "rule": lambda x, y: api.rule(x @ api.rule(w)),
            }
            state = state | {"x": new[kind](x, y)}
    return state


def transformed(api, f, transform):
    """Every transform keeps the signature `f(w, controls, state) -> state`, so any stack is a program."""
    kind, mapped = transform

    def vmapped(w, controls, state):
        lanes = (
            jnp.stack([w, w.T, -w], -1) if mapped == "weights" else w,
            controls if mapped == "state" else jnp.stack([controls, controls + 1, controls * 2]),
            state if mapped == "controls" else jax.tree.map(lambda x: jnp.stack([x, step_leaf(x), x]), state),
        )
        axes = (
            2 if mapped == "weights" else None,
            None if mapped == "state" else 0,
            None if mapped == "controls" else 0,
        )
        outs = api.vmap(f, axes)(*lanes)
        mixed = {name: jnp.array([0.5, 0.3, 0.2]) @ outs[name] for name in "xy"}
        return mixed | {"rest": jax.tree.map(lambda x: x[1], outs["rest"])}

    def differentiated(w, controls, state):
        def loss(w, x):
            out = f(w, controls, state | {"x": x})
            return jnp.sin(out["x"] + out["y"]).sum(), out

        (dw, dx), out = jax.grad(loss, (0, 1), has_aux=True)(w, state["x"])
        return out | {"y": dx + dw @ state["y"]}

    def pushed(w, controls, state):
        inner = lambda w, x: ((out := f(w, controls, state | {"x": x}))["x"], out)
        _, tangent, out = jax.jvp(inner, (w, state["x"]), (w.T, state["y"]), has_aux=True)
        return out | {"y": tangent}

    def scanned(w, controls, state):
        return api.scan(lambda state, i: (f(w, controls + i, state), None), state, jnp.arange(2))[0]

    wrappers = {"vmap": vmapped, "grad": differentiated, "jvp": pushed, "scan": scanned}
    return wrappers[kind] if kind in wrappers else getattr(api, kind)(f)


transforms = st.tuples(
    st.sampled_from(["vmap", "grad", "jit", "scan", "jvp", "checkpoint"]),
    st.sampled_from(["both", "controls", "state", "weights"]),
)
all_controls = st.lists(small, min_size=4, max_size=4).map(jnp.array)


@examples(0.7)
def test_core_programs(data):
    block, stack = (data.draw(blocks(core_statements, 2)), data.draw(st.lists(transforms, min_size=1, max_size=3)))
    state = {"x": normal(0, 5), "y": normal(1, 5), "rest": jax.tree.map(make_leaf, data.draw(trees))}
    args = normal(2, 5, 5) / 2, data.draw(all_controls), state

    def program(api):
        api = types.SimpleNamespace(**vars(api), rule=with_jvp if "jvp" in dict(stack) else with_vjp)
        return functools.reduce(functools.partial(transformed, api), stack, functools.partial(run_core, api, block))

    want, lowering = program(ORACLE)(*args), data.draw(lowerings)
    with forced(lowering):
        got = jax.jit(program(OURS))(*args) if lowering else program(OURS)(*args)
    assert_close(got, want, 2e-3)
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]


# The adapters: random writes to a model's state, and random layers at init.

module_statements = st.tuples(st.sampled_from(["layer", "write", "read", "count", "scalar", "rewrite", "noise"]), small)


def run_module(block, draws, m, controls, x):
    for statement in block:
        kind, k = statement[:2]
        if kind in ("cond", "switch"):
            x = branch_on(
                m, statement, controls + m.get("n"), lambda body, _, x: run_module(body, draws, m, controls, x), x
            )
        elif kind == "layer":
            x = jnp.tanh(m.layers[k % 2](x))
        elif kind == "read":
            x = x * m.get("a") + m.get("b").astype(x.dtype)
        elif kind == "noise":
            x = x + jax.random.uniform(m.key(), x.shape) if draws else x
        else:
            name, value = {
                "write": ("a", x),
                "count": ("n", m.get("n") + 1),
                "scalar": ("b", jnp.bfloat16(k)),
                "rewrite": ("a", m.get("a")),
            }[kind]
            m.set(name, value)
    return x


@examples(0.2)
def test_module_programs(data):
    framework, block = data.draw(st.sampled_from(FRAMEWORKS)), data.draw(blocks(module_statements, 2))
    stack = data.draw(st.lists(st.sampled_from(["vmap", "grad", "scan", "checkpoint"]), max_size=3))
    # Linen, and a stream shared across a batch, draw other keys than a Python `if`.
    draws = framework is not Linen and "vmap" not in stack

    def program(api):
        model = framework(functools.partial(run_module, block, draws), oracle=api is ORACLE)
        params, start = model.init()

        def f(w, controls, state):
            scaled = jax.tree.map(lambda p: p * w[0, 0], params)
            out, new = model.apply(scaled, state["rest"] | {"a": state["y"]}, controls, state["x"])
            return {"x": out, "y": new.pop("a"), "rest": new}

        state = {"x": normal(0, WIDTH), "y": start.pop("a"), "rest": start}
        f = functools.reduce(functools.partial(transformed, api), [(kind, "both") for kind in stack], f)
        return lambda controls: f(normal(1, WIDTH, WIDTH) + 1, controls, state)

    controls, lowering = data.draw(all_controls), data.draw(lowerings)
    with forced(lowering):
        got = jax.jit(program(OURS))(controls) if lowering else program(OURS)(controls)
    assert_close(got, program(ORACLE)(controls), 2e-3)


def all_in_order(index, funs, x, **_):
    return [fun(x) for fun in funs][min(max(int(index), 0), len(funs) - 1)]


IN_ORDER = types.SimpleNamespace(cond=lambda p, t, f, x, **_: all_in_order(1 - p, [t, f], x), switch=all_in_order)


def build(api, layers, controls, block, x):
    for statement in block:
        if statement[0] in ("cond", "switch"):
            x = branch_on(api, statement, controls, lambda body, _, x: build(api, layers, controls, body, x), x)
        else:
            x = layers[statement[0]]()(x)
    return x


@examples(0.1)
def test_initialisation(data):
    block, controls = data.draw(blocks(st.tuples(st.sampled_from([0, 1])), 2)), data.draw(all_controls)

    def with_haiku(ours):
        layers = [lambda: hk.Linear(2), lambda: hk.nets.MLP([2])]
        return hk.transform(lambda x: build(statefx.haiku if ours else IN_ORDER, layers, controls, block, x))

    def with_linen(ours):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                lift = lambda fun: lambda _, x: fun(x)
                api = types.SimpleNamespace(
                    cond=lambda p, t, f, x, **kw: statefx.linen.cond(p, lift(t), lift(f), self, x, **kw),
                    switch=lambda i, funs, x, **kw: statefx.linen.switch(i, list(map(lift, funs)), self, x, **kw),
                )
                return build(api if ours else IN_ORDER, [lambda: nn.Dense(2), nn.LayerNorm], controls, block, x)

        return Model()

    make = data.draw(st.sampled_from([with_haiku, with_linen]))
    x, key = jnp.array([1.0, -2.0]), jax.random.key(0)
    variables = make(True).init(key, x)
    assert_close(variables, make(False).init(key, x), 0)
    args = (variables, None, x) if make is with_haiku else (variables, x)
    assert_close(make(True).apply(*args), make(False).apply(*args), 1e-4)
