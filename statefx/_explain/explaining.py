"""Says what the compiler made of a step."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from statefx._cost import work
from statefx._cost.choice import Choice, Target
from statefx._cost.steering import Occurrence
from statefx._explain import findings, report, skippable, staging
from statefx._jaxpr import arrays, compat
from statefx._jaxpr.compat import Jaxpr
from statefx._xla import copies as hlo

_SKIP = "Pass strategy='cond', or a rate= that says how rarely the branch is taken, or let statefx.tune decide."
_ORDER = (
    "Write it with statefx.cond or statefx.reset_if, which keep it in place. Finish reading the old value "
    "before that, in the same function or loop body, and do not return it."
)
_DENSE = (
    "The gradient for the whole state is built. Apply jax.lax.stop_gradient to the state or to what is written "
    "to it; or read and write it with lax.dynamic_slice and dynamic_update_slice within one step."
)


def explain(jitted: Callable[..., Any], /, *args: Any, **kwargs: Any) -> report.Report:
    """Compiles `jitted(*args, **kwargs)` without running it, and reports what it will cost and why.

    >>> import jax, jax.numpy as jnp, statefx
    >>> step = jax.jit(lambda i, memory: statefx.periodic_reset(i, memory, every=1000))
    >>> report = statefx.explain(step, 0, jax.ShapeDtypeStruct((4096, 4096), jnp.float32))
    >>> report.sites[0].lowering, report.undonated[0].path
    ('cond', 'memory')

    The step need not use statefx. Arguments may be `jax.ShapeDtypeStruct`s, and are left as they are.
    Arrays count as large from 1 MiB.
    """
    jitted = staging.as_jitted(jitted)
    staged = staging.stage(jitted, args, kwargs)
    compiled = staged.lowered.compile()
    paths = _paths(staged.jaxpr, jitted, args, kwargs)
    undonated = _undonated(staged, paths)
    memory = compiled.memory_analysis()
    batched = {each.op.site for each, choice, _ in staged.choices if each.op.lanes and choice.lowering != "loop"}
    return report.Report(
        sites=[_site(*choice) for choice in staged.choices],
        selects=findings.selects(staged.jaxpr, batched),
        copies=_copies(compiled.as_text(), staged.jaxpr, paths, undonated),
        undonated=undonated,
        constants=findings.constants(staged.jaxpr),
        dense_gradients=[array for choice in staged.choices for array in _dense_gradients(*choice)],
        residuals=findings.residuals(staged.jaxpr),
        skippable=skippable.ranked(staged.jaxpr),
        temp_bytes=None if memory is None else int(memory.temp_size_in_bytes),
    )


def _site(occurrence: Occurrence, choice: Choice, target: Target) -> report.Site:
    cond, site = occurrence.op, occurrence.op.site
    idle = (work.of_jaxpr(branch) * cond.lane_count for branch, rate in zip(cond.branches, site.rates) if rate < 1)
    wastes = (
        choice.lowering == "select" and not target.fuses and any(findings.wastes_work(w, cond.lane_count) for w in idle)
    )
    lanes = cond.lane_count if cond.lanes else None
    return report.Site(
        occurrence.key,
        site.name,
        site.source,
        cond.role,
        site.reads,
        site.writes,
        lanes,
        choice.lowering,
        choice.reason,
        wastes,
        _SKIP if wastes else None,
    )


def _dense_gradients(occurrence: Occurrence, choice: Choice, target: Target) -> list[report.Array]:
    cond = occurrence.op
    if not cond.routes_gradients() or (target.fuses and choice.lowering == "select"):
        return []
    large = (aval for aval in cond.result_avals() if arrays.nbytes(aval) >= work.LARGE)
    return [report.Array(cond.site.source, findings.shape_of(aval), arrays.nbytes(aval), _DENSE) for aval in large]


def _paths(jaxpr: Jaxpr, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """A name for each input. NNX regroups its arguments, so large ones are matched with the caller's by type."""
    paths = list(compat.argument_names(jaxpr))
    try:
        given = dict(inspect.signature(jitted).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        given = {"args": args, **kwargs}
    own: dict[str, list[str]] = {}
    for name, value in given.items():
        for path, leaf in jax.tree.leaves_with_path(value):
            if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
                own.setdefault(findings.shape_of(leaf), []).append(name + jax.tree_util.keystr(path))
    theirs: dict[str, list[int]] = {}
    for i, aval in enumerate(jaxpr.in_avals):
        if arrays.nbytes(aval) >= work.LARGE:
            theirs.setdefault(findings.shape_of(aval), []).append(i)
    for shape, positions in theirs.items():
        names = own.get(shape, [])
        if len(names) == len(positions) and set(names) != {paths[i] for i in positions}:
            for i, name in zip(positions, names):
                paths[i] = name
    return paths


def _undonated(staged: staging.Staged, paths: list[str]) -> list[report.Undonated]:
    avals, infos = staged.jaxpr.in_avals, jax.tree.leaves(staged.lowered.args_info)
    large = [
        i
        for i, (aval, info) in enumerate(zip(avals, infos))
        if isinstance(aval, jax.core.ShapedArray) and arrays.nbytes(aval) >= work.LARGE and not info.donated
    ]
    found = [
        report.Undonated(paths[i], findings.shape_of(avals[i]), arrays.nbytes(avals[i]), kept)
        for i, kept in findings.returned(staged.jaxpr, large).items()
    ]
    return sorted(found, key=lambda state: -state.bytes)


def _copies(
    text: str | None, jaxpr: Jaxpr, paths: list[str], undonated: list[report.Undonated]
) -> list[report.Copy] | None:
    # The text shows one device's share, which may be small though the argument is large.
    if (found := hlo.copies(text, work.LARGE // jax.device_count())) is None:
        return None
    arguments = zip(compat.argument_names(jaxpr), paths, jaxpr.in_avals)
    large = {name: path for name, path, aval in arguments if arrays.nbytes(aval) >= work.LARGE}
    remedies = {state.path: state.remedy for state in undonated}
    copies = []
    for copy in sorted(found, key=lambda copy: (not copy.every_step, -copy.bytes)):
        if copy.bytes >= work.LARGE or copy.argument in large:
            path = large.get(copy.argument or "", copy.argument)
            copies.append(report.Copy(path, copy.shape, copy.bytes, copy.every_step, remedies.get(path or "", _ORDER)))
    return copies
