"""Plans, the device cache and checkpoints that earlier releases wrote still open, whole."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import released
from flax import serialization
from helpers import assert_close, python_if, python_switch

import statefx
from statefx._cost import cache, calibration


def of_each_release(column):
    rows = [(row[0], fun) for row in released.RELEASES.values() for fun in row[column]]
    return [pytest.param(folder, fun, id=f"{folder.name}-{fun.__name__}") for folder, fun in rows]


def load_plan(step, folder=released.FILES):
    return statefx.Plan.load(folder / f"plan_{step.__name__}.json")


@pytest.mark.filterwarnings("error")  # A plan that does not fit warns.
@pytest.mark.parametrize(("folder", "step"), of_each_release(1))
def test_a_plan_finds_each_of_its_conditionals(folder, step):
    plan = load_plan(step, folder)
    planned = plan.apply(jax.jit(step))
    sites = statefx.explain(planned, *released.PLANNED_ARGUMENTS).sites
    chosen = {site.key: site.lowering for site in sites if site.lanes or site.kind != "loop"}
    stored = {key: entry.lowering for key, entry in plan.entries.items()}
    # A mask has a new digest, and so a new key, since it is traced on the batch.
    assert list(chosen.values()) == list(stored.values()) if step is released.masked_sites else chosen == stored


@pytest.mark.filterwarnings("error")
def test_each_mask_gets_its_own_entry_of_a_plan():
    plan = load_plan(released.masked_sites, released.RELEASES["0.3.0"][0])
    lowerings = ["loop", "select", "gather", "loop", "select", "loop", "gather", "select"]
    entries = {key: dataclasses.replace(entry, lowering=x) for (key, entry), x in zip(plan.entries.items(), lowerings)}
    planned = statefx.Plan(entries, plan.device).apply(jax.jit(released.masked_sites))
    assert [site.lowering for site in statefx.explain(planned, *released.PLANNED_ARGUMENTS).sites] == lowerings


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("folder", "make"), of_each_release(2))
def test_a_plan_finds_the_conditionals_of_adapters_and_optimizers(folder, make):
    plan, run = load_plan(make, folder), make()
    sites = statefx.explain(plan.apply(jax.jit(run.step)), run.state, released.wave(0, 3)).sites
    automatic = [site for site in sites if not site.reason.startswith("strategy=")]
    assert automatic and all(site.lowering == plan.entries[site.key].lowering for site in automatic)


def test_a_planned_gradient_equals_python_s(monkeypatch):
    w, xs = released.PLANNED_ARGUMENTS
    got = load_plan(released.batched_gradient).apply(jax.jit(released.batched_gradient))(w, xs)
    monkeypatch.setattr(statefx, "cond", python_if)
    monkeypatch.setattr(statefx, "switch", python_switch)
    assert_close(got, jax.value_and_grad(lambda w: sum(released.one_lane(w, x).sum() for x in xs))(w), 1e-4)


@pytest.mark.measured
def test_the_device_is_not_measured_again(tmp_path, monkeypatch):
    (path,) = (released.FILES / "cache").iterdir()
    stored = json.loads(path.read_text())

    def restamped(text):
        """Constants belong to one JAX version. Nothing else in the file or its name depends on it."""
        return text.replace(stored["jax"], jax.__version__)

    (tmp_path / restamped(path.name)).write_text(restamped(path.read_text()))
    monkeypatch.setenv("STATEFX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "measure", lambda *_, **__: pytest.fail("measured again"))
    constants = cache.constants_for(jax.devices()[0])
    for field in stored.keys() - {"format", "device", "jax"}:
        assert getattr(constants, field) == stored[field]


def layout(saved):
    return {jax.tree_util.keystr(path): (x.shape, x.dtype) for path, x in jax.tree.leaves_with_path(saved)}


@pytest.mark.parametrize(("folder", "make"), of_each_release(2))
def test_a_run_goes_on_from_its_checkpoint(folder, make):
    run, stem = make(), folder / make.__name__
    saved = stem.with_suffix(".msgpack").read_bytes()
    # Restoring alone would pass over a name that today's state lacks.
    assert layout(serialization.to_state_dict(run.state)) == layout(serialization.msgpack_restore(saved))
    _, got = run.outputs(serialization.from_bytes(run.state, saved), range(released.SAVED_AFTER, released.STEPS))
    np.testing.assert_allclose(got, json.loads(stem.with_suffix(".json").read_text()), rtol=1e-5, atol=1e-6)
