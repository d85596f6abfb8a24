"""Completes the logits that a loss returns beside its value, after the masked work has given their live rows.

The other rows are computed under the opposite mask. They have no part in the loss, so the backward pass skips them,
and the compiler drops them altogether if the caller does not use the logits.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Var

from statefx._compat import jax_binding, jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr, aval_of
from statefx._jaxpr import arrays, jaxprs
from statefx._rewrite import products
from statefx._rewrite.masks import Mask
from statefx._rows import layouts
from statefx._rows.layouts import Layout, Place
from statefx._rows.split import Split


def among(jaxpr: Jaxpr, mask: Mask, row_wise: Mapping[Var, Layout]) -> dict[Var, Layout]:
    """The outputs that have a dimension for each axis of the lanes, and are sliced alike on their way to the mask."""
    outputs = jaxprs.variables(jaxpr.jaxpr.outvars)
    if not any(arrays.size(var.aval) == 1 and arrays.is_inexact(var.aval) for var in outputs):
        return {}

    def fits(var: Var) -> bool:
        places, aval = layouts.places(row_wise[var]), aval_of(var)
        dims, is_on_each_device = [place.dim for place in places], jax_core.varying(aval_of(mask.var))
        fills_dims = all(place.extent == aval.shape[place.dim] for place in places)
        return fills_dims and dims == sorted(dims) and is_on_each_device <= jax_core.varying(aval)

    found = {var: row_wise[var] for var in outputs if var in row_wise and fits(var)}
    return {var: layout for var, layout in found.items() if _slices(layout) == _slices(next(iter(found.values())))}


def _slices(layout: Layout) -> list[tuple[int, int]]:
    return [(place.start, place.extent) for place in layouts.places(layout)]


def other_lanes(live: jax.Array, layout: Layout) -> jax.Array:
    """They include the positions that a shifted loss leaves out."""
    return ~jnp.pad(
        live, [(start, extent - start - size) for (start, extent), size in zip(_slices(layout), live.shape)]
    )


def unsliced(layout: Layout) -> Layout:
    return tuple(place._replace(start=0) for place in layouts.places(layout))


def copy_of_work(split: Split, outputs: Sequence[Var]) -> Jaxpr:
    """The row-wise equations behind these outputs, with new results. Its inputs are values of the batch."""
    needed, chosen = set(outputs), []
    for eqn in reversed(split.jaxpr.eqns):
        if eqn in split.steps and not needed.isdisjoint(eqn.outvars):
            needed.update(jaxprs.variables(eqn.invars))
            chosen.append(eqn)
    new = {var: Var(var.aval) for eqn in chosen for var in eqn.outvars}

    def renamed(atoms: Sequence[Atom]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else new.get(atom, atom) for atom in atoms]

    eqns = [eqn.replace(invars=renamed(eqn.invars), outvars=renamed(eqn.outvars)) for eqn in reversed(chosen)]
    inputs = dict.fromkeys(var for eqn in chosen for var in jaxprs.variables(eqn.invars) if var not in new)
    return jax_binding.assemble(list(inputs), eqns, renamed(outputs), {})


def merged(at: Eqn, others: Var, layout: Layout, live_rows: Var, other_rows: Atom) -> list[Eqn]:
    """The last of these equations gives the whole array."""
    merge = functools.partial(_merge, layouts.places(layout))
    return products.traced(merge, at.replace(outvars=[Var(live_rows.aval)]), others, live_rows, other_rows)


def _merge(places: Sequence[Place], others: jax.Array, live_rows: jax.Array, other_rows: jax.Array) -> jax.Array:
    added = sorted(set(range(live_rows.ndim)) - {place.dim for place in places})
    return jnp.where(jnp.expand_dims(others, added), other_rows, live_rows)
