import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close
from jax import lax

import statefx
from statefx._jaxpr import interpreter, jaxprs, source


def with_jvp(f):
    g = jax.custom_jvp(lambda x: f(x))
    g.defjvp(lambda primals, tangents: (f(*primals), 7 * tangents[0]))
    return g


def with_vjp(f):
    g = jax.custom_vjp(lambda x: f(x))
    g.defvjp(lambda x: (f(x), None), lambda _, cotangent: (7 * cotangent,))
    return g


def on_a_mesh(f):
    mesh = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(f, mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P("devices"))
    return lambda x: mapped(jnp.stack([x, 2 * x])).sum()


AROUND = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x > 0, f, jnp.exp, x),
    "scan": lambda f: lambda x: lax.scan(lambda c, y: (f(c) + x, f(y)), x, jnp.stack([x, -x]), reverse=True)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda c: c < 4 * x + f(x), lambda c: c + 3 + f(x), x),
    "batched while": lambda f: lambda x: jax.vmap(AROUND["while"](f))(jnp.stack([x, 9 * x])),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "shard_map": on_a_mesh,
    "statefx.cond": lambda f: lambda x: statefx.cond(x > 0, f, jnp.exp, x),
}


def sines_as(fun, jaxpr, *args):
    def rule(eqn, values):
        if eqn.primitive is lax.sin_p:
            return [fun(*values)]
        if interpreter.can_open(eqn):
            return interpreter.reopen(eqn, values, lambda body: lambda *args: sines_as(fun, body, *args))
        return None

    return interpreter.run(jaxpr, args, rule)


@pytest.mark.parametrize("place", AROUND)
def test_a_rule_reaches_each_body_and_may_close_over_new_values(place):
    jaxpr = jax.make_jaxpr(AROUND[place](lax.sin))(1.0)
    got = jax.jit(lambda x, scale: sines_as(lambda y: scale * y, jaxpr, x)[0])(0.5, 2.0)
    assert_close(got, jax.jit(AROUND[place](lambda y: 2 * y))(0.5))


@pytest.mark.parametrize("around", [with_jvp, with_vjp])
def test_custom_rules_are_kept(around):
    jaxpr = jax.make_jaxpr(around(lax.sin))(1.0)
    assert jax.jit(jax.grad(lambda x: sines_as(lax.cos, jaxpr, x)[0]))(0.5) == 7


@pytest.mark.parametrize("place", AROUND)
def test_edit_reaches_each_body_and_keeps_what_it_does_not_change(place):
    jaxpr = jax.make_jaxpr(AROUND[place](lax.sin))(1.0)
    assert interpreter.edit(jaxpr, lambda eqn: [eqn]) is jaxpr
    swap = lambda eqn: [eqn.replace(primitive=lax.cos_p) if eqn.primitive is lax.sin_p else eqn]
    primitives = {eqn.primitive for eqn in jaxprs.walk(interpreter.edit(jaxpr, swap))}
    assert lax.cos_p in primitives and lax.sin_p not in primitives


def test_new_equations_get_the_line_and_scope_of_the_old():
    def step(x):
        with jax.named_scope("layer"):
            return lax.sin(x)

    jaxpr = jax.make_jaxpr(step)(1.0)
    (new,) = jax.make_jaxpr(lambda x: sines_as(lax.cos, jaxpr, x))(1.0).eqns
    assert (source.of(new), str(new.source_info.name_stack)) == (source.of(jaxpr.eqns[0]), "layer")


def test_branches_for_other_platforms_are_left_alone():
    jaxpr = jax.make_jaxpr(lambda x: lax.platform_dependent(x, tpu=lax.sin, default=lax.exp))(1.0)
    assert not any(map(interpreter.can_open, jaxpr.eqns))
