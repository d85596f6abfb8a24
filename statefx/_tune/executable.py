"""A step compiled so that it can be run with no effect outside it."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax

from statefx._compat import jax_callbacks
from statefx._compat.jax_core import Jaxpr
from statefx._jaxpr import jaxprs


class Executable:
    """Takes the arguments of a jitted function. Its callbacks and prints do nothing."""

    def __init__(self, jitted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        traced = jitted.trace(*args, **kwargs)
        is_nnx = hasattr(traced, "traced")
        jit = traced.jit_wrapped.jitted_fn if is_nnx else inspect.unwrap(jitted, stop=jax_callbacks.is_jit)
        compiled = jax_callbacks.compile_silently(traced.traced if is_nnx else traced)
        stages = _Stages(jit, compiled)
        self.memory = compiled.memory_analysis()
        # NNX wraps each of JAX's stages, to turn its objects into arrays and back.
        self.call: Callable[..., Any] = (
            dataclasses.replace(traced, traced=stages).lower().compile() if is_nnx else stages
        )


@dataclasses.dataclass(frozen=True)
class _Stages:
    """Stands for JAX's traced, lowered and compiled forms of a function that is compiled already."""

    jit: Any
    compiled: jax.stages.Compiled

    def lower(self, *_: Any, **__: Any) -> Self:
        return self

    compile = lower

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dynamic, named = jax_callbacks.dynamic_arguments(self.jit, args, kwargs)
        return self.compiled(*dynamic, **named)


def closed_over_refs(jaxpr: Jaxpr) -> list[jax.Ref]:
    eqns = list(jaxprs.distinct_eqns(jaxpr))
    bodies = [jaxpr, *(child for eqn in eqns for child in jaxprs.children(eqn))]
    return list({id(x): x for body in bodies for x in body.consts if isinstance(x, jax.Ref)}.values())


@contextlib.contextmanager
def restored(refs: Sequence[jax.Ref]) -> Iterator[None]:
    """Puts back what the Refs held."""
    saved = jax.block_until_ready([ref[...] for ref in refs])
    try:
        yield
    finally:
        for ref, value in zip(refs, saved):
            ref[...] = value
