import functools
import inspect
import json
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from frameworks import FRAMEWORKS
from helpers import copies_of, spec
from jax import lax

import statefx
from statefx.testing import assert_in_place, assert_skips_work

SHAPE = (1024, 512)
STATE = {"memory": spec(*SHAPE), "other": spec(*SHAPE)}


def line_of(fun, offset=0):
    return f"{__file__}:{inspect.getsourcelines(fun)[1] + offset}"


def lax_reset(p, m):
    return lax.cond(p, jnp.zeros_like, lambda m: m, m)


def read_then(reset, p, state):
    return state["memory"][:4], state | {"memory": reset(p, state["memory"])}


def test_a_site():
    def step(i, state):
        return statefx.periodic_reset(i, state, every=100, name="clear")

    (site,) = statefx.explain(jax.jit(step), 0, {"m": spec(*SHAPE)}).sites
    assert (site.name, site.source, site.lowering) == ("clear", line_of(step, 1), "cond")
    assert site.reads == site.writes == ("state['m']",)
    assert site.reason.startswith("estimated")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_site_names_framework_state(framework):
    model = framework(lambda m, p: m.cond(p, lambda: m.set("a", m.layers[0](m.get("a"))), lambda: None))
    (site,) = statefx.explain(model.apply, *model.init(), True).sites
    assert [name[-2:] for name in site.writes] in (["/a"], [".a"])
    assert len(site.reads) == 3 and not any("float32" in name for name in site.reads)


def test_nothing_runs_even_if_already_compiled():
    ran = []
    step = jax.jit(
        lambda p, x: statefx.cond(p, lambda: jax.debug.callback(ran.append, x) or x, lambda: -x), donate_argnums=1
    )
    step(False, jnp.ones(2))
    x = jnp.ones(2)
    assert len(statefx.explain(step, True, x).sites) == len(statefx.explain(step, p=True, x=x).sites) == 1
    jax.effects_barrier()
    assert not ran and not x.is_deleted()


@pytest.mark.parametrize("in_scan", [False, True])
def test_copies_are_named_and_a_mended_step_has_none(in_scan):
    def jitted(reset):
        def step(p, state):
            body = lambda state, p: read_then(reset, p, state)[::-1]
            return lax.scan(body, state, jnp.stack([p, ~p, p])) if in_scan else body(state, p)

        return jax.jit(step, donate_argnums=1)

    bad, good = jitted(lax_reset), jitted(statefx.reset_if)
    report = statefx.explain(bad, True, STATE)
    assert len(report.copies) == copies_of(SHAPE, bad, True, STATE) > 0
    assert {copy.path for copy in report.copies} == {"state['memory']"}
    assert any(copy.every_step for copy in report.copies) and not report.undonated
    with pytest.raises(AssertionError, match=r"(?s)state\['memory'\] f32\[1024,512\], 2 MiB, on every step.*Remedy"):
        assert_in_place(bad, True, STATE)
    assert_in_place(good, True, STATE)


def test_a_copy_that_statefx_cannot_avoid_is_shown():
    def step(p, memory):
        return statefx.reset_if(p, memory), memory[:4]

    assert any(
        c.every_step and c.path == "memory"
        for c in statefx.explain(jax.jit(step, donate_argnums=1), True, spec(*SHAPE)).copies
    )


def test_a_copy_in_a_taken_branch_is_not_on_every_step():
    def step(p, memory):
        edited = lambda: lax.dynamic_update_slice(memory, memory[1:2], (0, 0)) @ memory[:2].T
        return statefx.cond(p, edited, lambda: jnp.zeros((SHAPE[0], 2)), strategy="cond")

    jitted = jax.jit(step)
    copies = statefx.explain(jitted, True, spec(*SHAPE)).copies
    assert [(copy.path, copy.every_step) for copy in copies] == [("memory", False)]
    assert_in_place(jitted, True, spec(*SHAPE))


def test_undonated_state():
    def step(p, memory, weights, x):
        return statefx.reset_if(p, memory), jax.grad(lambda w: (x @ w @ w.T).sum())(weights)

    args = True, spec(*SHAPE), spec(*SHAPE), spec(2, SHAPE[0])
    assert [state.path for state in statefx.explain(jax.jit(step), *args).undonated] == ["memory"]
    with pytest.raises(AssertionError, match=r"(?s)not donated.*memory.*donate_argnums"):
        assert_in_place(jax.jit(step), *args)
    assert_in_place(jax.jit(step, donate_argnums=1), *args)


class Memory(nnx.Module):
    def __init__(self):
        self.rows = nnx.Variable(jnp.ones(SHAPE))

    def __call__(self, p):
        seen = self.rows[:4]
        statefx.nnx.cond(p, lambda: self.rows.set_value(jnp.zeros(SHAPE)), lambda: None)
        return seen


def test_nnx_jit():
    model, step = Memory(), lambda model, p: model(p)
    assert [state.path for state in statefx.explain(nnx.jit(step), model, True).undonated] == ["model.rows.value"]
    assert_in_place(nnx.jit(step, donate_argnums=0), model, True)
    assert model.rows[...].all()


def lanes(cond, branch, **options):
    def lane(w, x):
        return cond(x[0] > 0, lambda x: branch(w, x), lambda x: x, x, **options)

    return jax.vmap(jax.jit(lane), (None, 0)), spec(128, 128), spec(512, 128)


def test_selects_and_skipped_work():
    costly, cheap = (lambda w, x: x @ w), (lambda w, x: -x)
    (select,) = statefx.explain(*lanes(lax.cond, costly)).selects
    assert (select.source, select.lanes) == (line_of(lanes, 2), 512) and select.flops >= 2 * 512 * 128 * 128
    with pytest.raises(AssertionError, match=r"(?s)every branch runs on all 512 lanes.*Use statefx.cond"):
        assert_skips_work(*lanes(lax.cond, costly))
    with pytest.raises(AssertionError, match=r"(?s)select over 512 lanes.*strategy='cond'"):
        assert_skips_work(*lanes(statefx.cond, costly, strategy="select"))
    assert_skips_work(*lanes(statefx.cond, costly, rate=0.1))
    assert_skips_work(*lanes(statefx.cond, cheap, strategy="select"))
    assert not statefx.explain(lambda i, x: lax.select_n(i, x, x @ x), jnp.zeros((4, 4), int), spec(4, 4)).selects


def test_a_dispatch_that_runs_every_expert_wastes_work():
    def routed(strategy):
        def token(w, x):
            return statefx.dispatch(x.argmax(), lambda w, x: x @ w, w, x, strategy=strategy, name="experts")

        return jax.vmap(token, (None, 0)), spec(4, 64, 64), spec(256, 64)

    with pytest.raises(AssertionError, match="experts: select over 256 lanes"):
        assert_skips_work(*routed("select"))
    assert_skips_work(*routed("gather"))


def test_constants_and_residuals():
    table = jnp.ones(SHAPE)

    def loss(w, h):
        step = lambda h, _: (jnp.sin(h * w), None)
        return lax.scan(step, h + jax.jit(lambda h: h @ table)(jnp.ones(SHAPE[0])), length=64)[0].sum()

    report = statefx.explain(jax.grad(loss), spec(SHAPE[1]), spec(SHAPE[1]))
    assert [array.bytes for array in report.constants] == [table.nbytes]
    assert {array.shape for array in report.residuals} == {"float32[64,512]"}
    assert line_of(loss, 1) in {array.source for array in report.residuals}
    assert report.temp_bytes >= sum(array.bytes for array in report.residuals) > 0


def test_a_dense_gradient_is_named_with_its_remedy():
    def loss(guard, w, memory):
        def step(m, i):
            m = statefx.periodic_reset(i, m.at[i].set(guard(w)), every=3)
            return m, (m[i - 1] * w).sum()

        return lax.scan(step, memory, jnp.arange(5))[1].sum()

    explain = lambda guard: statefx.explain(jax.grad(functools.partial(loss, guard)), spec(SHAPE[1]), spec(*SHAPE))
    (dense,) = explain(lambda w: w).dense_gradients
    assert dense.bytes == 2 << 20 and "stop_gradient" in dense.remedy
    assert not explain(lax.stop_gradient).dense_gradients


def test_text_html_and_dict():
    def step(p, state):
        return [statefx.reset_if(p, state["<i>"] + i, name="<b>") for i in range(30)], state

    report = statefx.explain(step, True, {"<i>": spec(*SHAPE)})
    lines, page = str(report).splitlines(), report._repr_html_()
    assert max(map(len, lines)) <= 100
    assert page.count("conditional &lt;b&gt;") >= 30 and "<b>" not in page and "<i>" not in page
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()


def test_neither_assertion_passes_on_a_program_that_cannot_be_read(monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "as_text", lambda self: "a new format")
    assert "Large copies: unknown" in str(statefx.explain(jnp.sin, 1.0))
    with pytest.raises(AssertionError, match="unknown"):
        assert_in_place(jnp.sin, 1.0)
    with pytest.raises(AssertionError, match="unknown"):
        assert_skips_work(*lanes(statefx.cond, lambda w, x: x @ w, strategy="cond"))


def test_every_site_is_printed_dearest_first_with_a_path_that_opens(tmp_path, monkeypatch):
    file = tmp_path / ("a long-named folder " * 6 + "x") / "model.py"
    file.parent.mkdir()
    file.write_text("def layer(n, p, x):\n    return cond(p, lambda: x[:n].sum(), lambda: 0.0, name=f'n{n}')\n")
    exec(compile(file.read_text(), file, "exec"), scope := {"cond": statefx.cond})
    sizes = [3, 50, 1, 400, 20, 7]
    report = statefx.explain(lambda p, x: [scope["layer"](n, p, x) for n in sizes], True, spec(400))
    assert [site.name for site in report.sites] == [f"n{n}" for n in sizes]
    assert re.findall(r"\bn(\d+):", str(report)) == ["400", "50", "20", "7", "3", "1"]
    for folder in tmp_path, pathlib.Path(__file__).parent:
        monkeypatch.chdir(folder)
        paths = re.findall(r"^  (.*):2:", str(report), re.MULTILINE)
        assert len(paths) == len(sizes) and all(map(file.samefile, paths))


def test_explain_vmap_counts_work_on_python_numbers_once_and_leaves_shapes_alone():
    def f(x, a, b, rows):
        return jnp.ones(rows) * x + (a + b)

    report = statefx.explain_vmap(f, [0, None, None, None], spec(100), 1.0, 2.0, 5)
    want = statefx.explain_vmap(lambda x, a, b: f(x, a, b, 5), [0, None, None], spec(100), spec(), spec())
    assert report.once_flops == want.once_flops == 1 and report.per_lane_flops == want.per_lane_flops


@pytest.mark.parametrize(("cond", "shared_in_branch"), [(statefx.cond, True), (lax.cond, False)])
def test_explain_vmap(cond, shared_in_branch):
    def f(w, x):
        square = jnp.matmul(w, w)
        y = jnp.matmul(x, square)
        return cond(y[0] > 0, lambda: y @ (w @ w), lambda: y)

    report = statefx.explain_vmap(f, (None, 0), spec(32, 32), spec(100, 32))
    lines = {line.source: (line.once_flops, line.per_lane_flops) for line in report.lines}
    assert lines[line_of(f, 1)] == (2 * 32**3, 0) and lines[line_of(f, 2)] == (0, 2 * 32**2)
    assert (lines[line_of(f, 3)][0] == 2 * 32**3) == shared_in_branch == (report.per_lane_flops < 32**3)
    assert "test_explain.py" in str(report)
    with pytest.raises(ValueError, match="in_axes"):
        statefx.explain_vmap(f, None, spec(32, 32), spec(100, 32))


def test_a_plain_conditional_inside_gathered_lanes():
    def outer(pred, true_fun, false_fun, x):
        return statefx.cond(x[1] > 0, lambda x: lax.cond(pred, true_fun, false_fun, x), false_fun, x, strategy="cond")

    with pytest.raises(AssertionError, match="vmap turned conditionals into selects"):
        assert_skips_work(*lanes(outer, lambda w, x: x @ w))


def test_a_large_argument_counts_though_its_shards_are_small():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    step = jax.jit(lambda p, m: (statefx.reset_if(p, m), m), donate_argnums=1)
    with pytest.raises(AssertionError, match="are copied"):
        assert_in_place(step, True, jax.ShapeDtypeStruct(SHAPE, jnp.float32, sharding=sharding))


def test_a_plain_conditional_inside_a_batched_loop():
    def looped(pred, true_fun, false_fun, x):
        body = lambda s: (s[0] + 1, lax.cond(pred, true_fun, false_fun, s[1]))
        return statefx.while_loop(lambda s: s[0] < 5 * x[1], body, (0, x), strategy="gather")[1]

    with pytest.raises(AssertionError, match="vmap turned conditionals into selects"):
        assert_skips_work(*lanes(looped, lambda w, x: x @ w))


def test_each_use_of_a_site_has_a_key_of_its_own():
    named = lambda name, x: statefx.cond(x > 0, jnp.sin, jnp.cos, x, name=name)
    shared = jax.jit(functools.partial(named, "a"))
    step = lambda xs: (shared(xs[0]), jax.vmap(shared)(xs), named("a", xs[1]), named("a#2", xs[2]))
    sites = statefx.explain(step, jnp.ones(4)).sites
    assert {site.key: site.lanes for site in sites} == {"a": None, "a@2": 4, "a#2": None, "a#2#2": None}
