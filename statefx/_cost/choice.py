"""The price of a lowering, and which of several prices wins."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from statefx._cost.platforms import Platform

WAITS = "skipping would save too little to repay waiting for the host"


class Price(NamedTuple):
    """Seconds for one call of a conditional, or for one trip of a loop."""

    usual: float
    worst: float  # On the least favourable input: as a rule, one that leaves nothing to skip.
    # A cost that is not in these seconds, such as data that moves between devices. It loses to any price with none.
    drawback: str | None = None
    note: str | None = None  # Why the price is what it is, where that would surprise.
    waits: float = 0  # How often a GPU would wait for the host, where a select would not.
    is_frugal: bool = False  # Whether it never holds the intermediate values of all lanes at once.
    is_bulky: bool = False  # Whether it does, and they are so large that memory matters more than a close price.


def duration(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.4g} s"


def cheapest(prices: Mapping[str, Price], baseline: str | None, platform: Platform) -> tuple[str, str]:
    """The winner and the reason. Prices are in the order of preference, and a later one must be clearly lower.

    `baseline` skips nothing, as the user's code would without statefx. No later price may risk losing much to it.
    """
    whole = prices[baseline].usual if baseline else math.inf
    prices = {
        name: price._replace(drawback=WAITS) if platform.waits_too_much(whole, price.waits) else price
        for name, price in prices.items()
    }
    sound = {name: price for name, price in prices.items() if price.drawback is None} or prices
    remarks = [price.drawback for name, price in prices.items() if name not in sound]
    plain = sound[baseline] if baseline and baseline in sound else Price(math.inf, math.inf)
    best, *others = sound
    for name in others:
        margin = 1 / platform.full_speed if sound[best].is_bulky and sound[name].is_frugal else platform.margin
        if margin * sound[name].usual >= sound[best].usual:
            if sound[name].usual < sound[best].usual:
                remarks.append("so small a gain is within the error of the estimates")
            continue
        if sound[name].is_bulky and sound[best].is_frugal:
            continue
        saves_memory = plain.is_bulky and sound[name].is_frugal
        if sound[name].worst > plain.worst * platform.worst_case * (platform.tile_slowdown if saves_memory else 1):
            remarks.append("skipping would lose if little could be skipped, and no rate says that much can")
        else:
            best = name
    if baseline and best != baseline:  # Only what spoke against the usual form is of interest.
        remarks = [prices[baseline].drawback]
    estimates = "estimated " + ", ".join(f"{name} {duration(price.usual)}" for name, price in sound.items())
    shown = [sound[best].note or (estimates if len(sound) > 1 else None), *dict.fromkeys(remarks)]
    return best, "; ".join(filter(None, shown))
