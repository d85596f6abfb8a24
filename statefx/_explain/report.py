"""What `explain` found, and how it reads."""

import dataclasses
import html
from collections.abc import Sequence
from typing import Any, Protocol

from statefx._cost.work import Work
from statefx._explain import text

_MOST = 4  # Of each kind of finding but conditionals and loops, in a terminal.

DONATE = "Donate it: jax.jit(step, donate_argnums=...), and use only the returned value afterwards."


class Finding(Protocol):
    """Has a line of text, and perhaps a remedy."""

    @property
    def remedy(self) -> str | None: ...


@dataclasses.dataclass(frozen=True)
class LoweredSite:
    """A conditional or a loop of statefx's, or a derivative of one.

    Attributes:
        key: What a plan calls it.
        name: The `name=` that it was given.
        source: The file and line of the call.
        role: "forward", or its part in a derivative, such as "backward".
        reads: The state and operands that a conditional reads. Empty for a loop.
        writes: Those that it changes.
        lanes: How many lanes batch its predicate; None without `vmap`.
        lowering: The code that it became.
        reason: Why.
        wastes_work: Whether it computes an expensive branch that is not taken.
        remedy: What to do about that.
        kind: "conditional" or "loop".
        flops: A rough count for one device and one step in which every lane takes the most expensive branch. A loop
            of unknown length counts 16 trips.
        bytes: What that step reads and writes, each lane counted apart.
        devices: How many devices share out its lanes. In a `shard_map` of yours, `lanes` is one device's already.
        row_wise_share: For a mask, the share of its functions' FLOPs that a lane can skip. Otherwise None.
        stopped_at: For a mask, the file and line that keep the most work on all lanes, if any do.
        stopped_by: The primitive there, which mixes lanes or has no rule.
    """

    key: str
    name: str | None
    source: str
    role: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    lanes: int | None
    lowering: str
    reason: str
    wastes_work: bool
    remedy: str | None
    kind: str
    flops: float
    bytes: float
    devices: int
    row_wise_share: float | None = None
    stopped_at: str | None = None
    stopped_by: str | None = None

    def __str__(self) -> str:
        label = f"loop {self.key}" if self.kind == "loop" and self.name else self.key
        lanes = "" if self.lanes is None else f" over {self.lanes} lanes"
        lanes += f" on {self.devices} devices" if self.devices > 1 else ""
        has_state = self.role == "forward" and (self.reads or self.writes)
        reads = "Writes" if self.kind == "loop" else f"Reads {text.some(self.reads)}; writes"
        state = f" {reads} {text.some(self.writes)}." if has_state else ""
        if self.row_wise_share is not None and self.role == "forward":
            state += f" Lanes can skip {self.row_wise_share:.0%} of its FLOPs"
            state += f"; {self.stopped_by} at {text.location(self.stopped_at)} stops more." if self.stopped_at else "."
        return f"{text.location(self.source)}: {label}: {self.lowering}{lanes}; {self.reason}.{state}"


@dataclasses.dataclass(frozen=True)
class Select:
    """A plain `lax.cond` or `lax.switch` that `vmap` made compute every branch.

    Attributes:
        source: The file and line of the call.
        lanes: How many lanes batch its predicate.
        flops: A rough count for all branches on all lanes.
        wastes_work: Whether that is enough for skipping to pay.
        remedy: What to do about it.
    """

    source: str
    lanes: int
    flops: float
    wastes_work: bool
    remedy: str = "Use statefx.cond or statefx.switch, which run a branch only on the lanes that take it."

    def __str__(self) -> str:
        return f"{text.location(self.source)}: every branch runs on all {self.lanes} lanes, {self.flops:.3g} FLOPs"


@dataclasses.dataclass(frozen=True)
class Skippable:
    """A plain conditional, select or batched loop that computes what is then thrown away.

    Attributes:
        source: Its file and line.
        kind: "cond", "select" or "while".
        lanes: How many lanes batch its predicate; None without `vmap`.
        flops: The most that could be skipped; for a loop, in each trip.
        rewrite_is_outside_vmap: Whether `rewrite` was applied where it cannot help.
        remedy: What to do about it.
    """

    source: str
    kind: str
    lanes: int | None
    flops: float
    rewrite_is_outside_vmap: bool
    remedy: str

    def __str__(self) -> str:
        if self.kind == "while":
            waste = f"all {self.lanes} lanes run as many trips as the longest, {self.flops:.3g} FLOPs a trip"
        else:
            lanes = "" if self.lanes is None else f" on all {self.lanes} lanes"
            waste = f"every side is computed{lanes}; up to {self.flops:.3g} FLOPs could be skipped"
        return f"{text.location(self.source)}: {self.kind}: {waste}"


@dataclasses.dataclass(frozen=True)
class Copy:
    """Data that the compiled step moves without computing on it.

    Attributes:
        path: The argument; None for an intermediate value, or if it cannot be told.
        shape: The type of what is moved at one time, on one device.
        bytes: Its size.
        every_step: Whether it happens even on a step that takes no branch.
        remedy: How to avoid it.
        how: "copy"; or the "select", "gather", "slice", "transpose", "conversion" or "concatenation" through which
            all of an argument passes on its way out; or "fetch", for lanes gathered for a branch to work on; or
            "round trip", for a part that is taken out, written to and put back.
        is_waste: Whether it fails `assert_in_place`: the argument is state, and it happens on nearly every step.
    """

    path: str | None
    shape: str
    bytes: int
    every_step: bool
    remedy: str
    how: str
    is_waste: bool

    def __str__(self) -> str:
        when = "on every step" if self.every_step else "only when a branch is taken"
        how = {
            "copy": when,
            "fetch": "fetched for each pass over the lanes",
            "round trip": "taken out, written to in part and put back",
        }.get(self.how, f"through a {self.how}, {when}")
        return f"{self.path or 'an unknown or intermediate value'} {self.shape}, {text.size(self.bytes)}, {how}"


@dataclasses.dataclass(frozen=True)
class Undonated:
    """A large argument whose next value is an output, but whose buffer the step may not reuse.

    Attributes:
        path: The argument.
        shape: Its type.
        bytes: Its size.
        kept: Whether most of it comes back unchanged, so that donating it saves a whole copy.
        remedy: What to do about it.
    """

    path: str
    shape: str
    bytes: int
    kept: bool
    remedy: str = DONATE

    def __str__(self) -> str:
        return f"{self.path} {self.shape}, {text.size(self.bytes)}"


@dataclasses.dataclass(frozen=True)
class LargeArray:
    """A large array that the step need not hold.

    Attributes:
        source: The file and line that make or use it.
        shape: Its type.
        bytes: Its size.
        remedy: How to avoid it.
    """

    source: str
    shape: str
    bytes: int
    remedy: str

    def __str__(self) -> str:
        return f"{text.location(self.source)}: {self.shape}, {text.size(self.bytes)}"


@dataclasses.dataclass(frozen=True)
class Wait:
    """A point at which the host waits for a GPU, in order to decide what to launch next.

    Attributes:
        source: The file and line.
        kind: "conditional", "loop" or "callback". A loop waits on each trip.
        remedy: How to avoid it.
    """

    source: str
    kind: str
    remedy: str

    def __str__(self) -> str:
        return f"{text.location(self.source)}: {'each trip of a loop' if self.kind == 'loop' else 'a ' + self.kind}"


@dataclasses.dataclass(frozen=True)
class Collective:
    """An exchange between devices in a conditional or a loop of statefx's.

    Attributes:
        source: The file and line of the call.
        kind: XLA's name for it, such as "all-reduce".
        shape: The types of what it gives one device.
        bytes: Their size.
        remedy: None. Plain code needs most of these too, as to gather sharded weights and to sum their gradients.
    """

    source: str
    kind: str
    shape: str
    bytes: int
    remedy: None = None

    def __str__(self) -> str:
        return f"{text.location(self.source)}: {self.kind} of {self.shape}, {text.size(self.bytes)}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. Print it, show it in a notebook, or read its fields.

    Attributes:
        sites: statefx's conditionals and loops, in the order of the program. They print most expensive first.
        selects: Plain conditionals that `vmap` turned into selects.
        copies: Large copies in the compiled program, statefx's own too; None if its text could not be read.
        undonated: State that is not donated.
        constants: Large arrays that are compiled into the program.
        dense_gradients: Gradients as large as the state that a reset passes on.
        residuals: What loops save for their gradients, largest first.
        temp_bytes: The temporary memory that the step needs on one device; None if XLA does not say.
        skippable: Plain conditionals, selects and batched loops, by the work that statefx could skip, most first.
        waits: On a GPU, where the host waits for it; None if that could not be read.
        temporaries: On a GPU, the lines whose results take the most temporary memory.
        collectives: What devices exchange in statefx's conditionals and loops; None if the text could not be read.
        sliced_weights: Stacks of weights that a `lax.scan` slices even for the layers that it skips.
    """

    sites: list[LoweredSite]
    selects: list[Select]
    copies: list[Copy] | None
    undonated: list[Undonated]
    constants: list[LargeArray]
    dense_gradients: list[LargeArray]
    residuals: list[LargeArray]
    temp_bytes: int | None
    skippable: list[Skippable]
    waits: list[Wait] | None
    temporaries: list[LargeArray]
    collectives: list[Collective] | None
    sliced_weights: list[LargeArray]

    def to_dict(self) -> dict[str, Any]:
        """Every finding, as values that JSON can hold."""

        def plain(items: Any) -> dict[str, Any]:
            return {key: list(value) if isinstance(value, tuple) else value for key, value in items}

        return dataclasses.asdict(self, dict_factory=plain)

    def _sections(self) -> list[tuple[str, Sequence[Finding]]]:
        ranked = {finding.source for finding in self.skippable}
        sections: list[tuple[str, Sequence[Finding]]] = [
            ("Conditionals and loops, most expensive first", most_expensive_first(self.sites)),
            ("Work that could be skipped, most first", self.skippable),
            ("Plain conditionals that vmap turned into selects", [x for x in self.selects if x.source not in ranked]),
            ("Large copies", self.copies or []),
            ("Weights that are sliced for layers that are skipped", self.sliced_weights),
            ("State that is not donated", self.undonated),
            ("Large constants", self.constants),
            ("Dense gradients through resets", self.dense_gradients),
            ("Largest residuals saved by loops", self.residuals),
            ("Waits for the host", self.waits or []),
            ("Largest temporary values", self.temporaries),
            ("Collectives in conditionals and loops", self.collectives or []),
        ]
        return [(title, findings) for title, findings in sections if findings]

    def _summary(self) -> str:
        memory = "unknown" if self.temp_bytes is None else text.size(self.temp_bytes)
        copies = "unknown" if self.copies is None else len(self.copies) or "none"
        return f"Temporary memory: {memory}. Large copies: {copies}."

    def __repr__(self) -> str:
        return "\n".join([*(section(*pair) for pair in self._sections()), self._summary()])

    def _repr_html_(self) -> str:
        tables = (
            f"<h4>{title}</h4>" + text.html_table(["finding", "remedy"], [(str(x), x.remedy or "") for x in findings])
            for title, findings in self._sections()
        )
        return f"<div>{''.join(tables)}<p>{html.escape(self._summary())}</p></div>"


def most_expensive_first(sites: Sequence[LoweredSite]) -> list[LoweredSite]:
    return sorted(sites, key=lambda site: -Work(effort=site.flops, bytes=site.bytes).rank)


def section(title: str, findings: Sequence[Finding]) -> str:
    shown = findings if isinstance(findings[0], LoweredSite | Select | Skippable) else findings[:_MOST]
    lines = [title, *(text.paragraph(str(finding), 2) for finding in shown)]
    if len(shown) < len(findings):
        lines.append(f"  and {len(findings) - len(shown)} more; see to_dict()")
    remedies = dict.fromkeys(finding.remedy for finding in shown if finding.remedy)
    return "\n".join([*lines, *(text.paragraph(f"Remedy: {remedy}", 2) for remedy in remedies)])
