"""The script that writes docs/benchmarks.md."""

import importlib
import pathlib

import pytest


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("common"), importlib.import_module("page")


def test_each_form_has_a_column(modules):
    common, page = modules
    rows = [
        common.ratio_row("a", {"statefx": 0.002, "where": 0.004, "cond": 0.008}, "where"),
        common.Row("alone", 1234.5),
        common.ratio_row("b", {"statefx": 3.0, "where": 2.0, "map": 1.0}, "where"),
    ]
    ratios, plain = page.tables(rows)
    assert ratios.splitlines() == [
        "| Case | statefx | 1 = where | cond | map |",
        "| --- | --: | --: | --: | --: |",
        "| a | 0.5 | 4 ms | 2 |  |",
        "| b | 1.5 | 2 s |  | 0.5 |",
    ]
    assert plain.splitlines()[::2] == ["| Case | statefx |", "| alone | 1,234 |"]


def test_a_group_is_rewritten_alone(modules, tmp_path):
    _, page = modules
    (path := tmp_path / "page.md").write_text("Method\n")
    for group, section in ("lanes", "old"), ("lanes_2", "other"), ("lanes", r"new \1"):
        page.replace_section(path, group, section)
    lines = [line for line in path.read_text().splitlines() if line and not line.startswith("<!--")]
    assert lines == ["Method", r"new \1", "other"]
