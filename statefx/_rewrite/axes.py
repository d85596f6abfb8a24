"""Keeps the results of a rewritten function, and of its derivative rule, batched as the original's are.

JAX (0.10 to 0.12) batches a `custom_jvp` or `custom_vjp` function at once, and its rule only when it is
differentiated. It takes for granted that both put the batch on the same axis of each result. They do while they
run the same code, but each is rewritten on its own: a result that `lax.cond` batches on axis 0, statefx may keep on
axis 1, or share between the lanes. The derivative would then get a wrong shape, or a transposed square.
Upstream, still open: https://github.com/jax-ml/jax/issues/16374.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from statefx._compat import jax_binding
from statefx._compat.jax_core import Jaxpr
from statefx._jaxpr import jaxprs
from statefx._lanes.operation import LANES


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Original:
    """Hides a jaxpr from whatever walks the program, since it never runs."""

    jaxpr: Jaxpr

    def __repr__(self) -> str:
        return "original"

    def results(self, operands: Sequence[Any]) -> list[Any]:
        return list(operands[len(self.jaxpr.in_avals) :])


def batched_like(original: Jaxpr, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """`results`. Under `vmap`, each is batched as that of `original(*args)` would be."""
    quiet = jaxprs.only(original, range(len(results)))  # Plain JAX cannot batch every effect that statefx can.
    return _batched_like_p.bind(*args, *results, original=_Original(quiet))


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, original: _Original
) -> tuple[list[Any], Sequence[int | None]]:
    count = len(original.jaxpr.in_avals)
    if axis.name == LANES:  # statefx is lowering, so no derivative is to come.
        return original.results(operands), dims[count:]
    batched, wanted = jax_binding.batch_freely(original.jaxpr, axis, dims[:count])

    def moved(x: Any, have: int | None, want: int | None) -> Any:
        if have == want:
            return x
        x = batching.bdim_at_front(x, have, axis.size, axis.explicit_mesh_axis)
        return x[0] if want is None else jnp.moveaxis(x, 0, want)  # What the original shares is equal in all lanes.

    results = map(moved, operands[count:], dims[count:], wanted)
    return _batched_like_p.bind(*operands[:count], *results, original=_Original(batched)), wanted


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, original: _Original) -> tuple[list[Any], list[Any]]:
    return original.results(primals), original.results(tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, original: _Original) -> list[Any]:
    return [*[None] * len(original.jaxpr.in_avals), *cotangents]


_batched_like_p = Primitive("statefx_batched_like")
_batched_like_p.multiple_results = True
_batched_like_p.def_impl(lambda *operands, original: original.results(operands))
_batched_like_p.def_abstract_eval(lambda *avals, original: original.results(avals))
mlir.register_lowering(_batched_like_p, lambda _, *operands, original: original.results(operands))
batching.fancy_primitive_batchers[_batched_like_p] = _batch
ad.primitive_jvps[_batched_like_p] = _jvp
ad.primitive_transposes[_batched_like_p] = _transpose
