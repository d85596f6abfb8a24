"""How plans, tuning and reports reach into lowering."""

import collections
import contextvars
import dataclasses
import hashlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.interpreters import mlir

from statefx._compat import jax_core, jax_lowering, jax_settings
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._cost.choice import Choice, Target
from statefx._jaxpr import jaxprs, table


@dataclasses.dataclass(frozen=True, eq=False)
class CallSite:
    """One call in the user's program. Its derivatives and batched forms share it."""

    name: str | None
    strategy: str
    rates: tuple[float, ...]
    source: str
    digest: str
    plan: "AnyPlan | None" = None  # In force while it was traced; an enclosing jit may lower it later.
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    settings: jax_settings.Settings = ()
    differs_along: frozenset[Hashable] = frozenset()  # The mesh axes along which devices may take different paths.

    def __repr__(self) -> str:
        return self.name or self.digest

    @property
    def structure(self) -> tuple[Any, ...]:
        """All that lowering reads. See `_jaxpr.structure`."""
        return self.name, self.strategy, self.rates, self.digest, self.plan, self.settings


class Occurrence(NamedTuple):
    """A conditional or a loop as it is lowered."""

    call: str  # The key of the user's call, which its derivatives share.
    op: Any  # The parameters of the primitive: a `Batched` with a `site` and a `role`.
    device: str | None
    nested: bool  # In a branch that runs on lanes, whose number depends on the outer lowering.
    variant: int = 1  # One jitted function may be used with several numbers of lanes. Each gets its own key.

    @property
    def key(self) -> str:
        stem = self.call if self.variant == 1 else f"{self.call}@{self.variant}"
        return stem if self.op.role == "forward" else f"{stem}:{self.op.role}"

    @property
    def signature(self) -> str:
        lanes = "" if self.nested else "".join(f"x{level.size}" for level in self.op.lanes)
        return self.op.site.digest + lanes


class AnyPlan(Protocol):
    """A saved plan, or one that `tune` is trying. None leaves the choice to the estimate."""

    def lowering_for(self, occurrence: Occurrence, candidates: tuple[str, ...]) -> str | None: ...


@dataclasses.dataclass(frozen=True)
class Steering:
    plan: AnyPlan | None = None
    recorder: "Recorder | None" = None
    forced: tuple[tuple[str, int], ...] = ()  # For timing: the keys of calls, each with the branch to take.


class Recorder:
    """Collects choices. Each is unlike any other, so what is lowered under it is lowered afresh."""

    def __init__(self) -> None:
        self.choices: list[tuple[Occurrence, Choice, Target]] = []


# Part of the key of JAX's caches, so that a function that is already compiled is lowered again.
steering: Any = jax.make_user_context(Steering())
# Whether what is being lowered lies in a branch or a body that runs on lanes.
inside_lanes = contextvars.ContextVar("inside_lanes", default=False)


def call_key(ctx: mlir.LoweringRuleContext, site: CallSite, bodies: Sequence[Jaxpr]) -> str:
    """A name, or a digest of the structure, then which occurrence of it in the program this is."""
    store = jax_lowering.module_store(ctx)
    keys: dict[CallSite, str] = store.setdefault("keys", {})
    counts: collections.Counter[str] = store.setdefault("counts", collections.Counter())
    if site not in keys:
        # Inner calls are numbered now, since each lowering visits them in its own order.
        inner = (site_of(eqn) for body in bodies for eqn in jaxprs.walk(body))
        for each in [site, *filter(None, inner)]:
            if each not in keys:
                key = stem = repr(each)
                while counts[key]:  # A name may itself end in "#2".
                    counts[stem] += 1
                    key = f"{stem}#{counts[stem]}"
                keys[each], counts[key] = key, 1
    return keys[site]


def numbered(ctx: mlir.LoweringRuleContext, occurrence: Occurrence) -> Occurrence:
    """The occurrence, with the number of its variant."""
    seen = jax_lowering.module_store(ctx).setdefault("signatures", {}).setdefault(occurrence.key, {})
    return occurrence._replace(variant=seen.setdefault(occurrence.signature, len(seen) + 1))


def digest(stem: str, bodies: Sequence[Jaxpr]) -> str:
    """Stands for a call's structure, wherever in the source it is. Saved plans hold it, so it must never change."""

    def outline(jaxpr: Jaxpr) -> Iterator[tuple[str, list[str]]]:
        for eqn in jaxpr.eqns:
            if eqn.primitive.name not in table.MARKERS:
                yield eqn.primitive.name, [var.aval.str_short() for var in eqn.outvars]
            # Not `jaxprs.walk`, which is free to learn of more places that hold a jaxpr.
            for param in eqn.params.values():
                for child in filter(jax_core.is_jaxpr, param if type(param) is tuple else (param,)):
                    yield from outline(child)

    text = repr(([list(outline(body)) for body in bodies], [aval.str_short() for aval in bodies[0].out_avals]))
    return f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def site_of(eqn: Eqn) -> CallSite | None:
    """The user's call behind an equation, if it is one of statefx's."""
    site = eqn.params.get("site")
    return site if isinstance(site, CallSite) else None
