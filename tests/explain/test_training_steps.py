"""What `explain` says of unedited training steps: the waste that is there, and no advice where there is none."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import spec
from jax import lax

import statefx

B, T, D, WORDS, EXPERTS = 8, 32, 64, 1024, 8
W = {"up": spec(D, 4 * D), "down": spec(4 * D, D), "head": spec(D, WORDS)}
X, LABELS = spec(B, T, D), jax.ShapeDtypeStruct((B, T), jnp.int32)
mlp = lambda w, x: jax.nn.gelu(x @ w["up"]) @ w["down"]
attend = lambda x: jax.nn.softmax(x @ x.mT) @ x


def line_of(fun, offset):
    return f"{__file__}:{fun.__code__.co_firstlineno + offset}"


def token_losses(w, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(attend(mlp(w, x)) @ w["head"], labels)


def masked_loss(w, x, labels):
    return (token_losses(w, x, labels) * (labels > 0)).sum()


def training(loss, optimizer=None, w=W):
    optimizer = optimizer or optax.adam(0.1)

    def step(state, x, labels):
        updates, new = optimizer.update(jax.grad(loss)(state[0], x, labels), state[1], state[0])
        return optax.apply_updates(state[0], updates), new

    return statefx.explain(jax.jit(step, donate_argnums=0), (w, jax.eval_shape(optimizer.init, w)), X, LABELS)


def test_a_masked_head_with_its_gradient():
    report = training(masked_loss)
    (found,) = report.skippable
    assert (found.kind, found.lanes, found.source) == ("mask", B * T, line_of(masked_loss, 1))
    assert found.flops == pytest.approx(3 * 2 * B * T * D * WORDS) and 0.55 < found.share < 0.7
    lines = str(report).splitlines()
    assert len(lines) < 9 and "then masked" in lines[1] and "statefx.rewrite(loss)" in str(report)

    mended = training(statefx.rewrite(masked_loss))
    assert not mended.skippable and [site.name for site in mended.sites] == ["masked_loss/mask"] * len(mended.sites)
    assert mended.sites and not re.search(r"-[0-9a-f]{6}|e\+\d", str(mended))


def test_logits_that_the_metrics_read_outside_grad_are_still_computed():
    def step(w, x, labels):
        def loss(w):
            logits = attend(x * (labels > 0)[..., None]) @ w["head"]
            return (jax.nn.logsumexp(logits, -1) * (labels > 0)).sum(), logits

        grads, logits = jax.grad(loss, has_aux=True)(w)
        return grads, ((logits.argmax(-1) == labels) * (labels > 0)).sum()

    (found,) = statefx.explain(step, W, X, LABELS).skippable
    assert found.source == line_of(step, 3) and found.flops == pytest.approx(2 * B * T * D * WORDS)


@pytest.mark.parametrize("is_mean", [False, True])
def test_the_remedy_works_for_weights_that_are_made_outside_grad(is_mean):
    def step(wrap, compare, w, x, labels):
        weights = jnp.where(labels > 0, 1.0, 0.0)

        def loss(w):
            total = (token_losses(w, x, labels) * weights * (weights != 0 if compare else 1)).sum()
            return total / weights.sum() if is_mean else total

        return jax.grad(wrap(loss))(w)

    report = lambda *options: statefx.explain(functools.partial(step, *options), W, X, LABELS)
    (found,) = report(lambda loss: loss, False).skippable
    assert ("weights != 0" in found.remedy) == (not is_mean)
    assert report(statefx.rewrite, not is_mean).sites


def test_one_lane_of_a_rewritten_loss_gets_no_advice():
    def loss(w, x, labels):
        logits = attend(x) @ w["head"]
        return (jnp.where(labels > 9, jax.nn.logsumexp(logits, -1), logits[..., 0]) * (labels > 0)).sum()

    mended = training(statefx.rewrite(loss))
    assert mended.sites and not mended.skippable


def test_masked_layers_in_a_scan():
    def loss(w, x, labels):
        layer = lambda x, _: (jnp.where(labels[..., None] > 0, mlp(w, x := attend(x)), x), None)
        return lax.scan(layer, x, length=3)[0].mean()

    (found,) = training(loss).skippable
    assert (found.kind, found.source) == ("mask", line_of(loss, 1)) and 0.75 < found.share < 0.95


def test_an_optimizer_that_is_multiplied_away():
    (found,) = training(
        lambda *args: token_losses(*args).mean(), optax.MultiSteps(optax.contrib.muon(0.1), 4)
    ).skippable
    assert (found.kind, found.lanes) == ("select", None) and found.share > 0.4 and "statefx.rewrite" in found.remedy


def by_einsum(gates, w, x):
    hidden = jax.nn.gelu(jnp.einsum("btd,edf->btef", x, w["up"]))
    return jnp.einsum("bte,bted->btd", gates, jnp.einsum("btef,efd->bted", hidden, w["down"]))


def by_loop(gates, w, x):
    return sum(gates[..., e, None] * mlp({name: w[name][e] for name in ("up", "down")}, x) for e in range(EXPERTS))


def by_capacity(gates, w, x):
    slots = (gates > 0)[..., None] * jax.nn.one_hot(jnp.cumsum(gates > 0, 1), T // 2)
    return jnp.einsum(
        "btec,ebcd->btd",
        slots,
        jax.vmap(mlp)({k: w[k] for k in ("up", "down")}, jnp.einsum("btec,btd->ebcd", slots, x)),
    )


@pytest.mark.parametrize("combine", [by_einsum, by_loop, by_capacity])
def test_dense_experts(combine):
    def loss(w, x, _):
        scores, choices = lax.top_k(x @ w["router"], 2)
        return combine((jax.nn.one_hot(choices, EXPERTS) * scores[..., None]).sum(-2), w, x).mean()

    w = {"router": spec(D, EXPERTS), "up": spec(EXPERTS, D, 4 * D), "down": spec(EXPERTS, 4 * D, D)}
    with jax.numpy_rank_promotion("allow"):
        found = [each for each in training(loss, w=w).skippable if each.kind == "experts"]
    assert len(found) == (combine is not by_capacity)
    assert all(0.6 < each.share < 0.76 and "statefx.dispatch" in each.remedy for each in found)


def test_the_finished_rows_of_a_decoding_loop():
    def decode(w, x):
        def trip(carry):
            x, tokens = carry
            return attend(x), jnp.where(tokens == 0, 0, (x[:, 0] @ w).argmax(-1))

        return lax.while_loop(lambda carry: carry[1].any(), trip, (x, jnp.ones(B, int)))

    (found,) = statefx.explain(decode, spec(D, 8 * WORDS), X).skippable
    assert (found.kind, found.lanes, found.source) == ("mask", B, line_of(decode, 3))


def test_a_plain_step_gets_no_advice():
    def loss(w, x, labels):
        x = jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, x.shape), mlp(w, x), 0) / jnp.var(x, -1)[..., None]
        scores = jnp.where(jnp.tri(T, dtype=bool) & (labels > 0)[:, None], x @ x.mT, -1e9)
        losses = token_losses(w, jax.nn.softmax(scores) @ x, labels)
        return losses.mean() + ((x @ w["head"]).argmax(-1) == labels).mean()

    with jax.numpy_rank_promotion("allow"):
        report = training(loss, w=W | {"head": spec(D, 8 * WORDS)})
    assert not report.skippable and not any(copy.remedy for copy in report.copies)
    assert str(report).splitlines()[:2] == ["statefx finds nothing to gain in this step.", ""]


def test_the_flops_of_a_trip_leave_out_the_scan_around_the_loop():
    solve = jax.vmap(lambda w, x: lax.while_loop(lambda x: x[0] > 0, lambda x: x @ w, x), (None, 0))
    trip = lambda steps: statefx.explain(
        lambda w, x: lax.fori_loop(0, steps, lambda _, x: solve(w, x), x), spec(D, D), spec(T, D)
    )
    assert trip(1).skippable[0].flops == trip(50).skippable[0].flops == 2 * T * D * D


@pytest.mark.parametrize("wrap", [jax.jit, jax.pmap])
def test_donation_inside_another_function(wrap):
    scaled = lambda donated: wrap(lambda w: 2 * w, donate_argnums=donated)
    for outer in lambda fun: fun, functools.partial:
        reports = [statefx.explain(outer(scaled(donated)), spec(1, 1 << 20)) for donated in ((0,), ())]
        assert [len(report.undonated) for report in reports] == [0, 1]


def test_an_nnx_step_that_is_not_jitted():
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.tanh(model(x)).sum())(model))

    model = nnx.Linear(D, WORDS, rngs=nnx.Rngs(0))
    assert (
        statefx.explain(step, model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), X).temp_bytes > B * T * WORDS
    )


@pytest.mark.parametrize("rate", [0.5, 0.9])
def test_a_rate_that_was_given_is_not_asked_for(rate):
    step = lambda w, x: statefx.when(x[..., 0] > 0, functools.partial(mlp, w), x, rate=rate, strategy="select")
    (site,) = statefx.explain(step, W, X).sites
    assert isinstance(site, statefx.Report.LoweredSite) and "rate=" not in (site.remedy or "")
