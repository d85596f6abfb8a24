"""JAX's private ways to take a jaxpr apart for reverse mode and for `jax.checkpoint`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.interpreters import ad, remat
from jax._src.interpreters import partial_eval as pe
from jax.extend import core

from statefx._compat import jax_core
from statefx._compat.jax_core import Jaxpr
from statefx._jaxpr import jaxprs

# From here on JAX has a second kind of residual, which keeps its pytree structure, and its rules pass those too.
HAS_STRUCTURED_RESIDUALS = jax.__version_info__ >= (0, 11)


def linearize(
    jaxpr: Jaxpr, moving: Sequence[bool], is_vjp: bool, wanted: Sequence[bool] | bool = False
) -> tuple[Jaxpr, Jaxpr, Sequence[bool]]:
    """`inputs -> outputs, residuals`, `residuals, tangents -> tangents`, and which outputs have a tangent.

    The `wanted` outputs get one even if it is zero.
    """
    early, out_tree, has_tangent, _, late = ad.linearize_jaxpr(jaxpr, moving, wanted, allow_fwds=False, is_vjp=is_vjp)
    if HAS_STRUCTURED_RESIDUALS:
        _, plain, _ = out_tree.unpack()
        inputs, end = late.jaxpr.invars, len(plain) + sum(moving)
        late = jax_core.with_inputs(late, [*inputs[: len(plain)], *inputs[end:], *inputs[len(plain) : end]])
    return early, late, has_tangent


def waiting(jaxpr: Jaxpr, unknown: Sequence[bool]) -> list[bool]:
    """Which outputs cannot be computed without the `unknown` inputs."""
    return pe.partial_eval_jaxpr_nounits(jaxpr, list(unknown), False)[2]


def unzip_by_policy(
    jaxpr: Jaxpr, unknown: Sequence[bool], waits: Sequence[bool], policy: Any
) -> tuple[Jaxpr, Jaxpr, Sequence[bool]]:
    """`known inputs -> known outputs, saved`, `saved, all inputs -> all outputs`, and which outputs are unknown."""
    consts = list(jaxpr.consts)
    body = pe.convert_constvars_jaxpr(jaxpr.jaxpr)  # JAX splits only a jaxpr with no constants.
    known_consts = [False] * len(consts)
    early, late, waits, _, count = pe.partial_eval_jaxpr_custom(
        body, [*known_consts, *unknown], True, list(waits), True, policy
    )

    def with_consts(open_jaxpr: Any, at: int) -> Jaxpr:
        half = core.ClosedJaxpr(open_jaxpr, ())
        if not consts:
            return half
        avals = [*half.in_avals[:at], *half.in_avals[at + len(consts) :]]
        return jax_core.trace(lambda *args: jaxprs.run(half, *args[:at], *consts, *args[at:]), avals)

    return with_consts(early, 0), with_consts(late, count), waits


def register_staging(
    primitive: core.Primitive,
    partial_eval: Callable[..., Any],
    by_policy: Callable[..., Any],
    rematerialize: Callable[..., Any],
) -> None:
    def partial_eval_rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        known = [tracer.pval.get_known() if tracer.is_known() else None for tracer in tracers]
        stage = lambda args, params: trace.default_process_primitive(primitive, args, params)
        return partial_eval(known, tracers, stage, **params)

    def remat_rule(context: Any, *args: Any, **params: Any) -> Any:
        if HAS_STRUCTURED_RESIDUALS:
            unzip = lambda jaxpr: remat.remat_jaxpr(jaxpr, context.policy, context.custom_vjp_rules, False)[:2]
            return rematerialize(unzip, *args, **params)
        old_remat_jaxpr: Any = remat.remat_jaxpr
        outs, saved, recompute = rematerialize(lambda jaxpr: old_remat_jaxpr(jaxpr, context)[:2], *args, **params)
        return outs, lambda *args: recompute(saved, *args)

    pe.custom_partial_eval_rules[primitive] = partial_eval_rule
    pe.partial_eval_jaxpr_custom_rules[primitive] = by_policy
    remat.rules[primitive] = remat_rule
