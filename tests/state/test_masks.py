"""An array predicate computes what `jnp.where` would: values, types, state, sown values and random numbers."""

import functools

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal, spec, temp_bytes

import statefx
import statefx.haiku
import statefx.linen
import statefx.nnx
import statefx.testing

pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow")

X, W, MASK = normal(0, 2, 3, 4), normal(1, 4, 4), np.array([[True, False, True], [False, False, True]])


def where(mask, true_fun, false_fun, *operands):
    def choose(a, b):
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, max(jnp.ndim(a), jnp.ndim(b)))), a, b)

    return jax.tree.map(choose, true_fun(*operands), false_fun(*operands))


def batch_first(w, x):
    assert x.shape == X.shape
    return jnp.sqrt(jnp.abs(jnp.einsum("btd,de->bte", x, w)))


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.checkpoint, jax.grad], ids=["eager", "jit", "checkpoint", "grad"]
)
def test_cond_equals_where(transform, lowering):
    def total(cond):
        return lambda both: (cond(MASK, functools.partial(batch_first, both[0]), lambda x: 2 * x, both[1]) ** 2).sum()

    assert_close(transform(total(statefx.cond))((W, X)), transform(total(where))((W, X)))


@pytest.mark.parametrize(
    ("taken", "other"),
    [
        (lambda x, s: (x * s).sum(-1), lambda *_: 0.0),
        (jnp.multiply, lambda *_: 1),
        (lambda x, s: s, lambda x, s: x[..., :1]),
        (lambda x, s: x.astype(jnp.bfloat16), lambda x, s: x),
        (lambda x, s: x.astype(int), lambda *_: 0.5),
        (lambda x, s: (x.astype(jnp.bfloat16), x.astype(jnp.uint8)), lambda x, s: (jnp.where(x > 0, 1.0, 0.5), 3)),
        (lambda *_: (1, W.sum()), lambda *_: (2, 3.0)),
        (lambda *_: X, lambda *_: np.ones((1, 3, 4), np.float32)),
    ],
    ids=["scalar", "int", "sizes of 1", "dtypes", "kinds", "weak and narrow", "no arrays", "closure"],
)
def test_results_broadcast_and_promote(taken, other):
    args = MASK, X, normal(2, 2, 1, 4)
    got, want = (jax.jit(lambda m, *xs, f=f: f(m, taken, other, *xs))(*args) for f in (statefx.cond, where))
    assert_close(got, want)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)


@pytest.mark.parametrize(
    "mask", [MASK[..., None], MASK[:, :1], MASK[:1], MASK[:1, :1], ~MASK[:1, :1], X > 0], ids=np.shape
)
def test_an_axis_of_size_one_in_the_mask_broadcasts(mask):
    run = lambda cond: jax.jit(jax.value_and_grad(lambda w, m: cond(m, lambda x: x @ w, jnp.sin, X).sum()))(W, mask)
    assert_close(run(statefx.cond), run(where))


def test_a_batch_that_is_empty_or_symbolic():
    step = jax.jit(lambda x: statefx.when(x[..., 0] > 0, lambda x: (x.reshape(-1, 4) @ W).reshape(x.shape), x))
    assert step(X[:0]).shape == (0, 3, 4)
    exported = jax.export.export(step)(jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), 3, 4), X.dtype))
    assert_close(exported.call(X), jnp.where(X[..., :1] > 0, X @ W, X))


def test_an_effect_happens_once_for_the_batch():
    seen = []

    def layer(x):
        jax.debug.callback(lambda y: seen.append(y.shape), y := x @ W)
        return y @ W

    assert_close(jax.jit(statefx.when, static_argnums=1)(MASK, layer, X), jnp.where(MASK[..., None], X @ W @ W, X))
    assert seen == [X.shape]


def test_a_ref_is_written_once():
    def run(cond):
        count = jax.new_ref(jnp.zeros(()))

        def layer(x):
            count[...] += x.sum()
            return x @ W * count[...]

        return jax.jit(lambda x: cond(MASK, layer, lambda x: layer(-x), x))(X), count[...]

    assert_close(run(statefx.cond), run(where))


def test_donated_tables_stay_in_place():
    update = lambda w, m: (w - m, 0.9 * m + jnp.tanh(w))
    step = jax.jit(lambda hit, *tables: statefx.when(hit, update, *tables, rate=0.005), donate_argnums=(1, 2))
    statefx.testing.assert_in_place(step, jax.ShapeDtypeStruct((50_000,), bool), *[spec(50_000, 64)] * 2)


def test_switch_and_top_k():
    index, funs = np.array([[0, 1, 9], [-1, 2, 1]]), [jnp.sin, jnp.cos, jnp.sin, jnp.abs]
    want = jnp.select([(index.clip(0, 3) == i)[..., None] for i in range(4)], [fun(X) for fun in funs])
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


def test_one_function_for_both_branches_sees_the_batch():
    fun = functools.partial(batch_first, W)
    assert_close(statefx.cond(MASK, fun, fun, X), jnp.sqrt(jnp.abs(X @ W)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: statefx.when(MASK, lambda x, w: (x, 2 * w), X, W), r"output\[1\] has shape \(4, 4\)"),
        (lambda: statefx.cond(MASK, jnp.sum, lambda _: 0.0, X), r"output has shape \(\).*jax.vmap"),
        (lambda: statefx.when(MASK, lambda x: x[0, 0][None, None], X), r"output has shape \(1, 1, 4\).*jax.vmap"),
        (lambda: statefx.when(MASK, lambda x: x.mean(1, keepdims=True), X), r"shape \(2, 1, 4\).*jax.vmap"),
        (lambda: statefx.dispatch(MASK * 1, lambda w, x: x[0, 0], W, X), r"output has shape \(4,\).*jax.vmap"),
    ],
)
def test_code_for_one_lane_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_gradient_of_a_head_holds_few_of_its_logits():
    token = lambda w, h: jax.nn.logsumexp(h @ w, -1)
    ours = lambda w, h, mask: statefx.cond(mask, functools.partial(token, w), lambda _: 0.0, h).sum()
    theirs = lambda w, h, mask: jnp.where(mask, token(w, h), 0).sum()
    args = spec(128, 8192), spec(16, 128, 128), jax.ShapeDtypeStruct((16, 128), bool)
    for transform in jax.grad, jax.value_and_grad:
        assert temp_bytes(transform(ours, (0, 1)), *args) < 0.25 * temp_bytes(transform(theirs, (0, 1)), *args)


# Each model runs two stateful functions under a mask, and then draws. It returns its variables and all that it gives.
WIDE, MOST = normal(4, 3, 4, 16), np.arange(12).reshape(3, 4) % 3 > 0


def in_haiku(skips):
    def model(x):
        norm = hk.BatchNorm(True, True, 0.9)

        def block(x):
            shift = hk.get_parameter("shift", (), init=lambda *_: x.mean())
            return hk.dropout(hk.next_rng_key(), 0.5, hk.Linear(16)(norm(x + shift, is_training=True)))

        return (statefx.haiku.cond if skips else where)(MOST, block, lambda x: -block(x), x), hk.next_rng_key()

    f = hk.transform_with_state(model)
    params, state = f.init(jax.random.key(0), WIDE)
    return params, lambda params: f.apply(params, state, jax.random.key(1), WIDE)


def in_linen(skips):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            norm, drop = nn.BatchNorm(False), nn.Dropout(0.5, deterministic=False)

            def block(module, x):
                module.sow("intermediates", "size", abs(x).mean())
                return drop(nn.Dense(16, dot_general_cls=nn.Fp8DirectDotGeneralOp)(norm(x)))

            funs = block, lambda module, x: nn.Dense(16)(block(module, x))
            y = statefx.linen.cond(MOST, *funs, self, x) if skips else where(MOST, *funs, self, x)
            return y, self.make_rng("dropout")

    options = {"rngs": jax.random.key(1), "mutable": ["batch_stats", "intermediates"], "capture_intermediates": True}
    return Model().init(jax.random.key(0), WIDE), lambda variables: Model().apply(variables, WIDE, **options)


def in_nnx(skips):
    def layer(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    stacked = nnx.vmap(layer)(jax.random.split(jax.random.key(0), 2))
    model = nnx.Dict(one=layer(0), norm=nnx.BatchNorm(16, rngs=nnx.Rngs(0)), stacked=stacked)
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)
    call = lambda x, layer: layer(x)

    def block(model, x):
        model.sow(nnx.Intermediate, "hidden", x := nnx.remat(call)(model.norm(x), model.one))
        return nnx.scan(call, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, model.stacked)

    def apply(params):
        model = nnx.merge(graphdef, params, rest, copy=True)
        y = (statefx.nnx.cond if skips else where)(
            MOST, block, lambda model, x: nnx.jit(call)(x, model.one), model, WIDE
        )
        return (y, model.one(WIDE)), nnx.state(model, nnx.Not(nnx.Param))

    return params, apply


@pytest.mark.parametrize("model", [in_haiku, in_linen, in_nnx], ids=["haiku", "linen", "nnx"])
def test_parameters_state_keys_and_gradients_are_those_of_the_plain_form(model, lowering):
    def run(skips):
        variables, apply = model(skips)
        loss = lambda variables: (jnp.sin((results := apply(variables))[0][0]).sum(), results)
        return variables, jax.jit(jax.grad(loss, has_aux=True))(variables)

    with jax.numpy_rank_promotion("allow"):
        assert_close(run(True), run(False), 1e-3)


def test_a_sown_value_that_is_dropped_holds_back_no_skipping():
    def step(model, mask, h):
        def token(h):
            model.sow(nnx.Intermediate, "logits", logits := model(h))
            return jax.nn.logsumexp(logits, -1)

        return statefx.nnx.cond(mask, token, lambda _: 0.0, h, rate=0.1)

    graphdef, state = nnx.split(nnx.Linear(128, 8192, rngs=nnx.Rngs(0)))
    args = state, jax.ShapeDtypeStruct((16, 128), bool), spec(16, 128, 128)
    assert temp_bytes(lambda state, *args: step(nnx.merge(graphdef, state), *args), *args) < 16 * 128 * 8192


def test_a_sown_value_and_the_result_share_one_backward_rule():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-1, 1),))

    def loss(cond, x):
        def layer(x):
            hk.set_state("total", (y := clipped(2 * x)).sum())
            return y

        y, state = hk.transform_with_state(lambda: cond(MASK, layer, jnp.sin, x)).apply({}, {}, None)
        return y.sum() + state["~"]["total"]

    assert_close(*(jax.grad(loss, 1)(cond, X) for cond in (statefx.haiku.cond, where)))


def test_a_function_that_is_listed_twice_is_called_twice():
    def run(cond):
        drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        return cond(MASK, drop, drop, X), nnx.state(drop)

    switch = lambda mask, *args: statefx.nnx.switch(~mask, args[:2], args[2])
    assert_close([run(statefx.nnx.cond), run(switch)], [run(where)] * 2)


def test_a_variable_as_an_operand():
    double = lambda table: jax.tree.map(lambda x: 2 * x, table)
    assert_close(statefx.when(MASK, double, nnx.Variable(X))[...], jnp.where(MASK[..., None], 2 * X, X))
    table = nnx.Variable(W)
    assert_close(
        statefx.nnx.when(MASK, lambda table, x: (table, x @ table[...]), table, X)[1],
        where(MASK, lambda x: x @ W, lambda x: x, X),
    )


def test_a_function_under_a_mask_may_change_the_structure_of_a_module():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

    def convert(x):
        model.adapter, model.label = nnx.Linear(4, 4, kernel_init=lambda *_: W, rngs=nnx.Rngs(0)), "converted"
        del model.bias
        return model.adapter(x)

    assert_close(statefx.nnx.when(MASK, convert, X), jnp.where(MASK[..., None], X @ W, X))
    assert model.label == "converted" and not hasattr(model, "bias")
    assert_close(nnx.jit(lambda model: model.adapter(X))(model), X @ W)


def test_an_error_in_a_later_function_leaves_the_state_as_it_was():
    count = nnx.Variable(jnp.zeros(()))

    def counts(x):
        count[...] += 1
        return x

    with pytest.raises(TypeError, match="do not broadcast"):
        statefx.nnx.cond(MASK, counts, lambda x: x[..., :2], X)
    assert count[...] == 0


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
