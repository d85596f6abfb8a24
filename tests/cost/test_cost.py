"""How `auto` chooses."""

import logging

import jax
import jax.numpy as jnp
import pytest
from helpers import GPU, lowerings, spec

import statefx
from statefx._cost import cache, choice, platforms, schedule
from statefx._cost.choice import Price


def reset(every):
    return lambda step, memory: statefx.periodic_reset(step, memory, every=every)


def test_a_slow_branch_flips_the_choice(monkeypatch):
    sizes = spec(1 << 16), spec(1 << 26)
    assert [lowerings(reset(100), 0, size) for size in sizes] == [["cond"], ["cond"]]
    monkeypatch.setattr(cache, "constants_for", lambda device: GPU)
    assert [lowerings(reset(100), 0, size) for size in sizes] == [["select"], ["cond"]]


def test_the_rate_counts(monkeypatch):
    monkeypatch.setattr(cache, "constants_for", lambda device: GPU)
    step = lambda rate: lambda p, x: statefx.cond(p, lambda: (x @ x).sum(), lambda: 0.0, rate=rate)
    assert [lowerings(step(rate), True, spec(1024, 1024)) for rate in (0.01, 1.0)] == [["cond"], ["select"]]


@pytest.mark.parametrize(
    ("prices", "winner", "reason"),
    [
        ({"cond": Price(1, 1), "select": Price(0.9, 0.9)}, "cond", "estimated cond"),
        ({"cond": Price(1, 1), "select": Price(0.5, 0.5)}, "select", "estimated cond"),
        ({"select": Price(1, 1), "gather": Price(0.5, 1.1), "loop": Price(0.45, 1)}, "gather", "estimated select"),
        ({"select": Price(1, 1), "gather": Price(0.5, 1.1), "loop": Price(0.1, 2)}, "gather", "estimated select"),
        ({"select": Price(1, 1), "gather": Price(0.5, 2)}, "select", "skipping would lose"),
        ({"select": Price(1, 1), "gather": Price(0.1, 1, "it moves")}, "select", "it moves"),
        ({"gather": Price(1, 1, "it moves"), "loop": Price(0.1, 9, "it moves")}, "loop", "estimated gather"),
    ],
)
def test_a_later_lowering_must_be_clearly_cheaper_and_safe(prices, winner, reason):
    chosen, why = choice.cheapest(prices, "select" if "select" in prices else None, platforms.NOMINAL)
    assert chosen == winner and reason in why


def test_the_compiled_program_follows_the_strategy():
    def has_conditional(strategy):
        f = jax.jit(lambda p, x: statefx.cond(p, jnp.sin, jnp.cos, x, strategy=strategy))
        return "stablehlo.case" in f.lower(True, 1.0).as_text()

    assert has_conditional("cond") and not has_conditional("select")


def test_each_choice_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.INFO, "statefx"):
        jax.jit(lambda p, x: statefx.reset_if(p, x, name="memory")).lower(True, spec(1 << 20))
    assert "memory at" in caplog.text and "cond, because estimated cond" in caplog.text


def test_the_environment_replaces_auto(monkeypatch):
    monkeypatch.setenv("STATEFX_STRATEGY", "select")
    assert lowerings(reset(100), 0, spec(1 << 20)) == ["select"]
    assert lowerings(lambda p, x: statefx.reset_if(p, x, strategy="cond"), True, spec(4)) == ["cond"]
    assert lowerings(lambda p: statefx.cond(p, lambda: jax.debug.print(""), lambda: None), True) == ["cond"]
    monkeypatch.setenv("STATEFX_STRATEGY", "fast")
    with pytest.raises(ValueError, match="STATEFX_STRATEGY is 'fast'"):
        statefx.reset_if(True, 1.0)


@pytest.mark.parametrize("platforms", [["cpu"], ["tpu"], ["cpu", "cuda"]])
def test_export_uses_cond_and_measures_nothing(platforms, monkeypatch):
    monkeypatch.setattr(cache, "constants_for", lambda device: pytest.fail("measured"))
    assert "stablehlo.case" in jax.export.export(jax.jit(reset(2)), platforms=platforms)(0, spec(2)).mlir_module()


def test_lowering_for_another_platform_uses_cond(monkeypatch):
    monkeypatch.setattr(cache, "constants_for", lambda device: pytest.fail("measured"))
    assert "stablehlo.case" in jax.jit(reset(2)).trace(0, spec(2)).lower(lowering_platforms=("tpu",)).as_text()


def test_a_branch_that_costs_nothing_gets_a_schedule():
    passes, *_ = schedule.for_branch(schedule.Profile(0.0, 0.0), 8, platforms.NOMINAL, share=None, one_size=False)
    assert 1 <= passes[0].size <= 8
