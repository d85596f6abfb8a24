"""`rewrite` around a loss as a trainer writes it: the plain values and gradients, with less work."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, forced, normal
from jax import P, lax

import statefx
from statefx._jaxpr import jaxprs

B, T, D, WORDS = 4, 8, 32, 512
W = {
    "mix": normal(0, D, D) / 6,
    "up": normal(1, D, 3 * D) / 6,
    "down": normal(2, 3 * D, D) / 9,
    "head": normal(3, D, WORDS) / 6,
}
X, LABELS = normal(4, B, T, D), np.arange(B * T).reshape(B, T) * 37 % WORDS * np.asarray(normal(5, B, T) > 0.5)
losses = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture(autouse=True)
def _broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


def block(w, x):
    x = x + jax.nn.softmax(x @ x.mT / D) @ x @ w["mix"]
    return x + jax.nn.gelu(x @ w["up"]) @ w["down"] * jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)


def model(w, x):
    return block(w, x) @ w["head"]


def with_accuracy(logits, labels):
    hits = (logits.argmax(-1) == labels) & (labels > 0)
    return (losses(logits, labels) * (labels > 0)).sum() / (labels > 0).sum() + hits.sum()


def folded_into_targets(logits, labels):
    targets = jax.nn.one_hot(labels, WORDS) * (labels[..., None] != 0).astype(float)
    return -jnp.sum(jax.nn.log_softmax(logits) * targets) + jnp.sum((logits.argmax(-1) == labels) * (labels != 0))


def flattened(logits, labels):
    logits, labels = logits[:, :-1].reshape(-1, WORDS), labels[:, 1:].reshape(-1)
    return jnp.mean(-jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels], where=labels != 0)


def twice(logits, labels):
    """The second use of the mask needs a total of the first."""
    each, live = losses(logits, labels), labels > 0
    return jnp.sum(live * jnp.square(each - jnp.mean(each, where=live)))


def finite_only(logits, labels):
    """As in reinforcement learning, where the mask also leaves out what has overflowed."""
    each, counts = losses(logits, labels), jnp.minimum(labels, 1)
    live = (counts > 0) & jnp.isfinite(each) & jnp.isfinite(lax.stop_gradient(each))
    return jnp.where(live, each, 0).sum() + (jax.nn.logsumexp(logits, -1) * counts).sum()


weights = lambda labels: jnp.where(labels > 0, 1.0, 0.0)
LOSSES = {
    "product": lambda logits, labels: (losses(logits, labels) * weights(labels)).sum() / weights(labels).sum(),
    "select": lambda logits, labels: jnp.where(labels > 0, losses(logits, labels), 0).mean(),
    "negated select": lambda logits, labels: jnp.where(labels == 0, 3.0, losses(logits, labels)).mean(),
    "NaN for no label": lambda *args: (
        jnp.nansum(lax.select(args[1] > 0, losses(*args), jnp.full((B, T), jnp.nan)))
        + jnp.nansum(weights(args[1]) * jnp.nan)
    ),
    "complement": lambda logits, labels: ((1 - (labels == 0).astype(float)) * losses(logits, labels)).mean(),
    "integers": lambda logits, labels: (losses(logits, labels) * jnp.minimum(labels, 2)).mean(),
    "normalised": lambda logits, labels: (losses(logits, labels) * (weights(labels) / weights(labels).sum())).sum(),
    "contracted": lambda logits, labels: jnp.vdot(losses(logits, labels), weights(labels)),
    "shifted": lambda logits, labels: (losses(logits[:, :-1], labels[:, 1:]) * weights(labels)[:, 1:]).mean(),
    "two masks": lambda logits, labels: (losses(logits, labels) * ((labels > 0) & (labels < 400))).mean(),
    "with accuracy": with_accuracy,
    "folded into targets": folded_into_targets,
    "flattened": flattened,
    "twice": twice,
    "finite only": finite_only,
    "for each example": lambda *args: jax.vmap(LOSSES["product"])(args[0], args[1].at[:, 0].set(1)).mean(),
    "jitted": jax.jit(with_accuracy),
}
UNMASKED = {
    "no mask": lambda logits, labels: losses(logits, labels).mean(),
    "a term with no mask": lambda logits, labels: with_accuracy(logits, labels) + jnp.square(logits).mean(),
    "weights with a gradient": lambda logits, labels: (losses(logits, labels) * jax.nn.relu(logits[..., 0])).mean(),
    "a mask from the logits": lambda logits, labels: (losses(logits, labels) * (logits.argmax(-1) != labels)).mean(),
    "the mask of another token": lambda logits, labels: (jnp.cumsum(losses(logits, labels), 1) * (labels > 0)).mean(),
    "a mask plus one": lambda logits, labels: (losses(logits, labels) * (weights(labels) + 1)).mean(),
}


def products_on_the_batch(fun, *args):
    """The widths of the products that are outside every conditional of statefx's."""

    def outside(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive is lax.dot_general_p:
                yield eqn.outvars[0].aval.shape[-1:]
            for body in () if "site" in eqn.params else jaxprs.children(eqn):
                yield from outside(body)

    return {width for shape in outside(jax.make_jaxpr(fun)(*args)) for width in shape}


def check(loss, *args):
    with forced("gather"):
        assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(*args) for f in (statefx.rewrite(loss), loss)), 3e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_the_head_and_the_last_mlp_go_under_the_mask(name):
    loss = lambda w, x, labels: LOSSES[name](model(w, x), labels)
    assert products_on_the_batch(statefx.rewrite(loss), W, X, LABELS) == {T, D}
    check(loss, W, X, LABELS)


@pytest.mark.parametrize("name", UNMASKED)
def test_work_that_every_lane_needs_stays(name):
    loss = lambda w, x, labels: UNMASKED[name](model(w, x), labels)
    assert "statefx_branch" not in str(jax.make_jaxpr(statefx.rewrite(loss))(W, X, LABELS))


WRAPPED = {
    "checkpoint": lambda w, x, labels: with_accuracy(jax.checkpoint(model)(w, x), labels),
    "microbatches": lambda w, *batch: lax.map(
        lambda b: with_accuracy(model(w, b[0]), b[1]), tuple(jnp.stack([a, a]) for a in batch)
    ).sum(),
    "padded layers": lambda w, x, labels: sum(
        (x := jnp.where(labels[..., None] > 0, jnp.tanh(model(w, x)[..., :D]), x)).sum() for _ in "ab"
    ),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_masks_at_any_depth(name):
    assert products_on_the_batch(statefx.rewrite(WRAPPED[name]), W, X, LABELS) == {T, D}
    check(WRAPPED[name], W, X, LABELS)


def weighted_mean(w, x, weights):
    return (losses(model(w, x), LABELS) * weights).sum() / jnp.maximum(weights.sum(), 1)


def test_float_weights_are_a_mask_unless_they_are_differentiated():
    floats, fast = jnp.float32(LABELS > 0) / 2, statefx.rewrite(weighted_mean)
    assert products_on_the_batch(fast, W, X, floats) == {T, D}

    def derivatives(loss):
        in_scan = lambda w, weights: lax.map(lambda each: loss(w, X, each), weights[None])[0]
        of_head = lambda weights: jax.grad(lambda head: in_scan(W | {"head": head}, weights))(W["head"])
        return jax.value_and_grad(loss, (0, 2))(W, X, floats), jax.jvp(of_head, (floats,), (jnp.ones((B, T)),))

    check(weighted_mean, W, X, floats)
    with forced("gather"):
        assert_close(*(jax.jit(lambda: derivatives(loss))() for loss in (fast, weighted_mean)), 3e-4)  # noqa: B023


@pytest.mark.parametrize("name", ["product", "shifted", "flattened"])
def test_a_loss_that_returns_its_logits(name):
    def loss(w, x):
        logits = (jax.checkpoint(block) if name == "shifted" else block)(w, x) @ w["head"]
        return LOSSES[name](logits, jnp.asarray(LABELS)), logits

    def with_more(loss):
        """The caller may differentiate the logits after all."""
        return jax.grad(lambda w, x: sum(jnp.sin(y).mean() for y in loss(w, x)))

    fast = statefx.rewrite(loss)
    assert WORDS not in products_on_the_batch(jax.grad(fast, has_aux=True), W, X)
    assert WORDS in products_on_the_batch(fast, W, X), "With no gradient, there is nothing to gain."
    both = lambda loss: jax.jit(lambda *args: (jax.grad(loss, has_aux=True)(*args), with_more(loss)(*args)))(W, X)
    with forced("gather"):
        assert_close(both(fast), both(loss), 3e-4)


@pytest.mark.parametrize("padded", [False, True])
def test_a_jitted_layer_that_is_called_often_stays_one_function(padded):
    layer = jax.jit(block)

    def loss(w, x, labels):
        for _ in range(6):
            x = jnp.tanh(jnp.where(labels[..., None] > 0, layer(w, x), x) if padded else layer(w, x))
        return x.sum() if padded else with_accuracy(x @ w["head"], labels)

    fast, args = statefx.rewrite(loss), (W, jnp.tile(X, (3, 1, 1)), np.tile(LABELS, (3, 1)))
    assert products_on_the_batch(fast, *args) == ({T, D} if padded else {T, D, 3 * D})
    assert padded or str(jax.make_jaxpr(fast)(*args)).count("name=block") == 5
    check(loss, *args)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_on_a_mesh(kind):
    def loss(w, x, labels):
        return folded_into_targets(model(w, x), labels)

    def on_devices(*args):
        local = lambda *args: lax.psum(loss(*args), "data")
        return jax.shard_map(local, in_specs=(P(), P("data"), P("data")), out_specs=P(), axis_names={"data"})(*args)

    types = (jax.sharding.AxisType["Explicit" if kind == "Explicit" else "Auto"],) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axis_types=types)):
        w = jax.device_put(W, P()) | {"head": jax.device_put(W["head"], P(None, "model"))}
        args = w, *jax.device_put((jnp.tile(X, (4, 1, 1)), np.pad(LABELS, ((0, 3 * B), (0, 0)))), P("data"))
        fun = on_devices if kind == "Manual" else lambda w, x, labels: loss(w, x, labels)
        assert WORDS not in products_on_the_batch(statefx.rewrite(fun), *args)
        check(fun, *args)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_float_weights_and_returned_logits_on_a_mesh(kind):
    def loss(head, x, weights):
        logits = (x @ head).astype(jnp.bfloat16)
        return (jax.nn.logsumexp(logits.astype(float), -1) * weights).sum() / (weights.sum() + 1), logits

    def step(wrap):
        fun = jax.grad(wrap(loss), has_aux=True)
        specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": (P(), P("data"))}
        return jax.jit(jax.shard_map(fun, **specs) if kind == "Manual" else fun)

    types = (jax.sharding.AxisType["Explicit" if kind == "Explicit" else "Auto"],)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=types)), forced("gather"):
        batch = jnp.tile(X, (4, 1, 1)), np.pad(np.float32(LABELS > 0), ((0, 3 * B), (0, 0)))
        args = jax.device_put(W["head"], P()), *jax.device_put(batch, P("data"))
        assert WORDS not in products_on_the_batch(step(statefx.rewrite), *args)
        assert_close(step(statefx.rewrite)(*args), step(lambda loss: loss)(*args), 1e-2)


def test_an_optimizer_that_is_multiplied_away():
    optimizer, w = optax.MultiSteps(optax.contrib.muon(0.1), 3), [W["mix"], W["up"]]
    step = lambda state, w: optimizer.update(w, state, w)[::-1]
    assert not products_on_the_batch(statefx.rewrite(step), optimizer.init(w), w)
    run = lambda step: jax.jit(lambda: lax.scan(lambda state, _: step(state, w), optimizer.init(w), length=4))()
    assert_close(run(statefx.rewrite(step)), run(step), 1e-4)


class Tagger(nnx.Module):
    def __init__(self):
        self.rngs, self.norm = nnx.Rngs(0), nnx.BatchNorm(D, rngs=nnx.Rngs(0))
        self.head, self.same_rngs = nnx.Linear(D, WORDS, rngs=self.rngs), self.rngs

    def loss(self, x, labels):
        for rngs in self.rngs, self.same_rngs:
            x = x * jax.random.bernoulli(rngs(), 0.9, x.shape)
        return with_accuracy(self.head(self.norm(x)), labels)


@pytest.mark.parametrize("around", ["loss", "method", "step"])
def test_nnx_modules_and_optimizers_keep_their_updates(around):
    def train(rewrite):
        model = Tagger()
        optimizer = nnx.Optimizer(model, optax.MultiSteps(optax.sgd(0.1), 2), wrt=nnx.Param)
        loss = {"loss": rewrite(Tagger.loss), "method": lambda model, *batch: rewrite(model.loss)(*batch)}

        def step(model, optimizer, x, labels):
            value, grads = nnx.value_and_grad(loss.get(around, Tagger.loss))(model, x, labels)
            optimizer.update(model, grads)
            return value

        jitted = nnx.jit(rewrite(step) if around == "step" else step)
        return [jitted(model, optimizer, X, LABELS) for _ in range(3)], nnx.state((model, optimizer))

    assert_close(train(statefx.rewrite), train(lambda fun: fun), 1e-3)
    graphdef, state = nnx.split(Tagger())
    pure = lambda state: statefx.rewrite(Tagger.loss)(nnx.merge(graphdef, state), X, LABELS)
    assert WORDS not in products_on_the_batch(pure, state)
