"""Each remedy that `explain` can give on a CPU is applied here, and its finding goes or shrinks.

tests/gpu has those for waits and temporary values.
"""

import functools
import runpy

import jax
import jax.numpy as jnp
import pytest
from helpers import spec
from jax import lax

import statefx

W, XS, TRIPS, MEMORY = spec(128, 128), spec(256, 128), jax.ShapeDtypeStruct((256,), "int32"), spec(4096, 256)


def iterate(w, x, n, loop=lax.while_loop):
    return loop(lambda c: c[0] < n, lambda c: (c[0] + 1, jnp.tanh(w @ c[1])), (0, x))[1]


def branch(w, x, n, cond=lax.cond):
    return cond(n > 0, lambda: jnp.tanh(w @ x), lambda: x)


def lanes(fun):
    return jax.vmap(fun, (None, 0, 0))


def found(fun, field="skippable"):
    return getattr(statefx.explain(fun, W, XS, TRIPS), field)


@pytest.fixture
def package(tmp_path):
    (path := tmp_path / "site-packages" / "solver.py").parent.mkdir()
    path.write_text("""import jax
def repeat(body, x, n):
    return jax.lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, body(c[1])), (0, x))[1]
def solve(w, x, n):
    x = repeat(lambda x: w @ x, x, n)
    return repeat(lambda x: w.T @ (w @ x), x, 2 * n)
def solve_all(w, xs, ns, solve=solve):
    return jax.vmap(solve, (None, 0, 0))(w, xs, ns)
""")
    return runpy.run_path(str(path))


@pytest.mark.parametrize(("fun", "name"), [(iterate, "while_loop"), (branch, "cond")])
def test_use_statefx_or_rewrite_inside_the_vmap(fun, name):
    assert f"Use statefx.{name}" in found(lanes(fun))[0].remedy
    assert "Put it inside" in found(statefx.rewrite(lanes(fun)))[0].remedy
    edited = statefx.explain(lanes(lambda *args: fun(*args, getattr(statefx, name))), W, XS, TRIPS)
    assert not edited.skippable and not edited.selects and not found(lanes(statefx.rewrite(fun)))


@pytest.mark.parametrize("wrap", [lambda fun: fun, statefx.rewrite], ids=["plain", "rewritten"])
def test_a_vmap_in_a_package_is_given_a_rewritten_function(package, wrap):
    second, first = found(wrap(package["solve_all"]))
    assert first.source.endswith("solver.py:5") and second.source.endswith("solver.py:6")
    assert "in a package" in first.remedy and "solver.py:8" in first.remedy
    assert not found(functools.partial(package["solve_all"], solve=statefx.rewrite(package["solve"])))


def test_what_rewrite_left_is_moved_out():
    def drawing(w, x, n):
        noise = lambda: jax.random.normal(jax.random.key(0, impl="rbg"), x.shape)
        return lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, w @ c[1] + noise()), (0, x))[1]

    assert "Move that out" in found(lanes(statefx.rewrite(drawing)))[0].remedy
    assert not found(lanes(statefx.rewrite(iterate)))


def test_a_loop_that_rewrite_cannot_reach_is_rewritten_where_it_is_given():
    on_platform = lambda fun: lambda *args: lax.platform_dependent(*args, default=fun, cpu=fun)
    assert "does not open" in found(lanes(statefx.rewrite(on_platform(iterate))))[0].remedy
    assert not found(lanes(on_platform(statefx.rewrite(iterate))))


def test_a_loop_in_a_linear_solve_is_found_once_with_its_line():
    solve = lambda w, x, _: jax.scipy.sparse.linalg.cg(lambda v: w @ v, x)[0]
    (loop,) = (each for each in found(lanes(solve)) if each.kind == "while")
    assert __file__ in loop.source and not found(lanes(statefx.rewrite(solve)))


def test_a_site_that_selects_takes_a_strategy_or_a_rate():
    site = lambda **hint: found(lanes(functools.partial(branch, cond=functools.partial(statefx.cond, **hint))), "sites")
    assert "rate=" in site(strategy="select")[0].remedy
    assert not site(strategy="cond")[0].wastes_work and not site(rate=0.02)[0].wastes_work
    assert site(rate=0.85)[0].lowering == "select" and site(rate=0.85)[0].remedy is None


def test_a_rewritten_site_is_offered_only_what_rewrite_takes():
    site = lambda strategy: found(lanes(statefx.rewrite(branch, strategy=strategy)), "sites")[0]
    assert "strategy='cond' to statefx.rewrite" in site("select").remedy and "rate=" not in site("select").remedy
    assert site("cond").remedy is None


def test_residuals_get_a_checkpoint_and_then_fewer_carries():
    def report(wrap, scan=lax.scan):
        body = wrap(lambda x, _: (jnp.sin(jnp.sin(x)) * x, None))
        return statefx.explain(jax.grad(lambda x: scan(body, x, length=100)[0].sum()), spec(4096))

    plain, checkpointed = report(lambda f: f), report(jax.checkpoint)
    assert any("jax.checkpoint" in each.remedy for each in plain.residuals)
    (carry,) = checkpointed.residuals
    assert "jax.checkpoint" not in carry.remedy and "checkpoints=" in carry.remedy
    fewer = report(jax.checkpoint, functools.partial(statefx.scan, checkpoints=10))
    assert not fewer.residuals and fewer.temp_bytes < checkpointed.temp_bytes < plain.temp_bytes


def copies(step, donate=1):
    return statefx.explain(jax.jit(step, donate_argnums=donate), 0, MEMORY).copies


def test_a_copy_goes_with_statefx_and_with_the_read_before_it():
    reset = lambda cond, i, memory: cond(i > 9, jnp.zeros_like, lambda memory: memory, memory)
    assert "statefx.cond" in copies(lambda i, memory: (memory[:8].sum(), reset(lax.cond, i, memory)))[0].remedy
    late = copies(lambda i, memory: ((new := reset(statefx.cond, i, memory)), memory[new[0, 0].astype(int)].sum()))
    assert "statefx.cond" not in late[0].remedy and "Finish reading" in late[0].remedy
    assert not copies(lambda i, memory: (memory[:8].sum(), reset(statefx.cond, i, memory)))


def test_state_is_donated():
    step = lambda i, memory: statefx.periodic_reset(i, memory, every=100)
    assert "Donate" in statefx.explain(step, 0, MEMORY).undonated[0].remedy and "Donate" in copies(step, ())[0].remedy
    assert not statefx.explain(jax.jit(step, donate_argnums=1), 0, MEMORY).undonated and not copies(step)


def test_a_round_trip_becomes_a_write_to_the_whole():
    def wasted(write):
        step = jax.vmap(lambda cache, i: statefx.when(i > 0, lambda cache: write(cache, i), cache, strategy="gather"))
        report = statefx.explain(jax.jit(step, donate_argnums=0), spec(8, 2, 512, 256), jnp.arange(8))
        return [copy.remedy for copy in report.copies if copy.is_waste]

    assert "Write straight" in wasted(lambda cache, i: cache.at[0].set(cache[0].at[i].set(1)))[0]
    assert not wasted(lambda cache, i: cache.at[0, i].set(1))


def test_a_constant_is_hoisted():
    table = jnp.ones((1024, 512))
    lookup = lambda i: table[i].sum()
    assert "hoist_constants" in statefx.explain(lookup, 0).constants[0].remedy
    assert not statefx.explain(*statefx.hoist_constants(lookup, 0), 0).constants


def test_a_dense_gradient_is_stopped():
    def dense(written):
        def loss(x):
            def step(memory, i):
                memory = statefx.periodic_reset(i, memory.at[i].set(written(x)), every=4, strategy="cond")
                return memory, memory[i] @ x

            return lax.scan(step, jnp.zeros(MEMORY.shape), jnp.arange(8))[1].sum()

        return statefx.explain(jax.grad(loss), spec(256)).dense_gradients

    assert "stop_gradient" in dense(lambda x: x)[0].remedy and not dense(lax.stop_gradient)


def test_a_mask_that_can_skip_nothing_is_not_told_to_give_a_rate():
    def mostly_mixing(w, x):
        for _ in range(8):
            x = jnp.cumsum(jnp.tanh(x @ x.T) @ x, 0)
        return x @ w[:, :16] @ w[:16]

    layer = lambda w, x, n: statefx.when(n > 0, functools.partial(mostly_mixing, w), x, strategy="select")
    remedies = [site.remedy for site in found(layer, "sites") if site.wastes_work]
    assert remedies and all("only the part" in remedy for remedy in remedies)


def test_a_select_in_the_passes_of_another_site_gets_no_advice():
    inner = lambda w, x, n: statefx.when(n > 1, lambda x: jnp.tanh(x @ w), x, strategy="select")
    outer = lambda w, x, n: statefx.when(n > 0, lambda x: inner(w, x, n), x, strategy="gather")
    assert "Every branch runs" in repr(statefx.explain(inner, W, XS, TRIPS))
    assert "Every branch runs" not in repr(statefx.explain(outer, W, XS, TRIPS))
