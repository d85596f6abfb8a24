"""Each element of an array predicate is a lane, which sees the predicate's axes at size 1."""

import functools

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal, python_if, python_switch, spec, temp_bytes

import statefx
import statefx.haiku
import statefx.linen
import statefx.nnx

X, W, MASK = normal(0, 2, 3, 4), normal(1, 4, 4), np.array([[True, False, True], [False, False, True]])


def by_element(one):
    """The meaning of an array predicate, as a Python loop."""

    def run(index, *args, operands=1):
        def lane(at):
            own = lambda x: x[tuple(slice(i, i + 1) if n > 1 else slice(1) for i, n in zip(at, x.shape))]
            return one(index[at], *args[:-operands], *map(own, args[-operands:]))

        results = [lane(at) for at in np.ndindex(index.shape)]
        shape = max((np.shape(x) for x in results), key=len) or (1,) * index.ndim
        return jnp.stack([jnp.broadcast_to(x, shape) for x in results]).reshape(*index.shape, *shape[index.ndim :])

    return run


def batch_first(w, x):
    assert x.shape == (1, 1, 4)
    return jnp.sqrt(jnp.abs(jnp.einsum("btd,de->bte", x, w)))


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.checkpoint, jax.grad], ids=["eager", "jit", "checkpoint", "grad"]
)
def test_cond_equals_a_loop_over_elements(transform, lowering):
    def total(cond):
        return lambda both: (cond(MASK, functools.partial(batch_first, both[0]), lambda x: 2 * x, both[1]) ** 2).sum()

    assert_close(transform(total(statefx.cond))((W, X)), transform(total(by_element(python_if)))((W, X)))


def test_sizes_of_one_and_scalar_results_broadcast():
    scale, norm = normal(2, 2, 1, 4), lambda x, s: (x * s).sum(-1)
    for taken, other in (norm, lambda *_: 0.0), (jnp.multiply, lambda *_: 1), (lambda x, s: x.sum(), lambda *_: 2.0):
        want = by_element(python_if)(MASK, taken, other, X, scale, operands=2)
        assert_close(
            jax.jit(lambda *args, f=taken, g=other: statefx.cond(args[0], f, g, *args[1:]))(MASK, X, scale), want
        )


def test_switch_and_top_k():
    index, funs = np.array([[0, 1, 9], [-1, 2, 1]]), [jnp.sin, jnp.cos, jnp.sin, jnp.abs]
    want = by_element(python_switch)(index, funs, X)
    assert_close([statefx.switch(index, funs, X), jax.jit(lambda i: statefx.switch(i, funs, X))(index)], [want, want])
    experts, choices = normal(3, 5, 4, 6), np.arange(12).reshape(2, 3, 2) % 5
    loss = lambda w: (statefx.dispatch(choices, lambda w, x: x @ w, w, X[:, :, None]) ** 2).sum()
    assert_close(
        jax.grad(loss)(experts),
        jax.grad(lambda w: (jnp.einsum("btd,btkde->btke", X, w[choices]) ** 2).sum())(experts),
        1e-4,
    )


def test_under_vmap_and_scan():
    def layers(when):
        step = lambda x, w: (when(x[..., 0] > 0, lambda x: jnp.tanh(x @ w), x), None)
        return jax.grad(lambda ws: jax.vmap(lambda x: jax.lax.scan(step, x, ws)[0])(jnp.stack([X, -X])).sum())

    masked = lambda mask, fun, x: jnp.where(mask[..., None], fun(x), x)
    assert_close(jax.jit(layers(statefx.when))(jnp.stack([W, W.T])), layers(masked)(jnp.stack([W, W.T])), 1e-4)


def test_one_function_for_both_branches_still_sees_one_lane():
    fun = functools.partial(batch_first, W)
    assert_close(statefx.cond(MASK, fun, fun, X), jnp.sqrt(jnp.abs(X @ W)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: statefx.when(MASK, lambda x, w: (x, w), X, W), r"operands\[1\] has shape \(4, 4\). Close over"),
        (lambda: statefx.when(MASK, lambda x: x, {"a": 1.0}), r"operands\[0\]\['a'\] has shape \(\)"),
        (lambda: statefx.when(MASK[:, :1], jnp.sin, X), "leave that axis out of the predicate"),
        (lambda: statefx.cond(MASK, lambda: X, lambda: -X), r"output has shape \(2, 3, 4\).*pass an array"),
        (lambda: statefx.dispatch(MASK * 1, lambda w, x: x[0, 0], W, X), r"begin with the axes \(1, 1\)"),
    ],
)
def test_a_shape_that_does_not_fit_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_gradient_of_a_head_holds_few_of_its_logits():
    token = lambda w, h: jax.nn.logsumexp(h @ w, -1)
    ours = lambda w, h, mask: statefx.cond(mask, functools.partial(token, w), lambda _: 0.0, h).sum()
    theirs = lambda w, h, mask: jnp.where(mask, token(w, h), 0).sum()
    args = spec(128, 8192), spec(16, 128, 128), jax.ShapeDtypeStruct((16, 128), bool)
    for transform in jax.grad, jax.value_and_grad:
        assert temp_bytes(transform(ours, (0, 1)), *args) < 0.25 * temp_bytes(transform(theirs, (0, 1)), *args)


# Each model gives the output of a dense layer and dropout under a mask, the same without dropout, and a later draw.
ONES, MOST = jnp.ones((3, 4, 64)), np.arange(12).reshape(3, 4) > 0


def in_haiku(writes=False):
    def model():
        dense = hk.Linear(64)
        hk.get_state("n", (), init=jnp.zeros)

        def block(x):
            if writes:
                hk.set_state("n", x.sum())
            return hk.dropout(hk.next_rng_key(), 0.5, dense(x))

        first, second = (statefx.haiku.when(MOST, block, ONES) for _ in range(2))
        return first, second, dense(ONES)

    f = hk.transform_with_state(model)
    params, state = f.init(jax.random.key(0))
    return params, jax.jit(f.apply)(params, state, jax.random.key(1))[0]


def in_linen(writes=False):
    class Model(nn.Module):
        @nn.compact
        def __call__(self):
            dense, n = nn.Dense(64), self.variable("stats", "n", jnp.zeros, ())

            def block(module, x):
                if writes:
                    n.value = x.sum()
                return nn.Dropout(0.5, deterministic=False)(dense(x))

            first, second = (statefx.linen.when(MOST, block, self, ONES) for _ in range(2))
            return first, second, dense(ONES)

    variables = Model().init(jax.random.key(0))
    return variables["params"], jax.jit(lambda key: Model().apply(variables, rngs=key, mutable="stats")[0])(
        jax.random.key(1)
    )


def in_nnx(writes=False):
    rngs = nnx.Rngs(0)
    model = nnx.Dict(
        dense=nnx.Linear(64, 64, rngs=rngs), drop=nnx.Dropout(0.5, rngs=rngs), n=nnx.Variable(jnp.zeros(()))
    )

    def block(model, x):
        if writes:
            model.n[...] = x.sum()
        return model.drop(model.dense(x))

    @nnx.jit
    def run(model):
        first, second = (statefx.nnx.cond(MOST, block, lambda _, x: x, model, ONES) for _ in range(2))
        return first, second, model.dense(ONES)

    return nnx.state(model, nnx.Param), run(model)


FRAMEWORKS = pytest.mark.parametrize("model", [in_haiku, in_linen, in_nnx], ids=["haiku", "linen", "nnx"])


@FRAMEWORKS
def test_parameters_are_made_once_and_each_lane_draws_its_own_dropout(model):
    params, (first, second, dense) = model()
    assert sorted(x.shape for x in jax.tree.leaves(params)) == [(64,), (64, 64)]
    both = np.concatenate([first[MOST], second[MOST]])
    assert len(np.unique(both == 0, axis=0)) == len(both) and np.array_equal(first[0, 0], ONES[0, 0])
    assert_close(first[MOST], jnp.where(first == 0, 0, 2 * dense)[MOST])


@FRAMEWORKS
def test_a_write_to_shared_state_is_refused_by_name(model):
    with pytest.raises(ValueError, match=r"writes \S*n\b.*lanes all share that state"):
        model(writes=True)


def test_a_parameter_made_from_a_lanes_values_is_refused():
    model = lambda: statefx.haiku.when(MASK, lambda x: x + hk.get_parameter("b", (), init=lambda *_: x.mean()), X)
    with pytest.raises(ValueError, match="writes ~/b"):
        hk.transform(model).init(jax.random.key(0))


def test_a_lifted_linen_layer_under_a_mask_in_a_lifted_scan():
    class Layer(nn.Module):
        skips: bool

        @nn.compact
        def __call__(self, x, _):
            block = nn.remat(nn.Dense)(4)
            return statefx.linen.when(MASK, lambda _, x: block(x), self, x) if self.skips else jnp.where(
                MASK[..., None], block(x), x
            ), None

    stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
    with jax.numpy_rank_promotion("allow"):
        params = stack(True).init(jax.random.key(0), X, None)
        assert_close(params, stack(False).init(jax.random.key(0), X, None))
        got, want = (
            jax.grad(lambda p, s=skips: stack(s).apply(p, X, None)[0].sum())(params) for skips in (True, False)
        )
    assert_close(got, want)
