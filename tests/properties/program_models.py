"""Runs a random program in a model of Haiku, linen or NNX. Only "x" is handed on: the rest is the model's state."""

import functools

import jax
import numpy as np
from frameworks import WIDTH, Handle, python_when
from helpers import python_if, python_switch
from oracles import python_while
from program_apis import Oracle
from program_blocks import CONDITIONALS, Nest, branch, pure_changes, repeat

KINDS = ("module", "noise")


def run_in_model(m, draw, block, scope, x):
    run = functools.partial(run_in_model, m, draw)
    for statement in block:
        if statement.kind in CONDITIONALS:
            x = branch(m, statement, scope, m.get("n"), run, x)
        elif statement.kind == "while":
            x = repeat(m, statement, scope, run, x)
        elif statement.kind == "module":
            x = scope.api.np.tanh(m.layers[statement.control % 2](x))
        elif statement.kind == "noise":
            x = x + draw(m) if draw else x
        else:
            x = store(m, statement, pure_changes(statement, scope, {"x": x} | stored(m))).get("x", x)
    return x


def buffers_of(state):
    return {name: state[name] for name in ("buffer", "spare", "tally") if name in state}


def stored(m):
    y, buffers = m.get("a")
    return {"y": y, "count": m.get("n"), "rest": {"bfloat16": m.get("b")}} | buffers


def store(m, statement, changed):
    """The state "a" is a list that holds a dict. Some statements edit those in place, and others replace them."""
    new = stored(m) | changed
    if "count" in changed:
        m.set("n", new["count"])
    if "rest" in changed:
        m.set("b", new["rest"]["bfloat16"])
    if isinstance(statement, Nest) or statement.control == 0:
        m.set("a", [new["y"], buffers_of(new)])
    else:
        m.live("a")[0] = new["y"]
        m.live("a")[1].update(buffers_of(new))
    return changed


def uniform(m):
    return jax.random.uniform(m.key(), (WIDTH,))


@functools.cache
def first_draws(framework):
    model = framework(lambda m: [np.asarray(uniform(m)) for _ in range(200)], oracle=True)
    return model.apply(*model.init())[0]


@functools.cache
def parameters(framework):
    return framework(None).init()[0]


def as_function(framework, block, has_draws):
    """The model as `(scope, state) -> state`. Both of its layers are `x @ w + w[0]`."""

    def apply(scope, state):
        w = scope.weights["w"]
        held = {"a": [state["y"], buffers_of(state)], "b": state["rest"]["bfloat16"], "n": state["count"]}

        def program(m, draw=uniform):
            return {"x": run_in_model(m, has_draws and draw, block, scope, state["x"])} | stored(m)

        if not isinstance(scope.api, Oracle):
            params = jax.tree.map(lambda p: w if p.ndim == 2 else w[0], parameters(framework))
            return framework(program).apply(params, held)[0]
        m = Handle([lambda x: x @ w + w[0]] * 2, held.__getitem__, held.__setitem__, None)
        m.cond, m.switch, m.when, m.while_loop = python_if, python_switch, python_when, python_while
        draws = iter(first_draws(framework) if has_draws else ())
        return program(m, lambda _: next(draws))

    return apply
