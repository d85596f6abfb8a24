"""A head's gradient on an H100, beside a checkpointed loop over tiles."""

import jax
import jax.numpy as jnp
import pytest
from cards import BF16, MIB, count, needs_compiler, spec
from jax import lax

import statefx

pytestmark = needs_compiler


@pytest.mark.parametrize(
    ("words", "width", "tokens"), [(128256, 4096, 8192), (151936, 1024, 32768), (32000, 4096, 16384)]
)
def test_a_head_needs_no_more_than_tiles_and_one_float32_total(words, width, tokens):
    loss = lambda w, x: jax.nn.logsumexp((x @ w.T).astype(jnp.float32), -1)
    tiled = lambda w, x, live: jnp.where(live, lax.map(jax.checkpoint(lambda x: loss(w, x)), x), 0)
    ours = lambda rate: lambda w, x, live: statefx.cond(live, lambda x: loss(w, x), lambda _: 0.0, x, rate=rate)
    args = spec((words, width), BF16), spec((tokens // 1024, 1024, width), BF16), spec((tokens // 1024, 1024), bool)
    temp = lambda form: count(jax.grad(lambda *args: form(*args).sum(), (0, 1)), *args).temp
    limit = temp(tiled) + 4 * words * width / MIB
    assert all(temp(ours(rate)) <= limit for rate in (None, 0.15, 1.0)), limit
