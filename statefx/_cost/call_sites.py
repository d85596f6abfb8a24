"""One call of a conditional or a loop in the user's program, and the key by which plans and reports know it."""

import collections
import dataclasses
import hashlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from statefx._compat import jax_core, jax_settings
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import jaxprs, table


class Masking(NamedTuple):
    """Marks the site of a mask. The fields are filled in only for a report."""

    row_wise_share: float | None = None  # Of the FLOPs of its functions, what lanes can skip.
    stopped_at: str | None = None  # The line that keeps the most work on all lanes,
    stopped_by: str | None = None  # and the primitive there.


@dataclasses.dataclass(frozen=True, eq=False)
class CallSite:
    """Its derivatives and batched forms share it."""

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
    may_be_left_out: bool = False  # Whether some devices may never reach it, and so cannot agree on a path.
    is_hinted: bool = False  # Whether the user gave the rates.
    masking: Masking | None = None

    def __repr__(self) -> str:
        return self.name or self.digest

    def without_rates(self) -> "CallSite":
        """The call as it would be with no hint, for pricing only."""
        return dataclasses.replace(self, rates=(1 / len(self.rates),) * len(self.rates))

    @property
    def structure(self) -> tuple[Any, ...]:
        """All that lowering reads. See `_jaxpr/structure.py`."""
        return self.name, self.strategy, self.rates, self.digest, self.plan, self.settings


class Occurrence(NamedTuple):
    """A conditional or a loop as it is lowered."""

    call: str  # The key of the user's call, which its derivatives share.
    op: Any  # An `Operation`.
    device: str | None
    variant: int = 1  # One jitted function may be used with several numbers of lanes. Each gets its own key.
    turn: int = 0  # How many earlier calls have no name, and are of this kind and on lanes of this shape.

    @property
    def key(self) -> str:
        stem = self.call if self.variant == 1 else f"{self.call}@{self.variant}"
        return stem if self.op.role == "forward" else f"{stem}:{self.op.role}"

    @property
    def signature(self) -> str:
        """In a pass of an outer site, the number of lanes depends on the outer lowering, and so does not count."""
        lanes = "" if self.op.is_nested else "".join(f"x{level.size}" for level in self.op.lanes)
        return self.op.site.digest + lanes


class AnyPlan(Protocol):
    """A saved plan, or one that `tune` is trying. None leaves the choice to the prices."""

    def lowering_for(self, occurrence: Occurrence, candidates: tuple[str, ...]) -> str | None: ...


class Numbering:
    """Gives the sites of one module their keys: a name or a digest, and then "#2", "#3" for its repeats."""

    def __init__(self) -> None:
        self._keys: dict[CallSite, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._variants: dict[str, dict[str, int]] = collections.defaultdict(dict)  # By key and signature.
        self._turns: dict[tuple[str, ...], dict[str, int]] = collections.defaultdict(dict)  # By `outline` and call.

    def occurrence(self, op: Any, device: str | None) -> Occurrence:
        if op.site not in self._keys:
            # Inner calls are numbered now, since each lowering visits them in its own order.
            inner = (site_of(eqn) for body in op.bodies for eqn in jaxprs.walk(body))
            for site in [op.site, *filter(None, inner)]:
                self._number(site)
        first = Occurrence(self._keys[op.site], op, device)
        variants = self._variants[first.key]
        turns = self._turns[outline(first.signature)] if op.site.name is None else {}
        variant = variants.setdefault(first.signature, len(variants) + 1)
        return first._replace(variant=variant, turn=turns.setdefault(first.call, len(turns)))

    def _number(self, site: CallSite) -> None:
        if site not in self._keys:
            key = stem = repr(site)
            while self._counts[key]:  # A name may itself end in "#2".
                self._counts[stem] += 1
                key = f"{stem}#{self._counts[stem]}"
            self._keys[site], self._counts[key] = key, 1


def outline(signature: str) -> tuple[str, ...]:
    """Its kind of operation, and the sizes of its lanes other than 1."""
    kind, *_, rest = signature.split("-")
    return kind, *(size for size in rest.split("x")[1:] if size != "1")


def digest(stem: str, bodies: Sequence[Jaxpr]) -> str:
    """Stands for a call's structure, wherever in the source it is. Saved plans hold it, so it must never change."""

    def lines(jaxpr: Jaxpr) -> Iterator[tuple[str, list[str]]]:
        for eqn in jaxpr.eqns:
            if name := table.NAMES_IN_DIGESTS.get(eqn.primitive.name, eqn.primitive.name):
                yield name, [var.aval.str_short() for var in eqn.outvars]
            # Not `jaxprs.walk`, which is free to learn of more places that hold a jaxpr.
            for param in eqn.params.values():
                for child in filter(jax_core.is_jaxpr, param if type(param) is tuple else (param,)):
                    yield from lines(child)

    text = repr(([list(lines(body)) for body in bodies], [aval.str_short() for aval in bodies[0].out_avals]))
    return f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def site_of(eqn: Eqn) -> CallSite | None:
    """The user's call behind an equation, if it is one of statefx's."""
    site = eqn.params.get("site")
    return site if isinstance(site, CallSite) else None
