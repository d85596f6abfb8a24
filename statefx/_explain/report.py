"""What `explain` found, and how it reads."""

import dataclasses
import html
from collections.abc import Sequence
from typing import Any

from statefx._explain import text

_MOST = 4  # Of each kind of finding, in a terminal.


@dataclasses.dataclass(frozen=True)
class Site:
    """A statefx conditional, or a derivative of one."""

    key: str  # What a plan calls it.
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

    def __str__(self) -> str:
        lanes = "" if self.lanes is None else f" over {self.lanes} lanes"
        state = f" Reads {text.some(self.reads)}; writes {text.some(self.writes)}." if self.role == "forward" else ""
        return f"{self.key} ({text.line(self.source)}): {self.lowering}{lanes}; {self.reason}.{state}"


@dataclasses.dataclass(frozen=True)
class Select:
    """A plain `lax.cond` or `lax.switch` that `vmap` made compute every branch."""

    source: str
    lanes: int
    flops: float
    wastes_work: bool
    remedy: str = "Use statefx.cond or statefx.switch, which run a branch only on the lanes that take it."

    def __str__(self) -> str:
        return f"{text.line(self.source)}: every branch runs on all {self.lanes} lanes, {self.flops:.3g} FLOPs"


@dataclasses.dataclass(frozen=True)
class Skippable:
    """A plain conditional, select or batched loop that computes what is then thrown away."""

    source: str
    kind: str  # "cond", "select" or "while".
    lanes: int | None
    flops: float  # The most that could be skipped; for a loop, in each trip.
    rewrite_is_outside_vmap: bool
    remedy: str

    def __str__(self) -> str:
        if self.kind == "while":
            waste = f"all {self.lanes} lanes run as many trips as the longest, {self.flops:.3g} FLOPs a trip"
        else:
            lanes = "" if self.lanes is None else f" on all {self.lanes} lanes"
            waste = f"every side is computed{lanes}; up to {self.flops:.3g} FLOPs could be skipped"
        return f"{self.kind} at {text.line(self.source)}: {waste}"


@dataclasses.dataclass(frozen=True)
class Copy:
    path: str | None  # The argument; None for an intermediate value, or if it cannot be told.
    shape: str
    bytes: int
    every_step: bool
    remedy: str

    def __str__(self) -> str:
        when = "on every step" if self.every_step else "only when a branch is taken"
        return f"{self.path or 'an unknown or intermediate value'} {self.shape}, {text.size(self.bytes)}, {when}"


@dataclasses.dataclass(frozen=True)
class Undonated:
    path: str
    shape: str
    bytes: int
    kept: bool  # Most of it comes back unchanged, so donating it saves a whole copy.
    remedy: str = "Donate it: jax.jit(step, donate_argnums=...), and use only the returned value afterwards."

    def __str__(self) -> str:
        return f"{self.path} {self.shape}, {text.size(self.bytes)}"


@dataclasses.dataclass(frozen=True)
class Array:
    """A large array, and the line that makes or uses it."""

    source: str
    shape: str
    bytes: int
    remedy: str

    def __str__(self) -> str:
        return f"{self.shape}, {text.size(self.bytes)}, at {text.line(self.source)}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Print it, show it in a notebook, or read its fields. None stands for unknown."""

    sites: list[Site]
    selects: list[Select]
    copies: list[Copy] | None
    undonated: list[Undonated]
    constants: list[Array]
    dense_gradients: list[Array]
    residuals: list[Array]
    temp_bytes: int | None
    skippable: list[Skippable] = dataclasses.field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        def plain(items: Any) -> dict[str, Any]:
            return {key: list(value) if isinstance(value, tuple) else value for key, value in items}

        return dataclasses.asdict(self, dict_factory=plain)

    def _sections(self) -> list[tuple[str, Sequence[Any]]]:
        sections: list[tuple[str, Sequence[Any]]] = [
            ("Conditionals", sorted(self.sites, key=lambda site: not site.wastes_work)),
            ("Work that could be skipped, most first", self.skippable),
            ("Plain conditionals that vmap turned into selects", self.selects),
            ("Large copies", self.copies or []),
            ("State that is not donated", self.undonated),
            ("Large constants", self.constants),
            ("Dense gradients through resets", self.dense_gradients),
            ("Largest residuals saved by loops", self.residuals),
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


def section(title: str, findings: Sequence[Any]) -> str:
    lines = [title, *(text.paragraph(str(finding), 2) for finding in findings[:_MOST])]
    if len(findings) > _MOST:
        lines.append(f"  and {len(findings) - _MOST} more; see to_dict()")
    remedies = dict.fromkeys(finding.remedy for finding in findings[:_MOST] if finding.remedy)
    return "\n".join([*lines, *(text.paragraph(f"Remedy: {remedy}", 2) for remedy in remedies)])
