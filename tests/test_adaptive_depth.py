"""The example of adaptive depth."""

import adaptive_depth
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, python


@pytest.mark.long
def test_the_gradients_equal_those_of_a_python_loop():
    with jax.numpy_rank_promotion("allow"):
        pointers, answers, _ = jax.tree.map(jnp.asarray, adaptive_depth.batch(0, 1))
        params, state = jax.jit(adaptive_depth.build().init)(jax.random.key(0), pointers[0], 0)
        got, (trips, _) = jax.jit(jax.grad(adaptive_depth.batch_loss, has_aux=True))(params, state, pointers, answers)
        want = jax.grad(adaptive_depth.looped_loss)(params, state, pointers, answers)
    assert len(np.unique(trips)) > 1, "The tokens should halt at different depths."
    assert all(leaf.any() for leaf in jax.tree.leaves(want["block/linear"]))
    assert_close(got, want, 1e-4)


@pytest.mark.long
def test_the_loss_falls(tmp_path):
    lines = python(adaptive_depth.__file__, "--steps=200", cwd=tmp_path).stdout.splitlines()
    first, *_, last = (float(line.split()[3]) for line in lines if line.startswith("step"))
    assert last < first / 2 and lines[-1] == "The gradients equal those of a Python loop."
