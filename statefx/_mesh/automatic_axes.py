"""Works out which automatic mesh axes split the lanes of a site.

The compiler decides that only after lowering, but it follows the shardings that the step states. So this looks for an
argument or a constraint that has the lanes' dimensions. A wrong guess makes lanes move, and never changes a value.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from statefx._hlo.shardings import Stated

Shape = tuple[int, ...]
LevelAxes = tuple[tuple[str, ...], ...]  # For each `vmap`, outermost first, the mesh axes that split its lanes.


def of_lanes(
    lanes: Shape, own: Collection[Shape], shared: Collection[Shape], stated: Sequence[Stated], sizes: Mapping[str, int]
) -> LevelAxes | None:
    """None if nothing tells. `own` are the shapes of operands with lanes, and `sizes` those of the automatic axes."""
    stated = [each._replace(axes=tuple(tuple(a for a in axes if a in sizes) for axes in each.axes)) for each in stated]
    if not any(any(each.axes) for each in stated):
        return ((),) * len(lanes)
    # Weights may be stacked, and may have a dimension that happens to equal the number of lanes.
    is_weight = lambda each: any(len(shape) > 1 and each.shape[-len(shape) :] == shape for shape in shared)
    data = [each for each in stated if each.shape and (each.shape in own or not is_weight(each))]
    # The best evidence first: an operand itself, the batch of tokens, any batch.
    evidence = [
        *(each for each in data if each.shape in own and any(each.axes)),
        *(each for each in data if each.shape in own),
        *sorted((each for each in data if each.is_integral and any(each.axes)), key=lambda e: -math.prod(e.shape)),
        *sorted((each for each in data if _leads_with(each.shape, lanes[0])), key=lambda each: not each.axes[0]),
    ]
    return _by_level(evidence[0], lanes, sizes) if evidence else None


def _leads_with(shape: Shape, lanes: int) -> bool:
    """Whether the first dimensions, flattened, are the lanes."""
    return any(math.prod(shape[:count]) == lanes for count in range(1, len(shape) + 1))


def _by_level(array: Stated, lanes: Shape, sizes: Mapping[str, int]) -> LevelAxes:
    """A level takes the axes of a dimension of its size. The first split dimension may also have been reshaped."""
    dims = dict(enumerate(array.shape))
    found: list[tuple[str, ...]] = []
    for count in lanes:
        dim = next((d for d, size in dims.items() if size == count), None)
        found.append(() if dim is None else array.axes[dim])
        dims.pop(dim, None)  # type: ignore[arg-type]
    if not any(found) and (array.is_integral or 0 in dims):
        leading = next((axes for axes in array.axes if axes), ()) if array.is_integral else array.axes[0]
        level = next((i for i, count in enumerate(lanes) if _divides(leading, count, sizes)), 0)
        found[level] = leading
    return tuple(axes if _divides(axes, count, sizes) else () for axes, count in zip(found, lanes))


def _divides(axes: Sequence[str], count: int, sizes: Mapping[str, int]) -> bool:
    return count % math.prod(sizes[axis] for axis in axes) == 0
