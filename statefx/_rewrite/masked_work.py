"""Moves row-wise work that is used only behind a mask under that mask.

    logits = head(x)                                losses = cond(labels > 0, loss(head(x), labels), 0)
    total = (loss(logits, labels) * weights).sum()  total = losses.sum()

`masks.py` says which values are masked, and `_rows/split.py` how far back their work is row-wise.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, Var

from statefx._compat import jax_binding, jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr, aval_of
from statefx._cost import platforms, work
from statefx._jaxpr import arrays, fragments, jaxprs, table
from statefx._jaxpr.interpreter import Values
from statefx._jaxpr.table import Kind
from statefx._mesh import devices
from statefx._rewrite import calls, products
from statefx._rewrite.masks import Mask, Masks
from statefx._rows import layouts
from statefx._rows.analysis import Analysis
from statefx._rows.layouts import WHOLE, Layout, Need
from statefx._rows.split import Site, Split

# Takes the mask and then the operands of `run(site, live, operands)`, a parameter. It is never bound.
masked_p = Primitive("statefx_masked")
masked_p.multiple_results = True

# Each mask that is tried takes a walk over the whole jaxpr. A step has one or two that matter.
_MOST_MASKS = 6
# The compiler fuses these into the code around them, so they repay no moving of lanes.
_LIGHT = table.FUSED | table.READS | table.WRITES | {Kind.REDUCE, Kind.PAD, Kind.RANDOM, Kind.CUSTOM_JVP}


class Found(NamedTuple):
    """The work behind one mask."""

    mask: Mask
    lanes: tuple[int, ...]
    split: Split
    before: Sequence[Eqn]  # What the mask is computed from.
    applied_by: Eqn

    def live(self, value: jax.Array) -> jax.Array:
        return jnp.reshape((value == 0) if self.mask.negated else (value != 0), self.lanes)


def as_sites(jaxpr: Jaxpr, vmaps: int = 0) -> tuple[Jaxpr, list[Found]]:
    """The jaxpr with a `masked_p` for each stage of masked work that is worth it, or else itself, and what was found.

    `vmaps` counts those that have batched the jaxpr.
    """
    flat, found = fragments.spliced(jaxpr, calls.opener(jaxpr)), list[Found]()
    masks: Masks | None = Masks(flat)
    for mask, factors in list(itertools.islice(_candidates(flat, masks, vmaps), _MOST_MASKS)):
        masks = masks or Masks(flat)
        if starts := masks.applying(mask):
            with jax_core.surroundings(starts[0]):
                each = _split(flat, masks, mask, factors, starts)
            if each is not None:
                found.append(each)
                flat, masks = products.with_eqns(flat, [*each.before, *_staged(each)]), None
    return flat if found else jaxpr, found


def heavy_eqns(split: Split) -> Iterator[tuple[Eqn, float]]:
    """The row-wise equations that are worth skipping, each with its FLOPs."""
    yield from ((eqn, flops) for eqn in split.steps if (flops := heavy_flops(eqn)))
    for eqn, opened in split.opened.items():
        yield from ((inner, flops * work.repeats(eqn)) for body in opened.bodies for inner, flops in heavy_eqns(body))


def heavy_flops(eqn: Eqn) -> float:
    if jaxprs.children(eqn) and table.kind(eqn) not in table.WRITES:
        return work.repeats(eqn) * sum(heavy_flops(inner) for body in jaxprs.children(eqn) for inner in body.eqns)
    return 0 if table.kind(eqn) in _LIGHT else work.of_eqn(eqn).flops


def _is_worth(flops: float, lanes: Sequence[int]) -> bool:
    return flops >= max(platforms.NOMINAL.expensive_flops, platforms.NOMINAL.lane_move_flops * math.prod(lanes))


Factors = list[tuple[int, ...]]  # For each axis of a mask, the axes of the lanes that it is the product of.


def _candidates(flat: Jaxpr, masks: Masks, vmaps: int) -> Iterator[tuple[Mask, Factors]]:
    """Masks that are made later come first, since `a & b` leaves fewer lanes than `a`."""
    position = {var: i for i, eqn in enumerate(flat.eqns) for var in eqn.outvars}
    for mask in sorted({**masks.products, **masks.guards}, key=lambda mask: -position.get(mask.var, -1)):
        is_static, starts = all(isinstance(size, int) and size for size in mask.lanes), masks.applying(mask)
        # Under `vmap`, a select on a lane's scalar is the business of a `rewrite` inside that `vmap`.
        batched = (vmaps + jax_binding.scopes(eqn).count(jax_binding.VMAP_SCOPE) for eqn in starts)
        if not is_static or all(len(mask.lanes) <= count for count in batched):
            continue
        with jax_core.surroundings(starts[0]):
            factors = _Probe(flat, masks, mask).factors()
        if factors is not None:
            yield mask, factors


def _refined(need: Need, factors: Factors) -> Any:
    """A layout for the axes of a mask, as one for their factors."""
    if need is None or need is WHOLE:
        return need
    return tuple(
        entry._replace(extent=size, stride=entry.stride * math.prod(sizes[i + 1 :]))
        for entry, sizes in zip(layouts.places(need), factors)
        for i, size in enumerate(sizes)
    )


def _analysis(mask: Mask, factors: Factors) -> Analysis:
    lanes = [size for sizes in factors for size in sizes]
    return Analysis(lanes, jax_core.varying(aval_of(mask.var)) | devices.untracked_axes())


class _Probe:
    """A quick look behind a mask. Most, such as those of dropout and attention, hide no work that lanes could skip."""

    def __init__(self, flat: Jaxpr, masks: Masks, mask: Mask) -> None:
        self._flat, self._masks, self._mask = flat, masks, mask

    def factors(self) -> Factors | None:
        """None if there is too little work. A loss on `[B * T]` gets lanes of `[B, T]`, as the model has them."""
        factors: Factors = [(size,) for size in self._mask.lanes]
        flops, reshape = self._walk(factors)
        if reshape is not None:
            sizes = [size for size in aval_of(reshape.invars[0]).shape if size != 1]
            prefixes = {math.prod(sizes[:n]): tuple(sizes[:n]) for n in range(2, len(sizes) + 1)}
            factors = [prefixes.get(size, (size,)) for size in self._mask.lanes]
            flops, _ = self._walk(factors)
        return factors if _is_worth(flops, self._mask.lanes) else None

    def _walk(self, factors: Factors) -> tuple[float, Eqn | None]:
        """The FLOPs that would be row-wise if nothing else read them, and the first reshape that ends the walk."""
        rows, guards = _analysis(self._mask, factors), self._masks.guards[self._mask]
        setting = rows.setting(self._flat)._replace(constants=self._masks.constants)
        starts = [
            *self._masks.products[self._mask].items(),
            *(x for eqn in guards for x in zip(eqn.invars, guards[eqn])),
        ]
        waiting: list[tuple[Atom, Need]] = [(atom, _refined(need, factors)) for atom, need in starts]
        seen, flops, reshape = set[Eqn](), 0.0, None
        while waiting:
            atom, need = waiting.pop()
            eqn = self._masks.constants.producer(atom)
            if eqn is None or eqn in seen or need is None or need is WHOLE or not layouts.is_full(need):
                continue
            seen.add(eqn)
            step = rows.step(setting, eqn, [need if var is atom else None for var in eqn.outvars])
            if step is not None or jaxprs.children(eqn):  # The split may open it.
                flops += heavy_flops(eqn)
            if step is not None:
                waiting += zip(eqn.invars, step.ins)
            elif eqn.primitive.name == table.RESHAPE:
                reshape = reshape or eqn
        return flops, reshape


def _split(flat: Jaxpr, masks: Masks, mask: Mask, factors: Factors, starts: Sequence[Eqn]) -> Found | None:
    before = jaxprs.needed_eqns(flat, [mask.var])
    if any(map(jaxprs.must_keep_order, before)):
        return None
    zero: dict[Var, Layout] = {var: _refined(layout, factors) for var, layout in masks.products[mask].items()}
    guards = {eqn: [_refined(need, factors) for need in needs] for eqn, needs in masks.guards[mask].items()}
    done = set(before)
    rest = products.with_sums_by_lane(products.with_eqns(flat, [eqn for eqn in flat.eqns if eqn not in done]), zero)
    rows = _analysis(mask, factors)
    split = Split(rows, rest, [WHOLE] * len(flat.out_avals), zero=zero, guards=guards)
    if not _is_worth(sum(flops for _, flops in heavy_eqns(split)), rows.lanes):
        return None
    return Found(mask, rows.lanes, split, before, _applied_by(split, starts))


def _applied_by(split: Split, starts: Sequence[Eqn]) -> Eqn:
    """The first use of the mask that follows the heaviest work. Earlier ones may mask attention or the targets."""
    heaviest = max([*split.steps, *split.opened], key=heavy_flops)
    later, uses = set(heaviest.outvars), set(starts)
    for eqn in split.jaxpr.eqns:
        if not later.isdisjoint(jaxprs.variables(eqn.invars)):
            if eqn in uses:
                return eqn
            later.update(eqn.outvars)
    return starts[0]


def _staged(found: Found) -> Iterator[Eqn]:
    """The equations of the split, in order. A stage with little work stays on the batch, if its operands are whole."""
    split, partial = found.split, set[Var]()

    def deferred(operands: Sequence[Atom], results: Sequence[Any], run: Callable[..., Values]) -> Eqn:
        partial.update(var for var in results if split.wanted.get(var) is not WHOLE)
        inputs, params = [found.mask.var, *operands], {"found": found, "run": run}
        return found.applied_by.replace(
            primitive=masked_p, invars=inputs, outvars=[*results], params=params, effects=set()
        )

    for stage, eqns in split.stages():
        for eqn in eqns:
            if eqn in split.opened and split.opened[eqn].bodies:
                needed = [need is not None for need in split.opened[eqn].ins]
                yield deferred(arrays.pick(eqn.invars, needed), eqn.outvars, functools.partial(_opened, split, eqn))
            elif eqn not in split.steps:
                yield eqn
        by_lane = [eqn for eqn in eqns if eqn in split.steps]
        read = jaxprs.variables([atom for eqn in by_lane for atom in eqn.invars])
        if not _is_worth(sum(map(heavy_flops, by_lane)), found.lanes) and partial.isdisjoint(read):
            yield from by_lane
        elif (part := split.stage_part(stage, eqns)).outputs:
            run = lambda site, live, values, part=part: site(live, part, values)
            yield deferred([rows.atom for rows in part.inputs], [rows.atom for rows in part.outputs], run)


def _opened(split: Split, eqn: Eqn, site: Site, live: jax.Array, values: Values) -> Values:
    opened, given = split.opened[eqn], iter(values)
    operands = [arrays.zeros(aval_of(x)) if need is None else next(given) for x, need in zip(eqn.invars, opened.ins)]
    return opened.run(operands, live=live, site=site)
