"""Runs the control flow of a random program. A block is a list of steps and of statements that hold blocks.

    [Nest("while", [[Step("count"), Nest("when", [[Step("set_row", 1)]], 2)]])]

is, but for details:

    for trip in range(controls[0]):
        count += 1
        if (controls[2] + count) % 2:
            buffer[controls[1] + trip] = x
"""

import functools
from typing import NamedTuple

import numpy as np
from program_steps import Step, changes

CONDITIONALS = ("cond", "switch", "when")


class Nest(NamedTuple):
    kind: str
    blocks: list
    control: int = 0
    strategy: str = "auto"
    variant: int = 0  # From 0 to 3. Each kind reads its remaining options from it.


def has_loop(block):
    nests = (statement for statement in block if isinstance(statement, Nest))
    is_loop = lambda nest: nest.kind == "while" or (nest.kind == "scan" and nest.variant % 2)  # With checkpoints.
    return any(is_loop(nest) or any(map(has_loop, nest.blocks)) for nest in nests)


def branch(forms, nest, scope, count, run, operand):
    """A conditional of `forms` whose branches are `run(block, scope, operand)`."""
    c = scope.controls[nest.control] + (count if nest.variant % 2 else 0)
    # "select" is refused for a branch that might never end.
    strategy = "auto" if nest.strategy == "select" and has_loop([nest]) else nest.strategy

    def arm(b, is_taken):
        return functools.partial(run, nest.blocks[b], scope._replace(guard=scope.api.np.where(is_taken, 1.0, -1.0)))

    if nest.kind == "when":
        return forms.when(c % 2 == 1, arm(0, c % 2 == 1), operand, strategy=strategy)
    if nest.kind == "switch":
        index, last = c % 4 - 1, len(nest.blocks) - 1
        arms = [arm(b, scope.api.np.clip(index, 0, last) == b) for b in range(last + 1)]
        return forms.switch(index, arms, operand, strategy=strategy)
    arms = arm(0, c % 2 == 1), arm(1, c % 2 == 0)
    if nest.variant < 2:
        return forms.cond(c % 2 == 1, *arms, operand, strategy=strategy)
    closures = [functools.partial(fun, operand) for fun in arms]
    return forms.cond(c % 2 == 1, *closures, strategy=strategy, rate=0.1)


def on_trip(scope, trip):
    return scope._replace(controls=(scope.controls[0], scope.controls[1] + trip, scope.controls[2]))


def repeat(forms, nest, scope, run, operand):
    """A loop of `forms` whose body is `run(block, scope, operand)`."""
    trips = scope.controls[nest.control] % 5

    def body(carry):
        trip, operand = carry
        return trip + 1, run(nest.blocks[0], on_trip(scope, trip)._replace(guard=trips - trip - 0.5), operand)

    max_steps, checkpoints = [(None, None), (None, 1), (3, None), (None, 2)][nest.variant]
    options = {"max_steps": max_steps, "checkpoints": checkpoints, "strategy": nest.strategy}
    return forms.while_loop(lambda carry: carry[0] < trips, body, (np.int32(0), operand), **options)[1]


def run_pure(block, scope, state):
    for statement in block:
        state = state | pure_changes(statement, scope, state)
    return state


def pure_changes(statement, scope, state):
    api = scope.api
    if isinstance(statement, Step):
        return changes(statement, scope, state)
    if statement.kind in CONDITIONALS:
        return branch(api, statement, scope, state["count"], run_pure, state)
    if statement.kind == "while":
        return repeat(api, statement, scope, run_pure, state)
    (block,), variant = statement.blocks, statement.variant
    if statement.kind == "scan":

        def step(state, trip):
            state = run_pure(block, on_trip(scope, trip), state)
            return state, state["x"]

        trips = np.arange(3, dtype=np.int32)
        state, xs = api.scan(step, state, trips, reverse=variant > 1, checkpoints=[None, 2, None, 1][variant])
        return state | {"y": state["y"] / 2 + np.float32([0.1, 0.2, 0.3]) @ xs}
    if statement.kind == "rewrite":
        plain = lambda api, read, state: run_pure(block, type(scope)(api, *read), state)
        return api.rewrite(plain)((scope.weights, scope.controls), state)
    call = lambda state: run_pure(block, scope, state)
    return (api.checkpoint(call, ["default", "dots", "everything"][variant - 1]) if variant else api.jit(call))(state)
