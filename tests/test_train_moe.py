"""The transformer with routed experts, made small."""

import concurrent.futures
import json
import socket

import jax
import numpy as np
import pytest
import train_moe
from helpers import QUICK_COMPILES, python

pytestmark = pytest.mark.long
SMALL = "--layers=2", "--experts=4", "--width=32", "--batch=4", "--length=16"


def train(*flags):
    with jax.numpy_rank_promotion("allow"):
        return train_moe.main([*SMALL, *flags])


def test_it_learns_past_a_poisoned_batch_as_the_dense_form_does(monkeypatch, capsys):
    monkeypatch.setitem(train_moe.TOLERANCES, "float32", 1e-3)
    history = train("--steps=40", "--reset-every=15", "--poison=12")
    losses = np.array([row["loss"] for row in history])
    assert np.flatnonzero(np.isnan(losses)).tolist() == [11]
    assert [row["skipped"] for row in history] == [0] * 11 + [1] * 29
    assert losses[-5:].mean() < 0.8 * losses[0]
    routed = 4 * 16 * train_moe.TOP_K
    assert [sum(row["load"]) for row in history] == [routed * (i % 15 + 1) for i in range(40)]
    assert "The losses match" in capsys.readouterr().out


def test_two_processes_on_a_mesh_resume_and_match_one_device(tmp_path):
    def run(steps):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            shared = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--checkpoint={tmp_path}", f"--steps={steps}"
        env = {"JAX_PLATFORMS": "cpu", **QUICK_COMPILES}
        worker = lambda rank: python(
            train_moe.__file__, *SMALL, "--mesh=2x2", "--processes=2", f"--process={rank}", *shared, env=env
        )
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return [done.stdout for done in pool.map(worker, range(2))]

    assert all("step    1" in output for output in run(5))
    assert not any("step    1" in output for output in run(12))
    saved = json.loads((tmp_path / "12" / "history" / "metadata").read_text())["steps"]
    alone = train("--steps=12", "--dtype=bfloat16")
    np.testing.assert_allclose(*([row["loss"] for row in each] for each in (saved, alone)), atol=0.02)
    assert alone[-1]["loss"] < alone[0]["loss"] - 0.3


@pytest.mark.parametrize("flag", ["--mesh=2", "--mesh=1x3", "--mesh=0x1", "--width=30"])
def test_flags_that_do_not_fit_are_refused(flag, capsys):
    with pytest.raises(SystemExit):
        train(flag)
    assert "error: " in capsys.readouterr().err
