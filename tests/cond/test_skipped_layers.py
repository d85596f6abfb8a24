"""A layer that is skipped does not slice its weights."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, counting_compiles, normal, python_if, spec, temp_bytes
from jax import lax

import statefx

LAYERS, WIDTH = 4, 72
WEIGHTS = {"w": normal(0, LAYERS, WIDTH, WIDTH) / 9, "v": normal(1, LAYERS, WIDTH, WIDTH) / 9}
X = normal(2, 3, WIDTH)
skipping = functools.partial(statefx.cond, strategy="cond")


def block(cond, runs, layer, x):
    return cond(runs, lambda: jnp.tanh(x @ layer["w"]) @ layer["v"], lambda: x)


def unrolled(cond, weights, x, runs):
    for i in range(LAYERS):
        x = block(cond, runs[i], jax.tree.map(lambda w, i=i: w[i], weights), x)
    return x


def scanned(weights, x, runs, wrap=lambda f: f, scan=statefx.scan, cond=skipping, **options):
    step = wrap(functools.partial(block, cond))
    return scan(lambda x, at: (step(*at, x), None), x, (runs, weights), **options)[0]


def slices_outside_branches(fun, *args):
    """Counts, in the compiled text, the instructions outside every branch whose result is one layer's matrix."""
    text = jax.jit(lambda *args: fun(*args)).lower(*args).compile().as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\{$(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    outside = re.findall(r"ENTRY (%\S+)", text) + re.findall(r"body=(%[\w.\-]+)", text)
    pattern = rf"= f32\[(?:[12],)?{WIDTH},{WIDTH}\]\S* (?:fusion|dynamic-slice|slice|copy)\("
    return sum(len(re.findall(pattern, bodies[name])) for name in outside)


def gradient(fun):
    return jax.grad(lambda weights, x, runs: (fun(weights, x, runs) ** 2).sum(), 1)


@pytest.mark.parametrize(
    ("form", "transform"),
    [
        (scanned, None),
        (scanned, gradient),
        (functools.partial(scanned, wrap=jax.jit), None),
        (functools.partial(scanned, wrap=jax.checkpoint), gradient),
        (functools.partial(scanned, unroll=2), None),
        (functools.partial(scanned, checkpoints=2), None),
        (statefx.rewrite(functools.partial(scanned, scan=lax.scan)), None),
        (statefx.rewrite(functools.partial(scanned, scan=lax.scan, cond=lax.cond), strategy="cond"), gradient),
    ],
    ids=["scan", "gradient", "jit", "checkpoint", "unroll", "checkpoints", "rewrite", "rewrite of lax.cond"],
)
def test_only_a_layer_that_runs_is_sliced(form, transform):
    transform = transform or (lambda fun: fun)
    runs = [True, False, False, True]
    args = WEIGHTS, X, jnp.array(runs)
    assert slices_outside_branches(transform(form), *args) == 0
    want = transform(functools.partial(unrolled, python_if))(WEIGHTS, X, runs)
    assert_close(jax.jit(transform(form))(*args), want, 1e-4)


def test_a_layer_that_no_lane_runs_is_not_sliced():
    batched = jax.vmap(scanned, (None, 0, 0))
    runs = [[True, False, False, True], [True, True, False, False], [False] * 4]
    assert slices_outside_branches(batched, WEIGHTS, X, jnp.array(runs)) == 0
    want = jnp.stack([unrolled(python_if, WEIGHTS, x, own) for x, own in zip(X, runs)])
    assert_close(jax.jit(batched)(WEIGHTS, X, jnp.array(runs)), want, 1e-4)


def test_a_function_that_others_call_keeps_its_meaning():
    shared = jax.jit(functools.partial(block, skipping))

    def fun(weights, x, runs):
        summed = jax.tree.map(lambda w: w.sum(0), weights)
        return shared(runs[0], summed, scanned(weights, x, runs, wrap=lambda _: shared))

    runs = [True, False, True, False]
    want = block(python_if, True, jax.tree.map(lambda w: w.sum(0), WEIGHTS), unrolled(python_if, WEIGHTS, X, runs))
    assert_close(jax.jit(fun)(WEIGHTS, X, jnp.array(runs)), want, 1e-4)


FORMS = {
    "scan": scanned,
    "checkpoint": functools.partial(scanned, wrap=jax.checkpoint),
    "checkpoints": functools.partial(scanned, checkpoints=2),
    "rewrite": statefx.rewrite(functools.partial(scanned, scan=lax.scan)),
}


def second_derivative(loss):
    return jax.grad(lambda weights: (jax.grad(loss)(weights)["w"] ** 2).sum())


def over_an_ensemble(loss):
    return lambda weights: jax.vmap(jax.grad(loss))(jax.tree.map(lambda w: jnp.stack([w, -w / 2]), weights))


@pytest.mark.parametrize(
    "transform", [jax.grad, second_derivative, over_an_ensemble, lambda f: lambda w: jax.jvp(f, (w,), (w,))]
)
@pytest.mark.parametrize("form", FORMS)
def test_the_weights_keep_their_derivatives(form, transform):
    runs = [True, False, True, True]
    got = jax.jit(transform(lambda weights: jnp.sin(FORMS[form](weights, X, jnp.array(runs))).sum()))(WEIGHTS)
    assert_close(got, transform(lambda weights: jnp.sin(unrolled(python_if, weights, X, runs)).sum())(WEIGHTS), 2e-3)


def test_the_gradient_of_the_weights_takes_no_more_memory_than_in_lax_scan():
    weights, runs = dict.fromkeys("wv", spec(32, WIDTH, WIDTH)), jnp.ones(32, bool)
    memory = lambda scan: temp_bytes(jax.grad(lambda *args: scanned(*args, scan=scan).sum()), weights, X, runs)
    assert memory(statefx.scan) <= 1.1 * memory(lax.scan)


@pytest.mark.parametrize("reverse", [False, True])
def test_views_of_a_row_move_with_it(reverse):
    def run(scan, cond, flat, runs):
        def step(x, at):
            w = at[1].astype(jnp.float32).reshape(WIDTH, WIDTH).T
            return cond(at[0], lambda: x @ w, lambda: x), x

        return scan(step, X, (runs, flat), reverse=reverse)

    args = WEIGHTS["w"].reshape(LAYERS, -1).astype(jnp.bfloat16), jnp.array([True, True, False, True])
    assert slices_outside_branches(functools.partial(run, statefx.scan, skipping), *args) == 0
    assert_close(run(statefx.scan, skipping, *args), run(lax.scan, lax.cond, *args), 1e-4)


def test_a_row_that_is_needed_anyway_is_sliced_once():
    def fun(scan, weights):
        step = lambda x, w: (skipping(x[0, 0] > 0, lambda: x @ w, lambda: x) @ w, None)
        return scan(step, X, weights)[0]

    text = lambda scan: jax.jit(functools.partial(fun, scan)).lower(WEIGHTS["w"]).as_text()
    assert text(statefx.scan).count("dynamic_slice") == text(lax.scan).count("dynamic_slice")


@pytest.mark.parametrize("transform", [lambda f: f, gradient])
def test_explain_names_the_remedy_for_lax_scan_and_the_remedy_silences_it(transform):
    args = dict.fromkeys("wv", spec(LAYERS, 512, 512)), spec(1024, 512), jnp.ones(LAYERS, bool)
    plain = functools.partial(scanned, scan=lax.scan)
    report = statefx.explain(transform(plain), *args)
    assert [found.shape for found in report.sliced_weights] == ["float32[4,512,512]"] * 2
    assert "statefx.scan" in str(report)
    for mended in scanned, statefx.rewrite(plain):
        assert not statefx.explain(transform(mended), *args).sliced_weights


def test_a_layer_that_a_mask_skips_for_every_token_is_not_sliced():
    def run(choose, weights, masks):
        step = lambda x, at: (choose(at[0], lambda x: jnp.tanh(x @ at[1]["w"]) @ at[1]["v"], x), None)
        return statefx.scan(step, X, (masks, weights))[0]

    masked = functools.partial(run, functools.partial(statefx.when, strategy="gather"))
    plain = functools.partial(run, lambda mask, f, x: jnp.where(mask[:, None], f(x), x))
    masks = jnp.array([[True, False, True], [False] * 3, [True] * 3, [False, True, False]])
    assert slices_outside_branches(masked, WEIGHTS, masks) == 0
    got, want = (jax.jit(jax.value_and_grad(lambda w, f=f: f(w, masks).sum()))(WEIGHTS) for f in (masked, plain))
    assert_close(got, want, 1e-3)


@pytest.mark.parametrize("is_manual", [False, True])
def test_the_gradient_on_a_mesh(is_manual):
    mesh, runs, xs = jax.make_mesh((2,), ("d",)), [True, False, False, True], normal(3, 4, WIDTH)
    want = jax.grad(lambda weights: unrolled(python_if, weights, xs, runs).sum())(WEIGHTS)
    layers, weights = lambda weights, x: scanned(weights, x, jnp.array(runs)), WEIGHTS
    with jax.set_mesh(mesh):
        if is_manual:
            layers = jax.shard_map(layers, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
        xs, weights = jax.device_put(xs, jax.P("d")), jax.device_put(weights, jax.P())
        assert_close(jax.jit(jax.grad(lambda weights, xs: layers(weights, xs).sum()))(weights, xs), want, 1e-3)


def test_a_number_of_layers_that_an_export_leaves_open():
    (n,) = jax.export.symbolic_shape("n")
    specs = dict.fromkeys("wv", spec(n, WIDTH, WIDTH)), X, jax.ShapeDtypeStruct((n,), bool)
    runs = [True, False, False, True]
    got = jax.export.export(jax.jit(scanned))(*specs).call(WEIGHTS, X, jnp.array(runs))
    assert_close(got, unrolled(python_if, WEIGHTS, X, runs), 1e-4)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the guard of custom rules builds the scan anew")
def test_a_second_call_outside_jit_compiles_nothing():
    def step(x, at):
        return block(skipping, *at, x), None

    run = functools.partial(statefx.scan, step, X, (jnp.ones(LAYERS, bool), WEIGHTS))
    run()
    with counting_compiles() as compiled:
        run()
    assert not compiled
