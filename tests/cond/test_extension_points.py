"""What JAX lets programs hook into works through a conditional as it does through `lax.cond`."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, counting_compiles, loop_map, normal, python_if
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.experimental import hijax, sparse

import statefx

policies = jax.checkpoint_policies


def block(cond, w, p, x):
    hidden = lambda: checkpoint_name(jnp.tanh(x @ w[:, :3]), "hidden")
    return jnp.sin(cond(p, lambda: jnp.cos(hidden() @ w[:3, :5]).sum(), lambda: x.sum()))


@pytest.mark.parametrize(
    ("policy", "shapes"),
    [
        (None, set()),
        (policies.save_only_these_names("hidden"), {"3"}),
        (policies.save_only_these_names("other"), set()),
        (policies.dots_saveable, {"3", "5"}),
    ],
)
def test_a_checkpoint_policy_reaches_into_a_branch(policy, shapes, capsys):
    w, x = normal(0, 7, 7), normal(1, 4, 7)
    ours, theirs = (jax.checkpoint(functools.partial(block, cond), policy=policy) for cond in (statefx.cond, lax.cond))

    def saved(fun):
        print_saved_residuals(fun, w, jnp.array(True), x[0])
        return set(re.findall(r"f32\[([35])\]", capsys.readouterr().out))

    assert saved(ours) == saved(theirs) == shapes
    preds = jnp.array([True, False, True, True])
    gradient = lambda vmap, fun: jax.grad(lambda w, x: vmap(fun, (None, 0, 0))(w, preds, x).sum(), (0, 1))
    want = gradient(loop_map, functools.partial(block, python_if))(w, x)
    assert_close(jax.jit(gradient(jax.vmap, ours))(w, x), want, 1e-4)


def test_saving_everything_saves_no_shared_value_for_each_lane():
    lane = lambda w, x: statefx.cond(x[0] > 0, lambda: jnp.tanh(x @ jnp.exp(w)), lambda: x)
    loss = jax.checkpoint(lambda w, xs: jax.vmap(lane, (None, 0))(w, xs).sum(), policy=policies.everything_saveable)
    assert "f32[9,4,4]" not in str(jax.make_jaxpr(jax.grad(loss, (0, 1)))(jnp.ones((4, 4)), jnp.ones((9, 4))))


class Cube(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    """It has a rule for reverse mode, and none for forward mode."""

    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return x**3

    def vjp_fwd(self, _, x):
        return self(x), x

    def vjp_bwd_retval(self, x, g):
        return (3 * x**2 * g,)


def test_a_primitive_with_only_a_reverse_rule(strategy):
    f = lambda x: statefx.cond(x > 0, lambda: Cube(jax.typeof(x))(x), lambda: x, strategy=strategy)
    assert [jax.jit(jax.value_and_grad(f))(x) for x in (2.0, -2.0)] == [(8, 12), (-2, 1)]


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_sparse_operands(kind):
    product = lambda p, m: statefx.cond(p, lambda m: m @ jnp.arange(3.0), lambda m: jnp.zeros(3), m)
    run = jax.jit(sparse.sparsify(product))
    assert [run(p, kind.fromdense(jnp.eye(3))).tolist() for p in (True, False)] == [[0, 1, 2], [0, 0, 0]]


def test_the_key_reuse_checker_sees_inside():
    def draw(again, p, key):
        first = statefx.cond(p, jax.random.normal, lambda _: 0.0, key)
        return first + jax.random.normal(key) if again else first

    with jax.debug_key_reuse(True):
        assert jax.jit(functools.partial(draw, False))(False, jax.random.key(0)) == 0
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(functools.partial(draw, True))(True, jax.random.key(0))


def add(total, x):
    return total + x, None


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x]))])
def test_an_eager_call_with_a_scan_compiles_once(wrap):
    f = wrap(lambda x: statefx.cond(x[0] > 0, lambda: lax.scan(add, 0.0, x)[0], x.sum))
    f(jnp.ones(4)), f(jnp.ones(4))
    with counting_compiles() as compiles:
        f(jnp.ones(4))
    assert not compiles
