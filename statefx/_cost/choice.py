"""The strategies that a user may ask for, and the record of a chosen lowering."""

import os
from collections.abc import Callable
from typing import NamedTuple

from statefx._cost.calibration import Constants

STRATEGIES = ("auto", "cond", "select", "gather", "loop")
LOWERINGS = ("cond", "select", "gather", "loop")


class Target(NamedTuple):
    """What lowering knows about where a conditional will run."""

    constants: Callable[[], Constants] | None = None  # None without a device to measure.
    hides_shardings: bool = False
    shards: int | None = 1  # Devices that split the lanes; None if they cannot work apart.
    fuses: bool = False  # The large operands exist only as expressions, unless a conditional needs them.


class Choice(NamedTuple):
    lowering: str
    reason: str
    candidates: tuple[str, ...] = ()  # What a plan may pick from; empty if the strategy was forced.


# Given the candidates, returns a plan's choice among them if there is one.
Planned = Callable[[tuple[str, ...]], str | None]


def strategy_in_force(strategy: str) -> tuple[str, str]:
    """A call's strategy, and where it comes from: the environment may replace "auto"."""
    return (default_strategy(), "STATEFX_STRATEGY") if strategy == "auto" else (strategy, "strategy")


def default_strategy() -> str:
    strategy = os.environ.get("STATEFX_STRATEGY") or "auto"
    if strategy not in STRATEGIES:
        raise ValueError(f"STATEFX_STRATEGY is {strategy!r}. Set it to one of {STRATEGIES}, or unset it.")
    return strategy
