"""Checks what the user passed, and puts `cond` and `switch` in one form."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from statefx._compat.jax_core import PyTree
from statefx._cost.call_sites import Masking
from statefx._experts.dispatch import Dispatch
from statefx._lanes import lowering
from statefx._loop.builder import Options
from statefx._state.call import Call, unchanged
from statefx._state.types import numeric

Strategy: TypeAlias = Literal["auto", "cond", "select", "gather", "loop"]

NO_OPERAND: Any = object()


def for_cond(
    pred: ArrayLike,
    true_fun: Callable[..., PyTree],
    false_fun: Callable[..., PyTree],
    strategy: str,
    rate: float | None,
    name: str | None,
) -> Call:
    check_options(strategy, name)
    check_callable({"true_fun": true_fun, "false_fun": false_fun})
    share = 0.5 if rate is None else _share(rate, "rate")
    pred = predicate(pred, "pred")
    if true_fun is false_fun and not pred.ndim:
        return Call(np.zeros((), np.int32), [true_fun], ["true_fun"], [0], (1.0,), strategy, name, frozenset({0}))
    funs, labels = [false_fun, true_fun], ["false_fun", "true_fun"]
    return Call(pred, funs, labels, [1, 0], (1 - share, share), strategy, name, is_hinted=rate is not None)


def for_when(pred: ArrayLike, fun: Callable[..., PyTree], strategy: str, rate: float | None, name: str | None) -> Call:
    check_callable({"fun": fun})
    call = for_cond(pred, fun, unchanged, strategy, rate, name)
    return dataclasses.replace(call, labels=["the implicit else", "fun"])


def for_switch(index: Any, branches: Any, strategy: str, rates: Sequence[float] | None, name: str | None) -> Call:
    check_options(strategy, name)
    if not hasattr(branches, "__iter__"):
        raise TypeError(f"branches must be a sequence of functions, but is {branches!r}. Put them in a list.")
    branches = list(branches)
    if not branches:
        raise ValueError("branches is empty. Give switch at least one function.")
    check_callable({f"branches[{i}]": fun for i, fun in enumerate(branches)})
    shares = _shares(rates, len(branches))
    index = clamped(index, len(branches))
    # A function that is listed twice becomes one branch. Under a mask it is called twice, as in the plain form.
    keys = range(len(branches)) if np.ndim(index) else list(map(id, branches))
    firsts: dict[int, int] = {}
    for i, key in enumerate(keys):
        firsts.setdefault(key, i)
    slots = {key: slot for slot, key in enumerate(firsts)}
    table = np.array([slots[key] for key in keys], np.int32)
    if len(firsts) < len(branches):
        # JAX refuses to look up an index that an explicit mesh axis splits, so this selects.
        index = (
            lax.select_n(index, *(jnp.full_like(index, slot) for slot in table))
            if isinstance(index, jax.Array)
            else table[index]
        )
    merged = tuple(map(float, np.bincount(table, shares)))
    funs, labels = [branches[i] for i in firsts.values()], [f"branches[{i}]" for i in firsts.values()]
    repeated = frozenset(np.flatnonzero(np.bincount(table) > 1).tolist())
    index = index if len(funs) > 1 or np.ndim(index) else np.zeros((), np.int32)
    return Call(index, funs, labels, range(len(funs)), merged, strategy, name, repeated, is_hinted=rates is not None)


def for_dispatch(
    index: Any,
    fun: Callable[..., PyTree],
    strategy: str,
    rates: Sequence[float] | None,
    name: str | None,
    masking: Masking | None,
    **fields: Any,
) -> Call:
    """`index` is in range, or just past it for a lane that goes to no expert. `fields` are those of a `Dispatch`."""
    check_options(strategy, name)
    fields["largest_share"] = None if rates is None else max(_shares(rates, fields["experts"]))
    call = Call(index, [fun], ["fun"], [0], (1.0,), strategy, name, is_hinted=rates is not None, masking=masking)
    return dataclasses.replace(call, operation=Dispatch, fields=fields)


def for_loop(
    cond_fun: Callable[..., PyTree],
    body_fun: Callable[..., PyTree],
    max_steps: int | None,
    checkpoints: int | None,
    strategy: str,
    name: str | None,
) -> Options:
    check_options(strategy, name)
    for label, fun in (("cond_fun", cond_fun), ("body_fun", body_fun)):
        if not callable(fun):
            raise TypeError(f"{label} must be a function of the carry, but is of type {type(fun).__name__}.")
    return Options(
        count(max_steps, "max_steps", 0, "trips"), count(checkpoints, "checkpoints", 1, "carries"), strategy, name
    )


def operands(positional: tuple[Any, ...], keyword: Any, error: type[Exception] = TypeError) -> tuple[Any, ...]:
    """`error` is the type that the framework's own function raises."""
    if keyword is NO_OPERAND:
        return positional
    if positional:
        raise error("Operands were passed both by position and as operand=. Pass them all by position.")
    return (keyword,)


def modern_form(true_fun: Any, false_fun: Any, operands: tuple[Any, ...]) -> tuple[Any, Any, tuple[Any, ...]]:
    """Translates the older `cond(pred, true_operand, true_fun, false_operand, false_fun)`, which `lax` still takes."""
    if callable(true_fun) or len(operands) != 2 or not callable(false_fun) or not callable(operands[1]):
        return true_fun, false_fun, operands
    true_operand, if_true, false_operand, if_false = true_fun, false_fun, *operands
    return (lambda x, _: if_true(x)), (lambda _, x: if_false(x)), (true_operand, false_operand)


def check_options(strategy: object, name: object) -> None:
    if not isinstance(strategy, str) or strategy not in ("auto", *lowering.names()):
        raise ValueError(f"Unknown strategy {strategy!r}. Use 'auto' or one of {lowering.names()}.")
    if name is not None and not (isinstance(name, str) and name):
        raise TypeError(f"name must be a non-empty string or None, but is {name!r}.")
    lowering.default_strategy()


def on_host(x: Any) -> Any:
    """A concrete value as NumPy, which can be computed with while tracing."""
    is_remote = isinstance(x, jax.Array) and (isinstance(x, jax.core.Tracer) or not x.sharding.is_fully_replicated)
    return x if is_remote else np.asarray(x)


def predicate(pred: ArrayLike, what: str) -> Any:
    pred = on_host(numeric(pred, what, "biuf", "a boolean or a number, such as `step % 10 == 0`"))
    return pred if pred.dtype == bool else pred != 0


def period(every: Any, *, traced: bool) -> Any:
    """`every`, checked; an int unless it is traced."""
    wanted = "a whole number of steps, 1 or more"
    if isinstance(every, jax.core.Tracer):
        if traced and not every.ndim:
            return numeric(every, "every", "iu", wanted)
        raise TypeError(f"every must be {wanted}, {'a scalar' if traced else 'known before tracing'}.")
    value = np.asarray(numeric(every, "every", "iuf", wanted))
    if value.ndim or not (1 <= value < math.inf and value % 1 == 0):
        raise ValueError(f"every must be {wanted}, but is {every!r}.")
    return int(value)


def count(value: Any, what: str, least: int, unit: str) -> int | None:
    if value is None:
        return None
    if isinstance(value, jax.core.Tracer):
        remedy = "Compare a counter with it in cond_fun" if what == "max_steps" else "Pass a Python integer"
        raise TypeError(f"{what} is traced, but must be known before tracing. {remedy}.")
    is_whole = isinstance(value, numbers.Integral) or (
        getattr(value, "shape", None) == () and jnp.issubdtype(value.dtype, jnp.integer)
    )
    if isinstance(value, bool) or not is_whole or not least <= value < 2**31:
        raise ValueError(f"{what} must be None or a whole number of {unit} from {least} to 2**31 - 1, not {value!r}.")
    return int(value)


def check_callable(funs: Mapping[str, object]) -> None:
    for label, fun in funs.items():
        if not callable(fun):
            raise TypeError(
                f"{label} must be callable, but is of type {type(fun).__name__}. "
                "Pass the function, not its result: `lambda: value`."
            )


def _share(rate: Any, what: str) -> float:
    if isinstance(rate, jax.core.Tracer):
        raise TypeError(f"{what} is traced, but guides compilation. Pass a Python number between 0 and 1.")
    is_number = isinstance(rate, numbers.Real) or getattr(rate, "shape", None) == ()
    if not is_number or not 0 <= rate <= 1:
        raise ValueError(f"{what} is the share of calls that take a branch and must be between 0 and 1, not {rate!r}.")
    return float(rate)


def _shares(rates: Any, number: int) -> list[float]:
    if rates is None:
        return [1 / number] * number
    if not hasattr(rates, "__len__") or len(rates) != number:
        raise ValueError(f"rates must have one number for each of the {number} branches, but is {rates!r}.")
    shares = [_share(rate, f"rates[{i}]") for i, rate in enumerate(rates)]
    if abs(sum(shares) - 1) > 0.05:
        raise ValueError(f"rates must add up to 1, but add up to {sum(shares):.3g}. Divide them by their sum.")
    return [share / sum(shares) for share in shares]


def clamped(index: Any, number: int) -> Any:
    index = on_host(numeric(index, "index", "biu", "an integer"))
    if not isinstance(index, jax.Array):
        return np.asarray(np.clip(index.astype(object), 0, number - 1), np.int32)[()]
    if index.dtype == bool:
        return (index if number > 1 else jnp.zeros_like(index)).astype(jnp.int32)
    return jnp.clip(index, 0, min(number - 1, jnp.iinfo(index.dtype).max)).astype(jnp.int32)
