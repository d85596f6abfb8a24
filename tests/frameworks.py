"""One small model in Haiku, linen and NNX, so that a behaviour is written once for all three.

A program is `program(m, *args)`. `m` has two layers, the state "a", "b" and "n", a random stream,
and `cond`, `switch`, `when` and `while_loop`: statefx's, or Python's for the oracle.
"""

import contextlib
import functools

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import python_if, python_switch

import statefx

WIDTH = 3


def initial_state():
    return {"a": jnp.ones(WIDTH), "b": jnp.zeros((), jnp.bfloat16), "n": jnp.zeros((), jnp.int32)}


def python_when(pred, fun, *operands, **_):
    if pred:
        return fun(*operands)
    return operands[0] if len(operands) == 1 else operands or None


def python_while(cond_fun, body_fun, carry):
    while cond_fun(carry):
        carry = body_fun(carry)
    return carry


class Framework:
    """`init() -> params, state` and `apply(params, state, *args) -> output, state`, both pure."""

    def __init__(self, program, oracle=False, **options):
        self.program, self.oracle, self.options = program, oracle, options

    def attach(self, handle, adapter):
        handle.cond = python_if if self.oracle else functools.partial(adapter.cond, **self.options)
        handle.switch = python_switch if self.oracle else functools.partial(adapter.switch, **self.options)
        handle.when = python_when if self.oracle else functools.partial(adapter.when, **self.options)
        handle.while_loop = python_while if self.oracle else functools.partial(adapter.while_loop, **self.options)
        return handle


class Handle:
    def __init__(self, layers, get, set, key, live=None):
        """`live` gets the very object that the state holds, where `get` gives a copy."""
        self.layers, self.get, self.set, self.key, self.live = layers, get, set, key, live or get

    def add(self, name, value):
        self.set(name, self.get(name) + value)


class Haiku(Framework):
    def model(self):
        def forward(*args):
            layers = [hk.Linear(WIDTH), hk.Linear(WIDTH)]
            if hk.running_init():
                return [layer(jnp.ones(WIDTH)) for layer in layers], list(
                    map(hk.set_state, *zip(*initial_state().items()))
                )
            return self.program(
                self.attach(Handle(layers, hk.get_state, hk.set_state, hk.next_rng_key), statefx.haiku), *args
            )

        return hk.transform_with_state(forward)

    def init(self):
        params, state = self.model().init(jax.random.key(0))
        return params, state["~"]

    def apply(self, params, state, *args):
        out, state = self.model().apply(params, {"~": state}, jax.random.key(1), *args)
        return out, state["~"]


class Linen(Framework):
    def model(framework):
        class Model(nn.Module):
            def setup(self):
                self.layers = [nn.Dense(WIDTH), nn.Dense(WIDTH)]

            def __call__(self, *args):
                if self.is_initializing():
                    return [layer(jnp.ones(WIDTH)) for layer in self.layers]
                get, put = (
                    functools.partial(self.get_variable, "state"),
                    functools.partial(self.put_variable, "state"),
                )
                handle = Handle(self.layers, get, put, lambda: self.make_rng("noise"))

                def lifted(fun):
                    return lambda _, *xs: fun(*xs)

                class Adapter:
                    cond = lambda p, t, f, *xs, **kw: statefx.linen.cond(p, lifted(t), lifted(f), self, *xs, **kw)
                    switch = lambda i, fs, *xs, **kw: statefx.linen.switch(i, list(map(lifted, fs)), self, *xs, **kw)
                    when = lambda p, f, *xs, **kw: statefx.linen.when(p, lifted(f), self, *xs, **kw)
                    while_loop = lambda c, b, x, **kw: statefx.linen.while_loop(lifted(c), lifted(b), self, x, **kw)

                return framework.program(framework.attach(handle, Adapter), *args)

        return Model()

    def init(self):
        return self.model().init(jax.random.key(0))["params"], initial_state()

    def apply(self, params, state, *args):
        variables, rngs = {"params": params, "state": state}, {"noise": jax.random.key(1)}
        out, new = self.model().apply(variables, *args, rngs=rngs, mutable=["state"])
        return out, new["state"]


class NnxModel(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(i)) for i in range(2)])
        for name, value in initial_state().items():
            setattr(self, name, nnx.Variable(value))


class Nnx(Framework):
    @staticmethod
    @functools.cache
    def parts():
        return nnx.split(NnxModel(), nnx.Param, ...)

    def init(self):
        return self.parts()[1], initial_state()

    def apply(self, params, state, *args):
        model, rngs = nnx.merge(self.parts()[0], params, self.parts()[2], copy=True), nnx.Rngs(1)
        get, put = (lambda name: getattr(model, name).get_value(), lambda name, x: getattr(model, name).set_value(x))
        for name, value in state.items():
            put(name, value)
        handle = Handle(model.layers, get, put, lambda: rngs(), lambda name: getattr(model, name).get_raw_value())
        out = self.program(self.attach(handle, statefx.nnx), *args)
        return out, {name: get(name) for name in state}


FRAMEWORKS = [Haiku, Linen, Nnx]
with contextlib.suppress(pytest.skip.Exception):  # See without_nnx.py.
    Nnx.parts()
