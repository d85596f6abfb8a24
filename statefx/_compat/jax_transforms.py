"""JAX's private transformations of a jaxpr: its derivatives, and its halves under `jax.checkpoint`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.interpreters import ad as private_ad
from jax._src.interpreters import partial_eval as pe
from jax.extend import core
from jax.interpreters import ad

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Jaxpr

# From here on JAX has a second kind of residual, which keeps its pytree structure, and its rules pass those too.
HAS_STRUCTURED_RESIDUALS = jax.__version_info__ >= (0, 11, 1)


def linearize(
    jaxpr: Jaxpr, has_tangent: Sequence[bool], is_vjp: bool, wanted: Sequence[bool] | bool = False
) -> tuple[Jaxpr, Jaxpr, Sequence[bool]]:
    """`inputs -> outputs, residuals`, `residuals, tangents -> tangents`, and which outputs have a tangent.

    The `wanted` outputs get one even if it is zero.
    """
    primal, out_tree, out_flags, _, linear = private_ad.linearize_jaxpr(
        jaxpr, has_tangent, wanted, allow_fwds=False, is_vjp=is_vjp
    )
    if HAS_STRUCTURED_RESIDUALS:
        _, plain, _ = out_tree.unpack()
        inputs, end = linear.jaxpr.invars, len(plain) + sum(has_tangent)
        linear = jax_core.with_inputs(linear, [*inputs[: len(plain)], *inputs[end:], *inputs[len(plain) : end]])
    return primal, linear, out_flags


def unknown_outputs(jaxpr: Jaxpr, unknown: Sequence[bool]) -> list[bool]:
    """Which outputs cannot be computed without the `unknown` inputs."""
    return pe.partial_eval_jaxpr_nounits(jaxpr, list(unknown), False)[2]


def unzip_by_policy(
    jaxpr: Jaxpr, unknown: Sequence[bool], unknown_out: Sequence[bool], policy: Any
) -> tuple[Jaxpr, Jaxpr, Sequence[bool]]:
    """`known inputs -> known outputs, saved`, `saved, all inputs -> all outputs`, and which outputs are unknown."""
    consts = list(jaxpr.consts)
    body = pe.convert_constvars_jaxpr(jaxpr.jaxpr)  # JAX splits only a jaxpr with no constants.
    known_consts = [False] * len(consts)
    first, second, unknown_out, _, count = pe.partial_eval_jaxpr_custom(
        body, [*known_consts, *unknown], True, list(unknown_out), True, policy
    )

    def with_consts(open_jaxpr: Any, at: int) -> Jaxpr:
        half = core.ClosedJaxpr(open_jaxpr, ())
        if not consts:
            return half
        avals = [*half.in_avals[:at], *half.in_avals[at + len(consts) :]]
        return jax_core.trace(lambda *args: core.jaxpr_as_fun(half)(*args[:at], *consts, *args[at:]), avals)

    return with_consts(first, 0), with_consts(second, count), unknown_out


def jvp(jaxpr: Jaxpr, has_tangent_in: Sequence[bool], wanted: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Tangents follow the inputs and the outputs: those that are `wanted` or not zero, as the list says."""
    pushed, has_tangent = private_ad.jvp_jaxpr(jaxpr, list(has_tangent_in), list(wanted))
    return pushed, list(has_tangent)


def transposed(linear: Jaxpr, fixed: int, given: Sequence[bool], wanted: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Transposes a jaxpr that is linear in all but its first `fixed` inputs.

    The result takes those inputs, then the cotangents of the `given` outputs. It returns the cotangents
    that are `wanted` or not zero, and the list says which these are.
    """
    # Outputs with no cotangent are cut off: JAX 0.10's scan fails on a symbolic zero for what it stacks.
    linear, _ = jax_core.dce(linear, given, keep=True)
    ct_avals = [aval.to_ct_aval() for aval in linear.out_avals]
    reached: list[bool] = []

    def pull(*args: Any) -> list[Any]:
        inputs = [*args[:fixed], *map(ad.UndefinedPrimal, linear.in_avals[fixed:])]
        results = backward_pass(linear, inputs, args[fixed:])[fixed:]
        reached.extend(flag or type(ct) is not ad.Zero for ct, flag in zip(results, wanted, strict=True))
        return [ad.instantiate_zeros(ct) for ct in itertools.compress(results, reached)]

    return jax_core.trace(pull, [*linear.in_avals[:fixed], *ct_avals]), reached


def backward_pass(jaxpr: Jaxpr, args: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """The cotangents of those `args` that are undefined primals."""
    return private_ad.backward_pass(jaxpr.jaxpr, False, jaxpr.consts, args, cotangents)


def to_be_transposed(
    pull_back: Callable[[Any, Sequence[Any]], list[Any]], residuals: Any, tangents: list[Any], out_avals: list[Aval]
) -> list[Any]:
    """Stands for a linear function of `tangents`, whose transpose is `pull_back(residuals, cotangents)`."""
    leaves, treedef = jax.tree.flatten(residuals)
    return _linear_p.bind(*leaves, *tangents, pull_back=pull_back, treedef=treedef, out_avals=tuple(out_avals))


def _transpose_linear(cotangents: Sequence[Any], *args: Any, pull_back: Any, treedef: Any, **_: Any) -> list[Any]:
    count = treedef.num_leaves
    results = pull_back(treedef.unflatten(args[:count]), cotangents)
    return [None] * count + [ct if ad.is_undefined_primal(x) else None for ct, x in zip(results, args[count:])]


_linear_p = core.Primitive("statefx_pullback")
_linear_p.multiple_results = True
_linear_p.def_abstract_eval(lambda *_, out_avals, **__: out_avals)
ad.primitive_transposes[_linear_p] = _transpose_linear
