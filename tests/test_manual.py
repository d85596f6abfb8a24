"""Runs the code in the manual. A page with tabs runs once for each, with only that tab's code."""

import pathlib
import re
import runpy

import jax
import pytest

ROOT = pathlib.Path(__file__).parents[1]
BLOCK = re.compile(r"(?:^/// tab \| (\w+)\n)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def programs():
    for page in ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")):
        blocks = BLOCK.findall(page.read_text())
        for tab in sorted({tab for tab, _ in blocks if tab} or {tab for tab, _ in blocks}):
            code = "\n".join(code for own, code in blocks if own in ("", tab))
            yield pytest.param(code, id=f"{page.stem} {tab}".strip())


@pytest.mark.parametrize("code", list(programs()))
def test_the_code_in_the_manual_runs(code, tmp_path, monkeypatch):
    assert "assert" in code, "A page's code should check what the page claims."
    if "tunix" in code:
        pytest.importorskip("tunix")
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "page.py").write_text(code)
    with jax.numpy_rank_promotion("allow"):
        runpy.run_path(str(script))
