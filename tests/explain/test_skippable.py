import jax
import jax.numpy as jnp
import pytest
from helpers import spec
from jax import lax

import statefx

LANES, WIDTH = 32, 256
PRODUCT = 2 * WIDTH * WIDTH
W, X = spec(WIDTH, WIDTH), spec(LANES, WIDTH)


def step(w, x):
    x = lax.cond(x[0] > 0, lambda: x @ w, lambda: x)
    x = jax.tree.map(lambda a, b: jnp.where(x[1] > 0, a, b), [y := x @ w @ w @ w, y[:4]], [x, x[:4]])[0]
    x = jnp.where(x > 0, x @ w, x)  # A choice for each element.
    return lax.while_loop(lambda x: x[0] > 1, lambda x: x @ w, x)


def line(offset):
    return f"{__file__}:{step.__code__.co_firstlineno + offset}"


def batched(fun):
    return jax.vmap(fun, (None, 0))


def test_plain_control_flow_is_ranked_by_its_work():
    report = statefx.explain(batched(step), W, X)
    found = [(each.kind, each.source, each.lanes) for each in report.skippable]
    assert found == [("while", line(4), LANES), ("select", line(2), LANES), ("cond", line(1), LANES)]
    assert [each.flops / (LANES * PRODUCT) for each in report.skippable] == pytest.approx([1, 3, 1], rel=0.02)
    assert not any(each.rewrite_is_outside_vmap for each in report.skippable)
    assert "statefx.rewrite" in str(report) and report.to_dict()["skippable"][0]["kind"] == "while"


def test_without_vmap_only_a_select_wastes_work():
    (found,) = statefx.explain(step, spec(1024, 1024), spec(1024)).skippable
    assert (found.kind, found.lanes) == ("select", None)


def test_a_scan_multiplies_the_work():
    once = lambda w, x: jnp.where(x[0] > 0, x @ w, x)
    scanned = lambda w, x: lax.scan(lambda x, _: (once(w, x), None), x, length=10)[0]
    (found,) = statefx.explain(batched(scanned), W, X).skippable
    assert found.flops == 10 * LANES * PRODUCT


def test_nothing_is_left_after_rewriting():
    report = statefx.explain(batched(statefx.rewrite(step)), W, X)
    assert not report.skippable
    assert {site.key for site in report.sites} >= {"step/cond", "step/select"}


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
def test_rewrite_outside_the_vmap_is_pointed_out(inner):
    report = statefx.explain(statefx.rewrite(inner(batched(step))), W, X)
    assert [each.rewrite_is_outside_vmap for each in report.skippable] == [True] * 3
    assert "outside the vmap" in str(report)


def test_the_selects_of_statefx_itself_are_not_listed():
    loop = lambda w, x: statefx.while_loop(lambda x: x[0] > 1, lambda x: x @ w, x).sum()
    assert not statefx.explain(jax.grad(lambda w, x: batched(loop)(w, x).sum()), W, X).skippable
