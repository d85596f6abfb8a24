"""Turns one equation on the batch into a step for one lane, by the rule of its primitive."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Eqn, aval_of
from statefx._jaxpr import analysis, arrays, interpreter, jaxprs, table
from statefx._jaxpr.interpreter import Values
from statefx._jaxpr.table import Kind, Linear
from statefx._rows import layouts, rules
from statefx._rows.constants import Constants
from statefx._rows.layouts import SUM, Layout, Place
from statefx._rows.rules import Link

Layouts = Sequence[Layout | None]  # None for an operand or a result that is not read.


class Step(NamedTuple):
    """An equation for one lane. `run` takes and gives that lane's parts, and a `placeholder` for what is not read."""

    ins: Layouts
    outs: Layouts
    run: Callable[[Values], Values]


class Setting(NamedTuple):
    """What a step needs to know of the code around it."""

    lanes: tuple[int, ...]
    differs_along: frozenset[Hashable]  # The manual mesh axes along which devices may run different lanes.
    constants: Constants
    cotangents: Collection[Var] = ()  # In a backward rule, the values that depend on a cotangent.
    pinned: Collection[Var] = ()  # The values that exist only inside a lane. See `Split`.

    def pins(self, eqn: Eqn) -> bool:
        return any(var in self.pinned for var in jaxprs.variables(eqn.invars))


def placeholder(aval: Aval, kept: Sequence[int] = ()) -> jax.Array:
    """Stands in for an array that is not read. It has its rank, and its size along the `kept` dimensions."""
    return jnp.zeros([size if d in kept else 1 for d, size in enumerate(aval.shape)], jnp.float32)


def of_primitive(eqn: Eqn, outs: Layouts, setting: Setting) -> Step | None:
    """None if the equation is not row-wise for results of these layouts."""
    if table.kind(eqn) is Kind.BARRIER:
        return Step(outs, outs, lax.optimization_barrier)
    links = rules.links(eqn)
    if links is None or not _can_run_alone(eqn, setting):
        return None
    counted = _counted_indices(eqn, setting.constants)
    if counted:
        links = [*_links_by_index(eqn, counted), *links]
    summed = _summed_places(eqn, links, outs, setting.lanes)
    by_axis = [_operand_entries(eqn, links, outs, k, summed.get(k), setting) for k in range(len(setting.lanes))]
    if any(entries is None for entries in by_axis):
        return None
    ins = [tuple(entries[i] for entries in by_axis if entries is not None) for i in range(len(eqn.invars))]
    if any(map(layouts.places, ins)) and analysis.draws_by_batch(eqn):
        return None
    return Step(ins, outs, functools.partial(_run, eqn, ins, outs, counted))


def onward(eqn: Eqn, operand: int, layout: Layout) -> Layout | None:
    """The layout of an equation's first result, if that of an operand carries over. `of_primitive` has to prove it."""
    before, after = aval_of(eqn.invars[operand]).shape, aval_of(eqn.outvars[0]).shape

    def moved(place: Place) -> Place | None:
        if eqn.primitive.name == table.RESHAPE:
            return layouts.reshaped(place, before, after)
        dims = (link.outs[0] for link in rules.links(eqn) or () if link.ins[operand] == place.dim)
        dim = next(dims, None)
        return None if dim is None or after[dim] != before[place.dim] else place._replace(dim=dim)

    result = tuple(moved(entry) if isinstance(entry, Place) else entry for entry in layout)
    return result if len(layouts.places(result)) == len(layouts.places(layout)) else None


def _can_run_alone(eqn: Eqn, setting: Setting) -> bool:
    """A collective can, between devices that run the same lanes. A `vmap`'s axis may yet turn out to batch the mask."""
    with eqn.ctx.manager:
        alike = set(jax.sharding.get_abstract_mesh().manual_axes) - setting.differs_along
    is_placed = all(isinstance(eqn.params.get(name), jax.NamedSharding | None) for name in _SHARDINGS)
    is_partial_sum = any(aval_of(atom).sharding.spec.unreduced for atom in (*eqn.invars, *eqn.outvars))
    has_effects = any(map(jax_core.is_observable, eqn.effects))
    return jax_core.own_axes(eqn) <= alike and is_placed and not is_partial_sum and not has_effects


def _operand_entries(
    eqn: Eqn, links: Sequence[Link], outs: Layouts, axis: int, summed: Sequence[Place | None] | None, setting: Setting
) -> Sequence[Any] | None:
    """For one axis of the lanes, its entry in the layout of each operand. No list if the equation mixes that axis."""
    wanted = {j: layout[axis] for j, layout in enumerate(outs) if layout is not None}
    j, entry = next(iter(wanted.items()))
    if not isinstance(entry, Place):
        if any(each != entry for each in wanted.values()):
            return None
        return [None] * len(eqn.invars) if entry is None else _terms(eqn, summed, setting.cotangents)
    before, after = [aval_of(atom).shape for atom in eqn.invars], aval_of(eqn.outvars[j]).shape
    if eqn.primitive.name == table.RESHAPE:
        place = layouts.reshaped(entry, after, before[0]) if eqn.params["dimensions"] is None else None
        return place and [place]
    link = next((link for link in links if link.outs[j] == entry.dim), None)
    at = lambda dim: None if dim is None else entry._replace(dim=dim)
    if link is None or any(each != at(link.outs[i]) for i, each in wanted.items()):
        return None
    if table.kind(eqn) is Kind.SLICE and (size := before[0][entry.dim]) != after[entry.dim]:
        fills_dim = entry.extent == after[entry.dim]
        return [entry._replace(extent=size, start=entry.start + link.offset)] if fills_dim else None
    return list(map(at, link.ins))


def _summed_places(
    eqn: Eqn, links: Sequence[Link], outs: Layouts, lanes: Sequence[int]
) -> dict[int, list[Place | None]]:
    """Guesses, from their sizes, where in its operands an equation finds the lanes that it sums over.

    A wrong guess asks for an input of the rule in another layout than it has, and `derivatives.py` refuses that.
    """
    waiting = [k for k, entry in enumerate(outs[0] or ()) if entry is SUM]
    found = {}
    for link in (link for link in links if link.is_summed and waiting):
        size = next(aval_of(atom).shape[dim] for atom, dim in zip(eqn.invars, link.ins) if dim is not None)
        while waiting and size % lanes[waiting[0]] == 0:
            size //= lanes[k := waiting.pop(0)]
            found[k] = [None if dim is None else Place(dim, lanes[k], size) for dim in link.ins]
    return found


def _terms(eqn: Eqn, summed: Sequence[Place | None] | None, cotangents: Collection[Var]) -> list[Any] | None:
    """The operands' entries where the result is a sum over lanes: it is summed here, or is linear in such sums."""
    linear, inexact = table.of(eqn).linear, [arrays.is_inexact(atom.aval) for atom in eqn.invars]
    if linear is Linear.ALL:
        return [place or (SUM if flag else None) for place, flag in zip(summed or [None] * len(inexact), inexact)]
    if summed:
        return list(summed)
    has_cotangent = [any(var in cotangents for var in jaxprs.variables([atom])) for atom in eqn.invars]
    if linear is Linear.NO or not all(map(arrays.is_inexact, (var.aval for var in eqn.outvars))):
        return None
    position = has_cotangent.index(True) if linear is Linear.EACH and any(has_cotangent) else 0
    return [SUM if i == position else None for i in range(len(eqn.invars))]


# Indexing by `arange`, as in `cache.at[arange(B), position]`, is how NumPy code says that each row has its own index.


def _counted_indices(eqn: Eqn, constants: Constants) -> dict[int, int]:
    """Of a gather or a scatter: the components of the index that count along a dimension of the indices, with that."""
    if table.kind(eqn) not in (Kind.GATHER, Kind.SCATTER, Kind.SCATTER_ADD):
        return {}
    indices, maker = eqn.invars[1], constants.producer(eqn.invars[1])
    shape = aval_of(indices).shape
    is_stacked = maker and maker.primitive is lax.concatenate_p and maker.params["dimension"] == len(shape) - 1
    components = maker.invars if maker and is_stacked else [indices]
    if len(components) != shape[-1]:
        return {}
    found = {c: dim for c, dim in enumerate(map(constants.counted_dim, components)) if dim is not None}
    indexed, dropped, _ = _index_numbers(eqn)
    operand = aval_of(eqn.invars[0]).shape
    fits = lambda c, dim: dim < len(shape) - 1 and indexed[c] in dropped and operand[indexed[c]] == shape[dim]
    return {c: dim for c, dim in found.items() if fits(c, dim) and list(found.values()).count(dim) == 1}


def _index_numbers(eqn: Eqn) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The operand's dimensions that the components index, those that a window lacks, and a window's own."""
    numbers = eqn.params["dimension_numbers"]
    if table.kind(eqn) is Kind.GATHER:
        return numbers.start_index_map, numbers.collapsed_slice_dims, numbers.offset_dims
    return numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims, numbers.update_window_dims


def _links_by_index(eqn: Eqn, counted: dict[int, int]) -> list[Link]:
    indexed, _, window = _index_numbers(eqn)
    is_gather, numbers = table.kind(eqn) is Kind.GATHER, eqn.params["dimension_numbers"]
    windows = aval_of(eqn.outvars[0] if is_gather else eqn.invars[2])
    outer = [d for d in range(windows.ndim) if d not in window]
    batching = numbers.start_indices_batching_dims if is_gather else numbers.scatter_indices_batching_dims
    return [
        Link([indexed[c], dim], [outer[dim]]) if is_gather else Link([indexed[c], dim, outer[dim]], [indexed[c]])
        for c, dim in counted.items()
        if dim not in batching
    ]


_SHARDINGS = "sharding", "out_sharding", "dst_sharding"


def _run(eqn: Eqn, ins: Sequence[Layout], outs: Layouts, counted: dict[int, int], values: Values) -> Values:
    """Binds the equation with the sizes and shardings of one lane in its parameters."""
    layout, result = next((layout, aval_of(var)) for layout, var in zip(outs, eqn.outvars) if layout is not None)
    params, shape = dict(eqn.params), layouts.lane_shape(result.shape, layout)
    lane_dims = {place.dim for place in layouts.places(ins[0])} if ins else set()
    if table.kind(eqn) is not Kind.RANDOM:  # The `shape` of random bits is that for one key.
        params |= {name: shape for name in ("shape", "new_sizes") if name in params}
    if table.kind(eqn) is Kind.SLICE:
        for name, own in ("start_indices", [0] * len(shape)), ("limit_indices", shape):
            params[name] = tuple(own[d] if d in lane_dims else bound for d, bound in enumerate(params[name]))
    if "slice_sizes" in params:
        is_cut = lambda d, size: d in lane_dims and size != 1
        params["slice_sizes"] = tuple(
            values[0].shape[d] if is_cut(d, size) else size for d, size in enumerate(params["slice_sizes"])
        )
    if eqn.primitive.name == table.RESHAPE and any(result.sharding.spec.partitions):
        params["sharding"] = result.sharding  # With dimensions of size 1, JAX cannot always infer it.
    params |= {name: layouts.lane_sharding(params[name], layout) for name in _SHARDINGS if params.get(name)}
    for component, dim in counted.items():
        if _index_numbers(eqn)[0][component] in lane_dims:
            indices = values[1]
            is_counted = lax.broadcasted_iota(jnp.int32, indices.shape, indices.ndim - 1) == component
            values[1] = jnp.where(is_counted, lax.broadcasted_iota(indices.dtype, indices.shape, dim), indices)
    return interpreter.bind(eqn.replace(params=params), values)
