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
from program_steps import SELF_CONTAINED, Step, changes

CONDITIONALS = ("cond", "switch", "when")


class Nest(NamedTuple):
    kind: str
    blocks: list
    control: int = 0
    strategy: str = "auto"
    variant: int = 0  # From 0 to 3. Each kind reads its remaining options from it.
    agreed: str | None = None  # What makes all devices decide alike: "pmax", "psum" or a "constant".


def statements(blocks):
    """Those of all depths."""
    for block in blocks:
        for statement in block:
            yield statement
            yield from statements(getattr(statement, "blocks", ()))


def has_loop(block):
    """Whether a block has a `while` loop, a scan with checkpoints, or a step that may hold a loop."""
    is_loop = lambda each: each.kind in ("while", *SELF_CONTAINED) or (each.kind == "scan" and each.variant % 2)
    return any(is_loop(each) for each in statements([block]) if isinstance(each, Nest | Step))


def agreed_on(nest, api, number):
    if nest.agreed == "constant":
        return nest.control + 1
    return getattr(api, nest.agreed)(number) if nest.agreed else number


def branch(forms, nest, scope, count, run, operand):
    """A conditional of `forms` whose branches are `run(block, scope, operand)`."""
    c = agreed_on(nest, scope.api, scope.controls[nest.control] + (count if nest.variant % 2 else 0))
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
    trips = agreed_on(nest, scope.api, scope.controls[nest.control]) % 5

    def goes_on(carry):
        if nest.agreed in ("pmax", "psum"):  # All that the test depends on must come out of the collective.
            return agreed_on(nest, scope.api, (carry[0] < trips).astype(np.int32)) > 0
        return carry[0] < trips

    def body(carry):
        trip, operand = carry
        return trip + 1, run(nest.blocks[0], on_trip(scope, trip)._replace(guard=trips - trip - 0.5), operand)

    max_steps, checkpoints = [(None, None), (None, 1), (3, None), (None, 2)][nest.variant]
    options = {"max_steps": max_steps, "checkpoints": checkpoints, "strategy": nest.strategy}
    return forms.while_loop(goes_on, body, (np.int32(0), operand), **options)[1]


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
