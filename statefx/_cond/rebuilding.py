"""Equations that, when run, call Python functions."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive

from statefx._jaxpr import interpreter
from statefx._jaxpr.compat import Eqn


def can_open(eqn: Eqn) -> bool:
    return interpreter.can_open(eqn) and "symbolic_zeros" not in eqn.params


def around(eqn: Eqn, opened: interpreter.Opener) -> Eqn:
    """An equation that, when run, builds `eqn` again with `opened(body)` in place of each body."""
    return calling(eqn, lambda *values: interpreter.reopen(eqn, values, opened))


def calling(eqn: Eqn, fun: Callable[..., list[Any]]) -> Eqn:
    """An equation that, when run, calls a Python function."""
    return eqn.replace(primitive=_Call(fun))


class _Call(Primitive):
    multiple_results = True

    def __init__(self, fun: Callable[..., Any]) -> None:
        super().__init__("statefx_call")
        self.fun = fun

    def bind(self, *args: Any, **_: Any) -> Any:
        return self.fun(*args)
