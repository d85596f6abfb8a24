"""The code that only a GPU would get, run on the CPU and compared with Python."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, loop_map, lowered_as_for_a_gpu, normal, python_if

import statefx
import statefx.testing
from statefx._compat import jax_lowering

LANES = 24


def run_as_on_a_gpu(fun, *args, slowdown):
    with lowered_as_for_a_gpu(slowdown):
        compiled = jax.jit(lambda *args: fun(*args)).lower(*args).compile()
    loops = [line for line in compiled.as_text().splitlines() if " while(" in line]
    return compiled, loops


@pytest.mark.parametrize("rate", [None, 0.1])
@pytest.mark.parametrize("branch", ["product", "loop"])
def test_bounded_passes_and_their_gradient(branch, rate):
    def layer(w, x):
        once = lambda x: jnp.tanh(x @ (w @ w))
        return once(x) if branch == "product" else jax.lax.fori_loop(0, 2, lambda _, x: once(x), x)

    def loss(cond, over):
        lane = lambda w, x, live: cond(live, lambda: layer(w, x), lambda: x, strategy="gather", rate=rate)
        return jax.value_and_grad(lambda *args: (over(lane, (None, 0, 0))(*args) ** 2).sum(), (0, 1))

    w, xs, order = normal(0, 8, 8) / 3, normal(1, LANES, 8), normal(2, LANES).argsort()
    compiled, loops = run_as_on_a_gpu(loss(statefx.cond, jax.vmap), w, xs, order < 0, slowdown=1e7)
    assert loops and (branch == "loop" or any("known_trip_count" in line for line in loops))
    for live in 0, 1, 5, 13, LANES:
        assert_close(compiled(w, xs, order < live), loss(python_if, loop_map)(w, xs, order < live), 1e-4)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("query", [(4, 64), (4, 2, 64)], ids=["vectors", "matrices"])
def test_caches_that_are_read_where_they_lie(query, axis):
    def slot(cond):
        def decode(cache, q, at):
            cache = cache.at[1, at].set(q.reshape(4, -1)[:, :64])
            keys = cache[1].transpose(1, 0, 2)
            weights = jax.nn.softmax(jnp.einsum("h...d,htd->h...t", q, keys))
            return cache, jnp.einsum("h...t,htd->h...d", weights, keys) + cache.mean()

        return lambda cache, q, at, live: cond(
            live, lambda: decode(cache, q, at), lambda: (cache, q), strategy="gather", rate=0.1
        )

    caches, q, at = normal(0, 6, 2, 160, 4, 64), normal(1, 6, *query), jnp.arange(6) * 30
    batched = jax.vmap(slot(statefx.cond), (axis, 0, 0, 0), (axis, 0))
    compiled, _ = run_as_on_a_gpu(batched, caches.swapaxes(0, axis), q, at, at < 0, slowdown=1e3)
    for live in [0, 0, 0, 0, 0, 0], [0, 1, 0, 1, 1, 0], [1] * 6:
        cache, out = compiled(caches.swapaxes(0, axis), q, at, live := jnp.array(live, bool))
        assert_close((cache.swapaxes(0, axis), out), loop_map(slot(python_if))(caches, q, at, live), 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.08)])
def test_experts_in_blocks_and_their_gradient(dtype, tolerance):
    expert = lambda w, x: jnp.tanh(x @ w["w"]) * w["scale"]
    by_index = lambda e, fun, w, x, **_: fun(jax.tree.map(lambda a: a[e], w), x)

    def loss(dispatch):
        lanes = jax.vmap(lambda w, x, e: dispatch(e, expert, w, x, strategy="gather"), (None, 0, 0))
        return jax.value_and_grad(lambda *args: (lanes(*args).astype("float32") ** 2).sum(), (0, 1))

    w, xs = (
        {"w": normal(0, 5, 8, 8).astype(dtype) / 3, "scale": normal(1, 5).astype(dtype)},
        normal(2, LANES, 8).astype(dtype),
    )
    lanes = jnp.arange(LANES)
    compiled, loops = run_as_on_a_gpu(loss(statefx.dispatch), w, xs, lanes, slowdown=1e7)
    assert any("known_trip_count" in line for line in loops)
    for route in lanes % 5, lanes * 0 + 3, jnp.minimum(lanes, 4), 4 * (lanes % 2):
        assert_close(compiled(w, xs, route), loss(by_index)(w, xs, route), tolerance)


def test_a_conditional_behind_its_padding():
    step = lambda i, memory: statefx.switch(i, [lambda m: m, jnp.zeros_like, jnp.negative], memory, strategy="cond")
    compiled, _ = run_as_on_a_gpu(step, 0, jnp.ones(3), slowdown=1)
    assert [float(compiled(i, jnp.ones(3))[0]) for i in range(3)] == [1, 0, -1]


@pytest.mark.parametrize(
    ("args", "message"),
    [(("V100",), "'V100'.*'A100', 'H100', 'H200', 'B200'"), (("H100", 0), "from 1 to 4096"), (("H100", 2.0), "whole")],
)
def test_absent_devices_names_what_it_takes(args, message):
    with pytest.raises(ValueError, match=message):
        statefx.testing.absent_devices(*args)


def test_absent_devices_says_what_to_install(monkeypatch):
    monkeypatch.setattr(statefx.testing, "_cards", statefx.testing._cards.__wrapped__)  # An earlier test may have some.
    monkeypatch.setattr(jax_lowering.xla_bridge, "_topology_factories", {})
    monkeypatch.setattr(jax_lowering.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="cuda-compiler"):
        statefx.testing.absent_devices("H100")
