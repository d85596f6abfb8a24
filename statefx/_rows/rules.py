"""The table of rules: for each primitive, the dimensions along which it treats every position by itself.

    c[b, t, f] = dot_general(x[b, t, d], w[d, f])

has four links: (x 0, c 0), (x 1, c 1), (w 1, c 2), and (x 2, w 0), which is summed. Lanes may lie along any link. A
dimension in no link mixes its positions, and a primitive with no rule mixes everything. So a missing rule only costs
speed, while a wrong one gives wrong results: `tests/rows/test_rules.py` must have a case for each.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from statefx._compat.jax_core import Atom, Eqn, aval_of
from statefx._jaxpr import table
from statefx._jaxpr.table import Kind

Dims = Sequence[int | None]


class Link(NamedTuple):
    """A dimension of each operand and result, or None. Position `i` of the results needs only that of the operands."""

    ins: Dims
    outs: Dims
    offset: int = 0  # Where a slice starts in its operand.

    @property
    def is_summed(self) -> bool:
        return all(dim is None for dim in self.outs)


Rule = Callable[[Eqn], Iterable[Link]]


def links(eqn: Eqn) -> list[Link] | None:
    """None if there is no rule."""
    rule = RULES.get(eqn.primitive.name) or (_pointwise if table.kind(eqn) in POINTWISE else None)
    return None if rule is None else list(rule(eqn))


def _shapes(atoms: Sequence[Atom]) -> list[tuple[int, ...]]:
    return [aval_of(atom).shape for atom in atoms]


def _along(eqn: Eqn, dims: Iterable[int]) -> Iterator[Link]:
    """The same dimension everywhere. An operand that is a scalar, or has size 1 there, is broadcast."""
    size_of = _shapes(eqn.outvars)[0].__getitem__
    for d in dims:
        ins = [d if d < len(shape) and shape[d] == size_of(d) else None for shape in _shapes(eqn.invars)]
        yield Link(ins, [d] * len(eqn.outvars))


def _rank(eqn: Eqn) -> int:
    return aval_of(eqn.outvars[0]).ndim


def _others(rank: int, dims: Iterable[int]) -> list[int]:
    taken = {d % rank for d in dims}
    return [d for d in range(rank) if d not in taken]


def _pointwise(eqn: Eqn) -> Iterator[Link]:
    return _along(eqn, range(_rank(eqn)))


def _all_but(param: str) -> Rule:
    """Works along the dimension, or the dimensions, that a parameter names."""

    def rule(eqn: Eqn) -> Iterator[Link]:
        named = eqn.params[param]
        return _along(eqn, _others(_rank(eqn), named if isinstance(named, tuple) else [named]))

    return rule


def _batched(core_rank: int) -> Rule:
    """Works on the last `core_rank` dimensions of its first operand."""
    return lambda eqn: _along(eqn, range(aval_of(eqn.invars[0]).ndim - core_rank))


def _leading(eqn: Eqn) -> Iterator[Link]:
    """Adds or drops trailing dimensions, as in making bits from keys."""
    return _along(eqn, range(min(_rank(eqn), aval_of(eqn.invars[0]).ndim)))


def _triangular_solve(eqn: Eqn) -> Iterator[Link]:
    """Each right-hand side is solved for by itself."""
    yield from _batched(2)(eqn)
    side = _rank(eqn) - (1 if eqn.params["left_side"] else 2)
    yield Link([None, side], [side])


def _fft(eqn: Eqn) -> Iterator[Link]:
    return _along(eqn, range(_rank(eqn) - len(eqn.params["fft_lengths"])))


def _tile(eqn: Eqn) -> Iterator[Link]:
    return _along(eqn, (d for d, count in enumerate(eqn.params["reps"]) if count == 1))


def _pad(eqn: Eqn) -> Iterator[Link]:
    return _along(eqn, (d for d, padding in enumerate(eqn.params["padding_config"]) if tuple(padding) == (0, 0, 0)))


def _window(eqn: Eqn) -> Iterator[Link]:
    ones = ("window_dimensions", "window_strides", "base_dilation")
    is_single = lambda d: all(eqn.params[name][d] == 1 for name in ones if name in eqn.params)
    return _along(eqn, (d for d in range(_rank(eqn)) if is_single(d) and tuple(eqn.params["padding"][d]) == (0, 0)))


def _same_size(eqn: Eqn) -> Iterator[Link]:
    """A dynamic slice or its update. XLA clamps the start to 0 along a dimension that the window fills."""
    arrays = [shape for shape in _shapes([*eqn.invars, *eqn.outvars]) if shape]
    return _along(eqn, (d for d in range(_rank(eqn)) if all(shape[d] == arrays[0][d] for shape in arrays)))


def _slice(eqn: Eqn) -> Iterator[Link]:
    strides = eqn.params["strides"] or [1] * _rank(eqn)
    return (Link([d], [d], start) for d, start in enumerate(eqn.params["start_indices"]) if strides[d] == 1)


def _drops(param: str, *, sums: bool = False) -> Rule:
    """The results lack the dimensions that a parameter names."""

    def rule(eqn: Eqn) -> Iterator[Link]:
        named, shapes = eqn.params[param], _shapes(eqn.invars)
        dropped = named if isinstance(named, tuple) else [named]
        for new, old in enumerate(_others(len(shapes[0]), dropped)):
            yield Link([old if shape else None for shape in shapes], [new] * len(eqn.outvars))
        yield from (Link([d], [None]) for d in sorted(dropped) if sums)

    return rule


def _stack(eqn: Eqn) -> Iterator[Link]:
    kept = _others(_rank(eqn), [eqn.params["axis"]])
    return (Link([old] * len(eqn.invars), [new]) for old, new in enumerate(kept))


def _transpose(eqn: Eqn) -> Iterator[Link]:
    return (Link([old], [new]) for new, old in enumerate(eqn.params["permutation"]))


def _broadcast(eqn: Eqn) -> Iterator[Link]:
    (before,), (after,) = _shapes(eqn.invars), _shapes(eqn.outvars)
    kept = {new: old for old, new in enumerate(eqn.params["broadcast_dimensions"]) if before[old] == after[new]}
    return (Link([kept.get(d)], [d]) for d in range(len(after)))


def _dot(eqn: Eqn) -> Iterator[Link]:
    (left_summed, right_summed), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    left, right = map(len, _shapes(eqn.invars))
    pairs: list[Dims] = [*zip(left_batch, right_batch)]
    pairs += [(d, None) for d in _others(left, [*left_summed, *left_batch])]
    pairs += [(None, d) for d in _others(right, [*right_summed, *right_batch])]
    yield from (Link(pair, [d]) for d, pair in enumerate(pairs))
    yield from (Link(pair, [None]) for pair in sorted(zip(left_summed, right_summed)))


def _convolution(eqn: Eqn) -> Iterator[Link]:
    params, (image, kernel, result) = eqn.params, eqn.params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield Link([image[0], None], [result[0]])
    for i, padding in enumerate(params["padding"]):
        steps = aval_of(eqn.invars[1]).shape[kernel[2 + i]], params["window_strides"][i], params["lhs_dilation"][i]
        if steps == (1, 1, 1) and tuple(padding) == (0, 0):
            yield Link([image[2 + i], None], [result[2 + i]])


def _gather(eqn: Eqn) -> Iterator[Link]:
    numbers, (operand, _), (result,) = eqn.params["dimension_numbers"], _shapes(eqn.invars), _shapes(eqn.outvars)
    batching = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    for index_dim, d in enumerate(_others(len(result), numbers.offset_dims)):
        yield Link([batching.get(index_dim), index_dim], [d])
    sliced = _others(len(operand), [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    for old, new in zip(sliced, numbers.offset_dims):
        if operand[old] == result[new]:
            yield Link([old, None], [new])


def _scatter(eqn: Eqn) -> Iterator[Link]:
    numbers, (operand, _, updates) = eqn.params["dimension_numbers"], _shapes(eqn.invars)
    batching = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    for index_dim, d in enumerate(_others(len(updates), numbers.update_window_dims)):
        if index_dim in batching or table.kind(eqn) is Kind.SCATTER_ADD:
            yield Link([batching.get(index_dim), index_dim, d], [batching.get(index_dim)])
    windows = _others(len(operand), [*numbers.inserted_window_dims, *numbers.operand_batching_dims])
    for d, update_dim in zip(windows, numbers.update_window_dims):
        if operand[d] == updates[update_dim]:
            yield Link([d, None, update_dim], [d])


def _fused_attention(eqn: Eqn) -> Iterator[Link]:
    """cuDNN's. Its operands are the query, key, value, bias and two lengths, then four for packed or paged input."""
    shapes = _shapes(eqn.invars)
    is_plain = not eqn.params["dropout_rate"] and all(0 in shape for shape in shapes[6:10])
    if is_plain and not eqn.params.get("score_mod"):
        first = lambda atoms: [0 if shape[:1] == shapes[0][:1] else None for shape in _shapes(atoms)]
        yield Link(first(eqn.invars), first(eqn.outvars))


def _no_links(_: Eqn) -> Iterable[Link]:
    return ()


# The kinds in the table of primitives that are pointwise. `steps.py` checks the axes of those that span devices.
POINTWISE = table.ARITHMETIC | {Kind.POINTWISE, Kind.NOT, Kind.SELECT, Kind.CONVERT, Kind.VARY, Kind.SUM_DEVICES}
# The backward rule of cuDNN's attention, which is linear in the operand at this position.
FUSED_ATTENTION_BACKWARD, FUSED_ATTENTION_COTANGENT = "dot_product_attention_bwd_wrapper", 12

_ROWS: list[tuple[Rule, str]] = [
    (_pointwise, "copy name random_clone random_fold_in reshard sharding_constraint stop_gradient pmax pmin psum"),
    (_pointwise, "statefx_stacked"),
    (_leading, "bitcast_convert_type random_bits random_seed random_split random_unwrap random_wrap"),
    (_all_but("axis"), "cumlogsumexp cummax cummin cumprod cumsum split top_k"),
    (_all_but("dimension"), "concatenate iota sort"),
    (_all_but("dimensions"), "rev"),
    (_all_but("reduction_dimension"), "approx_top_k"),
    (_drops("axes", sums=True), "reduce_sum"),
    (_drops("axes"), "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_xor"),
    (_drops("dimensions"), "reduce squeeze"),
    (_drops("axis"), "unstack"),
    (_stack, "stack"),
    (_transpose, "transpose"),
    (_broadcast, "broadcast_in_dim"),
    (_tile, "tile"),
    (_pad, "pad"),
    (_slice, "slice"),
    (_same_size, "dynamic_slice dynamic_update_slice"),
    (_gather, "gather"),
    (_scatter, "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub"),
    (_dot, "dot_general"),
    (_convolution, "conv_general_dilated"),
    (_window, "reduce_window reduce_window_max reduce_window_min reduce_window_sum"),
    (_fft, "fft"),
    (_batched(2), "cholesky eig eigh householder_product lu qr svd"),
    (_triangular_solve, "triangular_solve"),
    (_batched(1), "lu_pivots_to_permutation tridiagonal_solve"),
    (_fused_attention, f"dot_product_attention_fwd_wrapper {FUSED_ATTENTION_BACKWARD}"),
    # `steps.py` follows a reshape by strides, since a factor may move to another dimension.
    (_no_links, f"{table.RESHAPE} dim_as_value platform_index"),
]

RULES = {name: rule for rule, names in _ROWS for name in names.split()}
