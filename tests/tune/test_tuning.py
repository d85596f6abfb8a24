import concurrent.futures
import json
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, counting_compiles, lowerings, normal, spec

import statefx
from statefx._compat import jax_core
from statefx._cost.overrides import Overrides
from statefx._tune import stopwatch


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(stopwatch, "_SECONDS_EACH", 0.0)


@pytest.fixture
def clock(monkeypatch):
    """Replaces the stopwatch by `seconds(lowerings, forced)`, and lists what was timed."""

    def install(seconds):
        timed = []

        def fake(self, override):
            timed.append((override.plan, override.forced))
            return seconds(dict(override.plan.lowerings), override.forced)

        monkeypatch.setattr(stopwatch.Step, "seconds", fake)
        monkeypatch.setattr(stopwatch.Step, "compile_in_time", lambda *_: None)
        return timed

    return install


def make_step(names=("a", "b"), op=jnp.sin):
    def step(i, x):
        for name in names:
            x = statefx.cond(i % 10 == 0, op, lambda x: x, x, rate=0.1, name=name)
        return x

    return jax.jit(step)


X = spec(1 << 16)
ARGS = 1, np.ones(1 << 16, np.float32)


def tune(*args, **kwargs):
    return statefx.tune(*args, progress=False, **kwargs)


@pytest.fixture
def plan(clock):
    clock(lambda chosen, _: 2.0 - (chosen["a"] == "select") + (chosen["b"] == "select"))
    return tune(make_step(), *ARGS)


def chosen(plan):
    return [entry.lowering for entry in plan.entries.values()]


def test_paths_are_weighted_by_rate(clock):
    def seconds(if_taken):
        return lambda chosen, forced: 2.0 if chosen["a"] == "select" else [1.0, if_taken][dict(forced)["a"]]

    for if_taken, want in (5.0, "cond"), (50.0, "select"):
        clock(seconds(if_taken))
        assert chosen(tune(make_step("a"), *ARGS)) == [want]


def test_a_gain_within_the_noise_keeps_auto(clock):
    rng = np.random.default_rng(0)
    clock(lambda chosen, _: rng.uniform(1, 3) - 0.05 * (chosen["a"] == "select"))
    assert chosen(tune(make_step("a"), *ARGS)) == ["cond"]


def test_a_gain_that_needs_all_selects_is_found(clock):
    clock(lambda chosen, _: [2.0, 3.0, 1.0][list(chosen.values()).count("select")])
    assert chosen(tune(make_step(), *ARGS)) == ["select", "select"]


def test_the_search_is_linear_and_has_a_budget(clock):
    for count in 2, 6:
        timed = clock(lambda *_: 1.0)
        tune(make_step([None] * count), *ARGS)
        assert len(set(timed)) == 4 * count + 4
    timed = clock(lambda *_: 1.0)
    assert chosen(tune(make_step(), *ARGS, time_budget=0)) == ["cond", "cond"] and not timed


def test_the_costliest_site_comes_first_and_the_budget_holds_within_a_site(clock, monkeypatch):
    def step(i, x):
        x = statefx.when(i > 0, jnp.sin, x, name="cheap")
        return statefx.when(
            i > 1, lambda x: jnp.tile(x[:256] @ x.reshape(256, -1) @ x.reshape(256, -1), 256), x, name="costly"
        )

    now = [0.0]
    for name in "monotonic", "perf_counter":
        monkeypatch.setattr(time, name, lambda: now[0])
    clock(lambda *_: now.__setitem__(0, now[0] + 1) or 1.0)
    plan = tune(jax.jit(step), *ARGS, time_budget=30)
    assert plan.entries["costly"].seconds and not plan.entries["cheap"].seconds and 20 <= now[0] <= 30


def test_a_run_is_not_over_until_its_refs_are_written():
    def step(ref, x):
        ref[...] = jax.lax.fori_loop(0, 200, lambda _, y: jnp.tanh(y @ x), ref[...])

    timed = stopwatch.Step(jax.jit(step), (jax.new_ref(jnp.eye(256)), jnp.eye(256)), {}, math.inf)
    timed.seconds(Overrides())
    assert jax_core.buffer_of(timed.copies[0]).is_ready()


def test_the_memory_limit_excludes_the_fastest(clock):
    step = jax.jit(jax.vmap(lambda w, x: statefx.cond(x[0] > 0, lambda: (x @ w @ w.T)[0], lambda: 0.0), (None, 0)))
    args = jnp.ones((8, 1024)), jnp.ones((1024, 8))
    clock(lambda chosen, _: 2.0 - ("select" in chosen.values()))
    assert chosen(tune(step, *args)) == ["select"]
    assert chosen(tune(step, *args, memory_limit=1 << 20)) != ["select"]
    with pytest.warns(UserWarning, match="no plan within the limit"):
        tune(step, *args, memory_limit=1)


def test_a_forced_predicate_takes_that_branch():
    from statefx._cost.overrides import Overrides, overrides

    step = make_step("a")
    for b, want in enumerate([1.0, np.sin(1.0)]):
        with overrides(Overrides(forced=(("a", b),))):
            assert_close(step(1, 1.0), want)


def test_effects_and_loops_are_never_forced():
    seen = []
    countdown = lambda n: jax.lax.while_loop(lambda n: n != 0, lambda n: n - 1, n)

    def step(n):
        statefx.cond(n[0] > 0, lambda: jax.debug.callback(seen.append, n), lambda: None)
        return jax.vmap(lambda n: statefx.cond(n > 0, countdown, lambda n: n, n))(n)

    timed = [entry.seconds.keys() for entry in tune(jax.jit(step), jnp.array([-0.5, 2.0])).entries.values()]
    jax.effects_barrier()
    assert timed == [{"gather", "loop"}] and not seen


def test_donated_inputs_and_nnx_models_come_back_unharmed(capsys):
    def step(model, x, *, scale):
        statefx.nnx.cond(x.sum() > 0, lambda: model(x) is None, lambda: False)
        return x * scale

    model, x = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), normal(0, 4, 3) + 5
    plan = statefx.tune(nnx.jit(step, donate_argnums=(0, 1), static_argnames="scale"), model, x, scale=2)
    assert [entry.seconds.keys() for entry in plan.entries.values()] == [{"cond", "select"}]
    assert not model.mean[...].any() and not x.is_deleted()
    assert "tuning" in capsys.readouterr().err


def has_conditional(lowered):
    return lowered.as_text().count("stablehlo.case")


def test_a_plan_holds_for_compiled_functions_in_this_thread_only(plan):
    step = make_step()
    want = step(*ARGS)
    with plan, counting_compiles() as compiles, concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert_close(step(*ARGS), want)
        assert compiles and has_conditional(step.lower(1, X)) == 1
        assert pool.submit(lambda: has_conditional(step.lower(1, X))).result() == 2
    assert has_conditional(step.lower(1, X)) == 2


def test_apply(plan):
    planned = plan.apply(make_step())
    assert lowerings(planned, 1, X) == lowerings(lambda *xs: planned(*xs), 1, X) == ["select", "cond"]
    assert has_conditional(planned.lower(1, X)) == 1
    planned(*ARGS)
    with counting_compiles() as compiles:
        planned(*ARGS)
    assert not compiles


def test_unnamed_conditionals_are_keyed_by_structure_and_occurrence(clock):
    clock(lambda chosen, _: 2.0 - (list(chosen.values())[1] == "select"))
    plan = tune(make_step([None, None]), *ARGS)

    def moved(i, x):
        x = statefx.cond(i > 0, jnp.sin, lambda x: x, x)
        return statefx.cond(i > 1, jnp.sin, lambda x: x, x)

    with plan:
        assert lowerings(moved, 1, X) == ["cond", "select"]


@pytest.mark.parametrize(
    ("step", "device", "message"),
    [
        (make_step("a", jnp.cos), None, "before this part of the model changed"),
        (make_step("c"), None, "no entry"),
        (make_step("a"), "gpu/other", "another device, gpu/other"),
    ],
)
def test_a_stale_plan_warns_and_falls_back(plan, step, device, message):
    with statefx.Plan(plan.entries, device or plan.device), pytest.warns(UserWarning, match=message):
        assert lowerings(step, 1, X) == ["cond"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_survives_saving_even_on_windows(plan, tmp_path, encoding):
    plan.save(path := tmp_path / "plan.json")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    loaded = statefx.Plan.load(path)
    assert loaded == plan and loaded.to_dict() == plan.to_dict()
    assert str(loaded).splitlines()[2].split() == ["a", "select", "cond", "cond", "2", "s,", "select", "1", "s"]


def test_a_file_of_format_1_loads(tmp_path):
    entry = {"lowering": "select", "automatic": "cond", "signature": "cond-000000", "seconds": {"cond": 0.5}}
    stored = {"format": 1, "device": "cpu/cpu", "entries": {"memory": entry}}
    (path := tmp_path / "plan.json").write_text(json.dumps(stored))
    assert statefx.Plan.load(path).to_dict() == stored | {"format": 2}


def test_only_a_file_of_format_1_is_migrated(tmp_path):
    entry = {"lowering": "select", "automatic": "cond", "signature": "cond-000000", "seconds": {}}
    for version, signature in (1, None), (2, "cond-000000"):
        stored = {"format": version, "device": "cpu/cpu", "entries": {"multi_steps": entry, "accumulator": entry}}
        (path := tmp_path / "plan.json").write_text(json.dumps(stored))
        assert statefx.Plan.load(path).entries["multi_steps"].signature == signature


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:40], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"format": 2', '"format": "2"'), "is damaged.*'str' and 'int'"),
        (lambda text: text.replace('"signature"', '"digest"'), "in the entry 'a', there is no field 'signature'"),
        (lambda text: text.replace("2.0", "null"), "in the entry 'a'.*number"),
        (lambda text: text.replace('"select",', '"fast",'), "is damaged.*no lowering 'fast'"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "version 3, from a newer statefx"),
    ],
)
def test_a_bad_file_is_named(plan, tmp_path, edit, message):
    plan.save(path := tmp_path / "plan.json")
    path.write_text(edit(path.read_text()))
    with pytest.raises(ValueError, match=f"plan.json.*{message}"):
        statefx.Plan.load(path)


def test_tune_needs_real_arrays():
    with pytest.raises(TypeError, match="needs real arrays"):
        tune(make_step(), 1, X)


def test_refs_that_the_step_closes_over_come_back_unharmed():
    memory = jax.new_ref(jnp.full(3, 500.0))

    @jax.jit
    def step(i):
        memory[...] = statefx.periodic_reset(i, memory[...], every=1000) + 1

    assert tune(step, 1).entries
    assert memory[...].tolist() == [500] * 3


def test_a_conditional_on_which_a_loop_depends_is_not_forced(clock):
    def step(n):
        n = statefx.cond(n > 0, lambda: n, lambda: 1 - n, name="before")
        collatz = lambda n: statefx.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1, name="within")
        n = jax.lax.while_loop(lambda n: n != 1, collatz, n)
        return statefx.cond(n > 0, lambda: n + 1, lambda: n, name="after")

    timed = clock(lambda *_: 1.0)
    assert set(tune(jax.jit(step), 27).entries) == {"before", "within", "after"}
    assert {call for _, forced in timed for call, _ in forced} == {"after"}


def test_a_conditional_on_which_a_solver_depends_is_not_forced(clock):
    def step(m):
        m = statefx.cond(jnp.isfinite(m).all(), lambda: m, lambda: jnp.eye(2), name="guard")
        return jnp.linalg.svd(m, compute_uv=False)

    timed = clock(lambda *_: 1.0)
    assert set(tune(jax.jit(step), jnp.ones((2, 2))).entries) == {"guard"}
    assert {forced for _, forced in timed} == {()}


def test_a_batched_loop_is_explained_tuned_and_planned(clock, tmp_path):
    def lane(n):
        halve = lambda n: statefx.cond(n > 8, lambda: n // 2, lambda: n - 1, name="within")
        return statefx.while_loop(lambda n: n > 0, halve, n, name="countdown")

    step, counts = jax.jit(jax.vmap(lane)), jnp.array([3, 40, -2, 9])
    sites = {site.key: site for site in statefx.explain(step, counts).sites}
    assert (sites["countdown"].kind, sites["countdown"].lanes, sites["within"].kind) == ("loop", 4, "conditional")
    assert sites["countdown"].lowering != "gather"

    timed = clock(lambda chosen, _: 2.0 - (chosen["countdown"] == "gather"))
    tune(step, counts).save(tmp_path / "plan.json")
    assert {forced for _, forced in timed} == {()}
    planned = statefx.Plan.load(tmp_path / "plan.json").apply(step)
    assert lowerings(planned, counts)[0] == "gather" and planned(counts).tolist() == [0, 0, -2, 0]
