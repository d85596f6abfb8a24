"""The examples' whole steps, and the manual's page, compiled for H100s."""

import importlib
import pathlib
import re

import check_h100
import jax
import pytest
import task
from cards import like, needs_compiler, spec

import statefx.testing

pytestmark = needs_compiler


@pytest.fixture(autouse=True)
def _broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("flags", [[], ["--accumulate=4"]], ids=["plain", "accumulating"])
@pytest.mark.parametrize("example", ["train_haiku", "train_linen", "train_nnx"])
def test_training_with_a_large_memory(example, flags):
    trainer = importlib.import_module(example).build(task.parse_flags(None, flags))
    step = jax.jit(trainer.step, donate_argnums=0)
    statefx.testing.assert_in_place(step, like(trainer.state), spec((task.BATCH, task.LENGTH + 1), "int32"))


@pytest.mark.parametrize("flags", ["--mesh=1x1 --batch=8 --layers=2", ""], ids=["one card", "eight cards"])
def test_training_with_experts(flags):
    report = check_h100.main(flags.split())
    assert not any(copy.is_waste for copy in report.copies)
    assert any(each.kind == "all-to-all" for each in report.collectives) == (not flags)


def test_the_page_on_gpus(capsys):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "gpus.md").read_text()
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], {})
    assert "cond" in capsys.readouterr().out
