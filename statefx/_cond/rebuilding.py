"""Builds calls and control flow again around other bodies, which may close over new values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from statefx._cond.conditional import PRIMITIVE_NAME, Conditional
from statefx._cond.primitive import bind
from statefx._jaxpr import compat, jaxprs
from statefx._jaxpr.compat import Eqn, Jaxpr

Opener = Callable[[Jaxpr], Callable[..., list[Any]]]


def can_open(eqn: Eqn) -> bool:
    return eqn.primitive.name in _REBUILD


def around(eqn: Eqn, opened: Opener) -> Eqn:
    """An equation that, when run, builds `eqn` again with `opened(body)` in place of each body."""
    return calling(eqn, functools.partial(_REBUILD[eqn.primitive.name], eqn, opened))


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


def _call(eqn: Eqn, opened: Opener, *args: Any) -> list[Any]:
    def constrain(values: Sequence[Any], name: str) -> list[Any]:
        shardings = eqn.params.get(name, [None] * len(values))
        return [
            lax.with_sharding_constraint(x, s) if isinstance(s, jax.NamedSharding) else x
            for x, s in zip(values, shardings)
        ]

    return constrain(opened(jaxprs.children(eqn)[0])(*constrain(args, "in_shardings")), "out_shardings")


def _checkpoint(eqn: Eqn, opened: Opener, *args: Any) -> list[Any]:
    return jax.checkpoint(opened(jaxprs.children(eqn)[0]), policy=eqn.params["policy"])(*args)


def _cond(eqn: Eqn, opened: Opener, index: Any, *args: Any) -> list[Any]:
    return lax.switch(index, list(map(opened, eqn.params["branches"])), *args)


def _scan(eqn: Eqn, opened: Opener, *args: Any) -> list[Any]:
    fixed, carried = compat.scan_counts(eqn)

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        outs = opened(eqn.params["jaxpr"])(*args[:fixed], *carry, *xs)
        return outs[:carried], outs[carried:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, list(args[fixed : fixed + carried]), list(args[fixed + carried :]), **options)
    return [*carry, *ys]


def _while(eqn: Eqn, opened: Opener, *args: Any) -> list[Any]:
    a, b = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    test, body = opened(eqn.params["cond_jaxpr"]), opened(eqn.params["body_jaxpr"])
    return lax.while_loop(lambda xs: test(*args[:a], *xs)[0], lambda xs: body(*args[a:b], *xs), list(args[b:]))


def _branch(eqn: Eqn, opened: Opener, index: Any, *args: Any) -> list[Any]:
    cond = Conditional(**eqn.params)
    traced = [compat.trace_open(opened(branch), cond.in_avals, "a branch") for branch in cond.branches]
    extra = list({id(x): x for _, consts in traced for x in consts}.values())
    slots = {id(x): i for i, x in enumerate(extra)}

    def widened(jaxpr: Jaxpr, consts: Sequence[Any]) -> Jaxpr:
        run = lambda *xs: jaxprs.run(jaxpr, *(xs[slots[id(x)]] for x in consts), *xs[len(extra) :])
        return compat.trace(run, [*map(jax.typeof, extra), *cond.in_avals])

    lanes = tuple(level._replace(in_axes=(None,) * len(extra) + level.in_axes) for level in cond.lanes)
    cond = cond.replace(branches=tuple(widened(*pair) for pair in traced), lifts=(None,) * len(traced), lanes=lanes)
    return bind(cond, index, [*extra, *args])


_REBUILD: dict[str, Callable[..., list[Any]]] = {
    "jit": _call,
    "closed_call": _call,
    "remat2": _checkpoint,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    PRIMITIVE_NAME: _branch,
}
