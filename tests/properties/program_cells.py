"""The step of a random program that stores a value in an NNX object, and also returns that value."""

import flax.errors
import numpy as np
import pytest
from flax import nnx

import statefx


class Cell(nnx.Module):
    def __init__(self, value):
        self.h = nnx.Variable(value)


# How to make a holder of state, and how to find its Variable.
HOLDERS = [
    (Cell, lambda cell: cell.h),
    (nnx.Variable, lambda variable: variable),
    (lambda value: {"h": nnx.Variable(value)}, lambda held: held["h"]),
]

try:
    HAS_NNX = bool(Cell(0))
except pytest.skip.Exception:  # See without_nnx.py.
    HAS_NNX = False


def cell(step, scope, state):
    """`if c % 2: y = x = sin(x + y)`, with "y" in a holder that the branch is passed or closes over."""
    api, x, fires = scope.api, state["x"], scope.controls[step.control] % 2 == 1
    advance = lambda y: api.np.sin(x + y)
    make, find = HOLDERS[step.variant % 3]
    is_passed, options = step.variant < 3 or step.control == 1, {"strategy": step.strategy}
    y = [state["y"]]

    def store(holder):
        find(holder).set_value(h := advance(find(holder).get_value()))
        return h

    def with_holder(forms):
        holder = make(y[0])
        try:
            if is_passed:
                out = forms.cond(fires, store, lambda _: x, holder, **options)
            elif step.control:
                out = forms.cond(fires, lambda: store(holder), lambda: x, **options)
            else:
                body = lambda carry: (carry[0] + 1, store(holder))
                out = forms.while_loop(lambda carry: carry[0] < fires, body, (np.int32(0), x), **options)[1]
        finally:
            y[0] = find(holder).get_value()  # So a refusal that leaves a write behind shows as well.
        return out, y[0]

    def without_holder():
        return api.cond(fires, lambda: (advance(y[0]),) * 2, lambda: (x, y[0]), **options)

    # The core may refuse a write, and Flax does so first for an object that is closed over. The adapter may not.
    refusals = ValueError if is_passed else (ValueError, flax.errors.TraceContextError)
    by_adapter = lambda: api.unless_refused((), "", lambda: with_holder(statefx.nnx), without_holder)
    new = api.unless_refused(refusals, "", lambda: with_holder(statefx), by_adapter) if HAS_NNX else without_holder()
    return dict(zip("xy", new))
