"""What holds of a loop's carry on every trip, such as which leaves are batched or have a tangent."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Flag = TypeVar("Flag", bound=int)  # A bool, or a member of an `IntEnum`.
T = TypeVar("T")


def over_trips(start: Sequence[Flag], trip: Callable[[list[Flag]], tuple[Sequence[Flag], T]]) -> tuple[list[Flag], T]:
    """The least flags, from `start` up, that a further trip does not raise, and what `trip` made for those flags.

    A leaf that is batched after one trip is batched in all, and may then batch another. So `trip(flags)`, which gives
    the flags after a trip and anything else that it made on the way, is called until nothing changes.
    """
    flags = list(start)
    while True:
        after, made = trip(flags)
        raised = [max(old, new) for old, new in zip(flags, after, strict=True)]
        if raised == flags:
            return flags, made
        flags = raised
