"""What `explain` found, and how it reads."""

import collections
import dataclasses
import html
from collections.abc import Sequence
from typing import Any, Protocol

from statefx._cost.work import Work
from statefx._explain import text

_MOST_ADVICE, _MOST_SITES = 4, 6  # That a terminal shows.
LEAST_SHARE = 0.02  # Of a step's FLOPs, for a mask to be worth a change.
_WORTH_CHANGING, _NOTHING = "Worth changing, the most first", "statefx finds nothing to gain in this step."
_SITES = "statefx's conditionals and loops, the most expensive first"

DONATE = "Donate it: jax.jit(step, donate_argnums=...), and use only the returned value afterwards."


class Finding(Protocol):
    """Has a line of text, and perhaps a remedy."""

    @property
    def remedy(self) -> str | None: ...


@dataclasses.dataclass(frozen=True)
class LoweredSite:
    """A conditional or a loop of statefx's, or a derivative of one.

    Attributes:
        key: What a plan calls it: its name, or else a digest of its structure. A repeat adds "#2", a use with another
            number of lanes "@2", and a derivative a suffix such as ":backward".
        name: The `name=` that it was given.
        source: The file and line of the call.
        role: "forward", or its part in a derivative, such as "backward".
        reads: The state and operands that a conditional reads. Empty for a loop.
        writes: Those that it changes.
        lanes: How many lanes batch its predicate; None without a mask or `vmap`.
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
        return f"{self.outline()} The reason: {self.reason}."

    def outline(self) -> str:
        label = f"{self.kind} {self.name}" if self.name else self.kind
        label += "" if self.role == "forward" else f", {self.role}"
        lanes = "" if self.lanes is None else f" over {self.lanes:,} lanes"
        lanes += f" on {self.devices} devices" if self.devices > 1 else ""
        share = "" if self.row_wise_share is None else f" Lanes can skip {self.row_wise_share:.0%} of its FLOPs"
        if self.stopped_at and self.row_wise_share is not None and self.row_wise_share < 1 - LEAST_SHARE:
            share += f"; {self.stopped_by} at {text.location(self.stopped_at)} stops more"
        return f"{text.location(self.source)}: {label}: {self.lowering}{lanes}.{share}{'.' * bool(share)}"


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
        return f"{text.location(self.source)}: every branch runs on all {self.lanes:,} lanes, {text.flops(self.flops)}"


@dataclasses.dataclass(frozen=True)
class Skippable:
    """Plain code that computes what is then thrown away.

    Attributes:
        source: Its file and line.
        kind: "cond", "select" or "while"; "mask", for row-wise work behind one; or "experts", if all run on all tokens.
        lanes: How many lanes batch its predicate; None without a mask or `vmap`.
        flops: The most that could be skipped; for a loop, in each trip.
        rewrite_is_outside_vmap: Whether `rewrite` was applied where it cannot help.
        remedy: What to do about it.
        share: The most that could be skipped, over all the FLOPs of the step. A loop counts 16 trips.
    """

    source: str
    kind: str
    lanes: int | None
    flops: float
    rewrite_is_outside_vmap: bool
    remedy: str
    share: float = 0.0

    def __str__(self) -> str:
        on_lanes = "" if self.lanes is None else f" on all {self.lanes:,} lanes"
        waste = {
            "while": f"a loop runs{on_lanes} until the last has finished, at {text.flops(self.flops)} a trip",
            "mask": f"work is done{on_lanes} and then masked",
            "experts": f"every expert runs{on_lanes}, and gates then pick a few",
        }.get(self.kind, f"every side of a {'conditional' if self.kind == 'cond' else 'select'} is computed{on_lanes}")
        return f"{text.location(self.source)}: {waste}. That is up to {self.share:.0%} of the step's FLOPs."


@dataclasses.dataclass(frozen=True)
class Copy:
    """Data that the compiled step moves without computing on it.

    Attributes:
        path: The argument; None for an intermediate value, or if it cannot be told.
        shape: The type of what is moved at one time, on one device.
        bytes: Its size.
        every_step: Whether it happens even on a step that takes no branch.
        remedy: How to avoid it, if statefx knows a way.
        how: "copy"; or the "select", "gather", "slice", "transpose", "conversion" or "concatenation" through which
            all of an argument passes on its way out; or "fetch", for lanes gathered for a branch to work on; or
            "round trip", for a part that is taken out, written to and put back. A select does not count on a CPU,
            which skips the rows that it leaves alone.
        is_waste: Whether it fails `assert_in_place`: the argument is state, and it happens on nearly every step.
    """

    path: str | None
    shape: str
    bytes: int
    every_step: bool
    remedy: str | None
    how: str
    is_waste: bool

    def __str__(self) -> str:
        when = "on every step" if self.every_step else "only when a branch is taken"
        how = {
            "copy": when,
            "fetch": "fetched for each pass over the lanes",
            "round trip": "taken out, written to in part and put back",
        }.get(self.how, f"through a {self.how}, {when}")
        return f"{self.path or 'A temporary value'} {self.shape}, {text.size(self.bytes)}, {how}"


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
        skippable: Plain code whose work statefx could skip, the most first.
        waits: On a GPU, where the host waits for it; None if that could not be read.
        temporaries: On a GPU, the lines whose results take the most temporary memory.
        collectives: What devices exchange in statefx's conditionals and loops; None if the text could not be read.
        sliced_weights: Stacks of weights that a `lax.scan` slices even for the layers that it skips.
        flops: A rough count for the whole step on one device, if no lane skips anything.

    The classes of these records are attributes of this one, as in `statefx.Report.LoweredSite`.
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
    flops: float

    def to_dict(self) -> dict[str, Any]:
        """Every finding, as values that JSON can hold."""

        def plain(items: Any) -> dict[str, Any]:
            return {key: list(value) if isinstance(value, tuple) else value for key, value in items}

        return dataclasses.asdict(self, dict_factory=plain)

    def _advice(self) -> list[tuple[str, str]]:
        """What is worth changing, with its remedy, the most first. Findings of one kind and remedy count as one."""
        ranked = {found.source for found in self.skippable}
        skippable = [x for x in self.skippable if x.kind in ("cond", "select", "while") or x.share >= LEAST_SHARE]
        weighed: list[tuple[Work, str, Finding]] = [
            *((Work(effort=x.share * self.flops), "", x) for x in skippable),
            *((Work(effort=x.flops, bytes=x.bytes), "Every branch runs at ", x) for x in self.sites if x.wastes_work),
            *((Work(effort=x.flops), "", x) for x in self.selects if x.wastes_work and x.source not in ranked),
            *((Work(), "The host waits for the GPU at ", x) for x in self.waits or []),
        ]
        by_size: dict[str, Sequence[Any]] = {
            "State is copied: ": [x for x in self.copies or [] if x.is_waste and x.remedy != DONATE],
            "State is not donated: ": self.undonated,
            "A large constant is compiled in at ": self.constants,
            "A reset has a dense gradient at ": self.dense_gradients,
            "Weights are sliced for layers that are skipped, at ": self.sliced_weights,
        }
        weighed += [(Work(bytes=2 * x.bytes), lead, x) for lead, findings in by_size.items() for x in findings]
        groups: dict[tuple[str, str, str], list[tuple[float, Finding]]] = collections.defaultdict(list)
        for weight, lead, finding in sorted(weighed, key=lambda each: -each[0].rank):
            if finding.remedy:
                groups[lead, finding.remedy, "" if lead else str(finding)].append((weight.rank, finding))

        def said(lead: str, group: list[tuple[float, Finding]]) -> str:
            others = f" The same holds for {len(group) - 1} more." if len(group) > 1 else ""
            return f"{lead}{str(group[0][1]).removesuffix('.')}.{others}"

        by_weight = sorted(groups.items(), key=lambda item: -sum(weight for weight, _ in item[1]))
        return [(said(lead, group), remedy) for (lead, remedy, _), group in by_weight]

    def _summary(self) -> str:
        memory = "unknown" if self.temp_bytes is None else text.size(self.temp_bytes)
        copies = "unknown" if self.copies is None else len(self.copies) or "none"
        return (
            f"Work if nothing is skipped: {text.flops(self.flops)}. Temporary memory: {memory}. Large copies: {copies}."
        )

    def __repr__(self) -> str:
        advice = self._advice()
        lines = [_WORTH_CHANGING if advice else _NOTHING]
        for finding, remedy in advice[:_MOST_ADVICE]:
            lines += [text.paragraph(finding, 2), text.paragraph(remedy, 4)]
        lines += _and_more(len(advice) - _MOST_ADVICE)
        # A derivative has the lanes and the share of its call, so one line serves both.
        calls = {site.key.partition(":")[0]: site for site in reversed(self.sites)}
        if sites := most_expensive_first(list(calls.values())):
            lines += ["", _SITES, *(text.paragraph(site.outline(), 2) for site in sites[:_MOST_SITES])]
            lines += _and_more(len(sites) - _MOST_SITES)
        return "\n".join([*lines, "", self._summary()])

    def _repr_html_(self) -> str:
        advice, sites = self._advice(), [(site.outline(), site.reason) for site in most_expensive_first(self.sites)]
        parts = [f"<h4>{_WORTH_CHANGING}</h4>" + text.html_table(["finding", "remedy"], advice) if advice else _NOTHING]
        parts += [f"<h4>{_SITES}</h4>" + text.html_table(["site", "reason"], sites)] * bool(sites)
        return f"<div>{''.join(parts)}<p>{html.escape(self._summary())}</p></div>"


for _record in LoweredSite, Select, Skippable, Copy, Undonated, LargeArray, Wait, Collective:
    setattr(Report, _record.__name__, _record)


def most_expensive_first(sites: Sequence[LoweredSite]) -> list[LoweredSite]:
    return sorted(sites, key=lambda site: -Work(effort=site.flops, bytes=site.bytes).rank)


def section(title: str, findings: Sequence[Finding]) -> str:
    """Findings of one kind, for a failed assertion."""
    shown = findings[:_MOST_SITES]
    lines = [title, *(text.paragraph(str(finding), 2) for finding in shown), *_and_more(len(findings) - len(shown))]
    remedies = dict.fromkeys(finding.remedy for finding in shown if finding.remedy)
    return "\n".join([*lines, *(text.paragraph(f"Remedy: {remedy}", 2) for remedy in remedies)])


def _and_more(count: int) -> list[str]:
    return [f"  And {count} more, in the report's fields."] if count > 0 else []
