"""One call of `cond`, `switch`, `when` or `dispatch`, normalised to an index and a list of functions."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from statefx._cond.conditional import Conditional
from statefx._cost.call_sites import Masking


@dataclasses.dataclass(frozen=True)
class Call:
    """`index` picks one of `funs`, which are all different. A single function serves any index."""

    index: Any
    funs: Sequence[Callable[..., Any]]
    labels: Sequence[str]
    source_order: Sequence[int]  # The positions of `funs`, in the order in which the user wrote them.
    rates: tuple[float, ...]
    strategy: str
    name: str | None
    repeated: frozenset[int] = frozenset()  # The positions of the `funs` that the user gave more than once.
    source: str | None = None  # The user's line, if that is not the caller's.
    operation: type[Conditional] = Conditional
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Extra parameters for `operation`.
    is_hinted: bool = False  # Whether the user gave the rates.
    masking: Masking | None = None  # Set if this is the per-lane conditional that a mask has been turned into.


def unchanged(*operands: Any) -> Any:
    """The `else` of `when`: one operand as itself, several as a tuple, none as None."""
    if len(operands) == 1:
        return operands[0]
    return operands or None
