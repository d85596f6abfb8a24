"""How the work of tracing grows, counted in calls of Python functions."""

import functools
import sys

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import assert_close, normal

import statefx

X = jnp.ones(2)


def calls(run):
    count = 0

    def profile(frame, event, _):
        nonlocal count
        count += event == "call"

    sys.setprofile(profile)
    try:
        run()
    finally:
        sys.setprofile(None)
    return count


def warm_calls(fun, *args):
    trace = lambda: jax.make_jaxpr(lambda *args: fun(*args))(*args)
    return trace() and calls(trace)


def in_haiku(layers, record):
    def forward(p):
        write = lambda: hk.set_state("x", -hk.get_state("x"))
        record(calls(lambda: statefx.haiku.cond(p, write, lambda: None)))

    state = {f"layer{i}": {"x": X} for i in range(layers)} | {"~": {"x": X}}
    return lambda p: hk.transform_with_state(forward).apply({}, state, None, p)


def in_linen(layers, record):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, p):
            for i in range(layers):
                self.scope.push(f"layer{i}")
            write = lambda m: m.put_variable("state", "x", -m.get_variable("state", "x"))
            record(calls(lambda: statefx.linen.cond(p, write, lambda m: None, self)))

    state = {f"layer{i}": {"x": X} for i in range(layers)} | {"x": X}
    return lambda p: Model().apply({"state": state}, p, mutable="state")


def in_nnx(layers, record):
    class Layer(nnx.Module):
        def __init__(self):
            self.x, self.shape, self.activation = nnx.Variable(X), (2,), jnp.tanh

    def forward(p):
        model = nnx.List([Layer() for _ in range(layers)])
        record(calls(lambda: statefx.nnx.cond(p, lambda m: m[0].x.set_value(-X), lambda m: None, model)))

    return forward


@pytest.mark.parametrize("model", [in_haiku, in_linen, in_nnx])
def test_a_conditional_runs_no_code_for_layers_that_it_leaves_alone(model):
    counts = []
    for layers in 1, 1, 1000:
        jax.make_jaxpr(model(layers, counts.append))(True)
    assert counts[2] < counts[1] + 500


def switch_over(weights):
    return statefx.switch(weights[0].argmax(), [lambda w=w: jnp.tanh(w).sum() for w in weights])


def reset_of(leaves):
    return sum(statefx.reset_if(leaves[0][0] > 0, leaves)).sum()


def chain_of(weights):
    x = X
    for w in weights:
        x = statefx.cond(x[0] > 0, lambda x, w=w: x * w, lambda x: x, x)
    return x.sum()


@pytest.mark.parametrize("loss", [switch_over, reset_of, chain_of])
def test_four_times_the_size_is_about_four_times_the_work(loss):
    quarter, whole = (warm_calls(jax.grad(loss), [X] * count) for count in (16, 64))
    assert whole < 5.5 * quarter


class Link:
    def __init__(self, following):
        self.following = following


class Trainer:
    def __init__(self, data):
        self.data, self.model = data, nnx.Variable(X)

    def step(self, x):
        return x * self.model[...] * bool(self.data)


class TrainerModule(nnx.Module):
    def __init__(self, data):
        self.data, self.model = data, nnx.Variable(X)

    step = Trainer.step


DATA = {
    "records": lambda n: [{"ids": [i]} for i in range(n)],
    "batches": lambda n: [X] * n,
    "by name": lambda n: {str(i): (i, "text") for i in range(n)},
    "shards": lambda n: [[[i] for i in range(n // 200)] for _ in range(200)],
    "linked": lambda n: functools.reduce(lambda rest, _: Link(rest), range(n), None),
}
HOLDERS = {"closure": lambda data: lambda x: x * bool(data), "self": lambda data: Trainer(data).step}


@pytest.mark.parametrize("cond", [statefx.cond, statefx.nnx.cond])
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("data", DATA)
def test_tracing_does_not_grow_with_a_data_set(data, holder, cond):
    def work(records):
        branch = HOLDERS[holder](DATA[data](records))
        return warm_calls(lambda x: cond(x[0] > 0, branch, lambda x: x, x), X)

    assert work(40_000) < 1.1 * work(4_000)


def test_a_data_set_in_a_module_is_not_read():
    class Records(list):
        def __iter__(self):
            for record in super().__iter__():
                read.append(record)
                yield record

    read = []
    trainer = TrainerModule(Records([i] for i in range(5_000)))
    read.clear()
    assert_close(statefx.nnx.when(jnp.array(True), trainer.step, X), X)
    assert len(read) < 10


def in_a_loop(step, xs):
    return statefx.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, step(c[1])), (0, xs))[1]


def in_lanes(step, xs):
    return jax.vmap(lambda x: statefx.cond(x[0] > 0, step, lambda x: x, x, strategy="gather"))(xs)


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (in_a_loop, lambda step, xs: step(step(step(xs)))),
        (in_lanes, lambda step, xs: jnp.stack([step(x) if x[0] > 0 else x for x in xs])),
    ],
    ids=["loop", "lanes"],
)
def test_a_gradient_through_sums_that_share_their_terms_grows_linearly(ours, plain):
    def loss(run, additions, w):
        def step(x):
            a, b = w, 2 * w
            for _ in range(additions):
                a, b = a + b, a
            return jnp.tanh(x + a / 1e4)

        return run(step, normal(0, 4, 2)).sum()

    w = normal(1, 4, 2) if ours is in_a_loop else normal(1, 2)
    quarter, whole = (jax.jit(jax.grad(functools.partial(loss, ours, count))).lower(w) for count in (4, 16))
    assert whole.as_text().count("stablehlo.add") < 5.5 * quarter.as_text().count("stablehlo.add")
    assert_close(whole.compile()(w), jax.grad(functools.partial(loss, plain, 16))(w))
