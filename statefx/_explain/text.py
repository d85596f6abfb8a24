"""Sizes, times and tables, as text and as HTML."""

import html
import os
import re
import textwrap
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]

WIDTH = 100
_NO_BREAK = "\N{NO-BREAK SPACE}"


def size(count: float) -> str:
    for unit in "B", "KiB", "MiB":
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def flops(count: float) -> str:
    for prefix in "", "k", "M", "G", "T":
        if count < 999.5:
            return f"{count:.3g} {prefix}FLOPs"
        count /= 1000
    return f"{count:,.0f} PFLOPs"


def location(source: str) -> str:
    """A file and line that a terminal or an editor can open: from the working directory, if it lies below that."""
    return source.removeprefix(os.path.join(os.getcwd(), ""))


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 2} more" if len(names) > 2 else ""
    return ", ".join(names[:2]) + more if names else "nothing"


def paragraph(text: str, indent: int) -> str:
    """Wraps between words only, and not within a leading `file:line`, so that the path stays whole."""
    path, colon, rest = re.split(r"(:\d+:)|\Z", text, maxsplit=1)
    whole = path.replace(" ", _NO_BREAK) + colon + rest if colon else text
    wrapper = textwrap.TextWrapper(WIDTH, " " * indent, " " * (indent + 2), break_long_words=False)
    wrapper.break_on_hyphens = False
    return wrapper.fill(whole).replace(_NO_BREAK, " ")


def table(header: Sequence[str], rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def html_table(header: Sequence[str], rows: Rows) -> str:
    def cells(tag: str, row: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in row) + "</tr>"

    return "<table>" + cells("th", header) + "".join(cells("td", row) for row in rows) + "</table>"
