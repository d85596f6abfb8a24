"""Turns what a group yields into Markdown, and keeps it in docs/benchmarks.md."""

import pathlib
import re
from collections.abc import Sequence

from common import Plot, Row

PAGE = pathlib.Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"


def cells(row: Row) -> dict[str, str]:
    """A row's text under each heading."""
    figures = {name: value if isinstance(value, str) else number(value) for name, value in row.others.items()}
    base = {f"1 = {row.base}": row.unit} if row.base else {}
    found = {"Case": row.case, row.heading: number(row.figure)} | base | figures
    return found | ({"Remark": row.beside} if row.beside else {})


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def tables(rows: Sequence[Row]) -> list[str]:
    """One table for each form that counts as 1."""
    bases = dict.fromkeys(row.base for row in rows)
    return [table([cells(row) for row in rows if row.base == base]) for base in bases]


def table(rows: Sequence[dict[str, str]]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading, text in row.items() if text))
    alignments = ["---" if heading in ("Case", "Remark") else "--:" for heading in headings]
    lines = [headings, alignments, *([row.get(heading, "") for heading in headings] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(plot: Plot, page: pathlib.Path) -> str:
    """Saves the picture beside the page, and returns the Markdown that shows it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    (all_axes,) = figure.subplots(1, len(plot.panels), squeeze=False)
    for axes, (title, curves) in zip(all_axes, plot.panels.items()):
        for form, points in curves.items():
            axes.plot(*zip(*points), "o-" if plot.joined else "o", markersize=4, label=form)
        axes.set(title=title, xlabel=plot.x_label, ylabel=plot.y_label, xscale=plot.x_scale, yscale=plot.y_scale)
        if plot.y_scale == "linear":
            axes.set_ylim(bottom=0)
        axes.legend()
    link = f"plots/{plot.name}.png"
    (page.parent / "plots").mkdir(exist_ok=True)
    figure.savefig(page.parent / link, dpi=110)
    return f"![{plot.caption}]({link})"


def replace_section(page: pathlib.Path, group: str, section: str) -> None:
    """Replaces what stands between the group's two markers. A new group goes at the end."""
    begin, end = f"<!-- begin {group}: written by benchmarks/run.py -->", f"<!-- end {group} -->"
    marked = f"{begin}\n\n{section}\n\n{end}"
    pattern = f"{re.escape(begin)}.*?{re.escape(end)}"
    text, found = re.subn(pattern, lambda _: marked, page.read_text(encoding="utf-8"), flags=re.DOTALL)
    page.write_text(text if found else f"{text}\n{marked}\n", encoding="utf-8")
