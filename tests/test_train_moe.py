"""The transformer with routed experts, made small."""

import jax
import numpy as np
import pytest
import train_moe


@pytest.mark.long
def test_it_learns_past_a_poisoned_batch_as_the_dense_form_does(monkeypatch, capsys):
    for size, value in {"WIDTH": 32, "HIDDEN": 32, "BATCH": 4, "LENGTH": 16, "TOLERANCE": 1e-3}.items():
        monkeypatch.setattr(train_moe, size, value)
    with jax.numpy_rank_promotion("allow"):
        history = train_moe.main(["--steps=40", "--layers=1", "--experts=4", "--reset-every=15", "--poison=12"])
    losses = np.array([metrics.loss for metrics in history])
    assert np.flatnonzero(np.isnan(losses)).tolist() == [11]
    assert [metrics.skipped for metrics in history] == [0] * 11 + [1] * 29
    assert losses[-5:].mean() < 0.8 * losses[0]
    routed = 4 * 16 * train_moe.TOP_K
    assert [metrics.load.sum() for metrics in history] == [routed * (i % 15 + 1) for i in range(40)]
    assert "The losses match" in capsys.readouterr().out
