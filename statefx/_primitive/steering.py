"""How plans, tuning and reports reach into lowering."""

import collections
import dataclasses
from typing import Any, NamedTuple, Protocol

import jax

from statefx._compat import jax_lowering
from statefx._cost.choice import Choice, Target
from statefx._ir import jaxprs
from statefx._ir.conditional import PRIMITIVE_NAME, Conditional, Site


class Occurrence(NamedTuple):
    """A conditional as it is lowered."""

    call: str  # The key of the user's call, which its derivatives share.
    cond: Conditional
    device: str | None
    nested: bool  # In a branch that runs on lanes, whose number depends on the outer lowering.

    @property
    def key(self) -> str:
        return self.call if self.cond.role == "forward" else f"{self.call}:{self.cond.role}"

    @property
    def signature(self) -> str:
        lanes = "" if self.nested else "".join(f"x{level.size}" for level in self.cond.lanes)
        return self.cond.site.digest + lanes


class Advisor(Protocol):
    def advise(self, occurrence: Occurrence, candidates: tuple[str, ...]) -> str | None: ...


@dataclasses.dataclass(frozen=True)
class Steering:
    advisor: Advisor | None = None
    recorder: "Recorder | None" = None
    forced: tuple[tuple[str, int], ...] = ()  # For timing: the keys of calls, each with the branch to take.


class Recorder:
    """Collects choices. Each is unlike any other, so what is lowered under it is lowered afresh."""

    def __init__(self) -> None:
        self.choices: list[tuple[Occurrence, Choice, Target]] = []


# Part of the key of JAX's caches, so that a function that is already compiled is lowered again.
steering: Any = jax.make_user_context(Steering())


def call_key(ctx: Any, cond: Conditional) -> str:
    """A name, or a digest of the structure, then which occurrence of it in the program this is."""
    store = jax_lowering.module_store(ctx)
    keys: dict[Site, str] = store.setdefault("keys", {})
    counts: collections.Counter[str] = store.setdefault("counts", collections.Counter())
    if cond.site not in keys:
        # Inner calls are numbered now, since each lowering visits them in its own order.
        eqns = (eqn for branch in cond.branches for eqn in jaxprs.walk(branch))
        for site in [cond.site, *(eqn.params["site"] for eqn in eqns if eqn.primitive.name == PRIMITIVE_NAME)]:
            if site not in keys:
                stem = repr(site)
                counts[stem] += 1
                keys[site] = stem if counts[stem] == 1 else f"{stem}#{counts[stem]}"
    return keys[cond.site]
