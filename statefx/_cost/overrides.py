"""How a plan, `tune` and `explain` reach into lowering, which happens inside the user's `jit`."""

import dataclasses
from typing import Any

import jax

from statefx._cost.call_sites import AnyPlan


class Recorder:
    """Collects a `Decision` for each site. Each is unlike any other, so what is lowered under it is lowered afresh."""

    def __init__(self) -> None:
        self.decisions: list[Any] = []


@dataclasses.dataclass(frozen=True)
class Overrides:
    plan: AnyPlan | None = None
    recorder: Recorder | None = None
    forced: tuple[tuple[str, int], ...] = ()  # For timing: the keys of calls, each with the branch to take.


# `with overrides(...)` sets `overrides.value`. JAX's caches count it in their keys, so compiled code is not reused.
overrides: Any = jax.make_user_context(Overrides())
