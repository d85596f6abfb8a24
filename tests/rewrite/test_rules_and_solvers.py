"""`rewrite` reaches loops that are traced late, or held by a solver. The oracle is the function as it was."""

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from helpers import assert_close, normal
from jax import lax

import statefx

LANES, WIDTH = 6, 8
W, XS, TRIPS = normal(0, WIDTH, WIDTH) / 6, normal(1, LANES, WIDTH), np.arange(LANES) * 2


def repeat(body, x, n):
    return lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, body(c[1])), (0, x))[1]


def iterate(x, n):
    return repeat(lambda z: jnp.tanh(W @ z + x), x, n)


def with_vjp(x, n):
    """Each of its three parts has a loop, and its gradient is not the true one."""
    fun = jax.custom_vjp(iterate)
    fun.defvjp(lambda x, n: (iterate(x, n), (x, n)), lambda saved, g: (g * iterate(*saved), None))
    return fun(x, n)


def with_loop_in_backward_rule(x, n):
    fun = jax.custom_vjp(lambda x, n: 2 * x)
    fun.defvjp(lambda x, n: (2 * x, n), lambda n, g: (repeat(lambda g: g @ W, g, n), None))
    return fun(x, n)


def with_jvp(x, n):
    fun = jax.custom_jvp(iterate)
    fun.defjvp(lambda primals, tangents: ((z := fun(*primals)), tangents[0] * (1 - z * z)))
    return fun(x, n)


def matrix(n):
    return W @ W.T + jnp.diag(1 + n * jnp.arange(WIDTH, dtype=float))


def conjugate_gradients(x, n):
    return jax.scipy.sparse.linalg.cg(lambda v: matrix(n) @ v, x)[0]


def root(x, n):
    solve = lambda _, start: repeat(lambda z: jnp.tanh(W @ z + x), start, 20 + n)
    tangent_solve = lambda g, y: jnp.linalg.solve(jax.jacobian(g)(y), y)
    return lax.custom_root(lambda z: z - jnp.tanh(W @ z + x), x, solve, tangent_solve)


def by_lineax(x, n):
    operator = lineax.MatrixLinearOperator(matrix(n), lineax.positive_semidefinite_tag)
    return lineax.linear_solve(operator, x, lineax.CG(1e-5, 1e-5)).value


def checkpointed(x, n):
    return jax.checkpoint(with_vjp)(x, n)


FUNCTIONS = [with_vjp, with_loop_in_backward_rule, with_jvp, conjugate_gradients, root, by_lineax, checkpointed]
TRANSFORMS = {
    "vmap": jax.vmap,
    "grad of vmap": lambda f: jax.grad(lambda *args: (jax.vmap(f)(*args) ** 2).sum()),
    "vmap of grad": lambda f: jax.vmap(jax.grad(lambda *args: (f(*args) ** 2).sum())),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("fun", FUNCTIONS)
def test_the_loops_become_statefxs_and_the_rules_keep_their_meaning(fun, transform):
    plain, step = (jax.jit(TRANSFORMS[transform](f)) for f in (fun, statefx.rewrite(fun, strategy="loop")))
    assert_close(step(XS, TRIPS), plain(XS, TRIPS), 1e-3)
    report = statefx.explain(step, XS, TRIPS)
    assert not report.skippable
    is_used = fun is not with_loop_in_backward_rule or transform != "vmap"
    assert {site.lowering for site in report.sites if site.lanes == LANES} == ({"loop"} if is_used else set())


def test_a_second_derivative_goes_through_a_rewritten_rule():
    second = lambda f: jax.jit(jax.vmap(jax.hessian(lambda *args: (f(*args) ** 2).sum())))(XS, TRIPS)
    assert_close(second(statefx.rewrite(with_jvp)), second(with_jvp), 1e-4)


def test_a_rewritten_rule_keeps_no_tracer(leak_checker):
    gradient = lambda f: jax.jit(TRANSFORMS["grad of vmap"](f))(XS, TRIPS)
    assert_close(gradient(statefx.rewrite(with_vjp)), gradient(with_vjp), 1e-4)


@pytest.mark.parametrize(("strategy", "of_cond"), [("select", "gather"), ("gather", "gather"), ("loop", "loop")])
def test_a_strategy_reaches_every_site_and_never_runs_what_might_not_end(strategy, of_cond):
    def fun(x, n):
        x = iterate(x, n)
        return lax.cond(n > 0, lambda: lax.while_loop(lambda y: y[0] < 9, lambda y: y + n, x), lambda: x)

    step = jax.jit(jax.vmap(statefx.rewrite(fun, strategy=strategy)))
    assert_close(step(XS, TRIPS), jnp.stack(list(map(fun, XS, TRIPS))), 1e-4)
    assert [site.lowering for site in statefx.explain(step, XS, TRIPS).sites[:2]] == [strategy, of_cond]


def test_an_unknown_strategy_is_refused_at_once():
    with pytest.raises(ValueError, match="'fast'"):
        statefx.rewrite(iterate, strategy="fast")
