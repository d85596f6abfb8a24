"""The examples, run as a user runs them."""

import json
import os
import pathlib
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
import task
import train_haiku
from helpers import python

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.long
def test_a_short_run_with_the_default_sizes(tmp_path):
    flags = "--steps 25 --reset-every 10 --metrics m.jsonl --plot loss.png --explain"
    done = python(EXAMPLES / "train_haiku.py", *flags.split(), cwd=tmp_path)
    rows = read(tmp_path / "m.jsonl")
    assert [(row["step"], row["resets"]) for row in rows] == [(i + 1, i // 10) for i in range(25)]
    assert rows[-1]["loss"] < 0.8 * rows[0]["loss"]
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert "recall" in done.stdout
    assert "Large copies: none" in done.stdout and "sample:" in done.stdout and "tokens/s" in done.stderr


@pytest.mark.long
def test_a_run_can_be_tuned_first(tmp_path):
    done = python(EXAMPLES / "train_haiku.py", "--steps=2", "--memory-mib=2", "--tune", cwd=tmp_path)
    assert "Plan for" in done.stdout and "after 2 steps" in done.stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("framework", "resumed_with"), [("haiku", "--devices 1"), ("linen", "--devices 4"), ("nnx", "--devices 2")]
)
def test_a_killed_run_goes_on_as_if_left_alone(framework, resumed_with, tmp_path):
    env = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled"), "JAX_PLATFORMS": "cpu"}
    flags = "--steps 24 --reset-every 10 --accumulate 2 --memory-mib 2 --strategy auto"
    command = [str(EXAMPLES / f"train_{framework}.py"), *flags.split()]
    python(*command, "--metrics", "alone.jsonl", cwd=tmp_path, env=env)

    command += ["--checkpoint", "saved", "--checkpoint-every", "7", "--metrics", "killed.jsonl"]
    log = tmp_path / "killed.jsonl"
    with subprocess.Popen([sys.executable, *command], cwd=tmp_path, env=os.environ | env) as process:
        while process.poll() is None and (not log.exists() or log.read_text().count("\n") < 9):
            time.sleep(0.01)
        process.kill()
    assert 9 <= log.read_text().count("\n") < 24
    resumed = python(*command, *resumed_with.split(), cwd=tmp_path, env=env)
    assert " 0/24" not in resumed.stderr

    alone, killed = read(tmp_path / "alone.jsonl"), read(log)
    assert alone[-1]["loss"] < 0.8 * alone[0]["loss"]
    assert [row["resets"] for row in killed] == [row["resets"] for row in alone] == [i // 10 for i in range(24)]
    tolerance = 0 if resumed_with == "--devices 1" else 1e-4
    np.testing.assert_allclose(*([row["loss"] for row in rows] for rows in (killed, alone)), rtol=tolerance)


@pytest.mark.long
def test_the_model_is_causal_and_uses_its_memory():
    with jax.numpy_rank_promotion("allow"):
        trainer = train_haiku.build(task.parse_flags(None, ["--memory-mib", "1"]))
        tokens = task.batch(task.load_text(None), 0)
        trained, _ = jax.jit(trainer.step)(trainer.state, tokens)
        logits, edited = jax.jit(trainer.logits), tokens[:, :-1].copy()
        edited[:, 40:] = 0
        want = logits(trained, tokens[:, :-1])
        np.testing.assert_array_equal(logits(trained, edited)[:, :40], want[:, :40])
        assert not np.allclose(logits(trained | {"model": trainer.state["model"]}, tokens[:, :-1]), want, atol=0.1)


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), (b"", "is empty"), (b"abc", "is too short")])
def test_a_bad_text_gets_one_line(content, message, tmp_path):
    if content is not None:
        (tmp_path / "book.txt").write_bytes(content)
    done = python(EXAMPLES / "train_haiku.py", "--text", "book.txt", cwd=tmp_path, check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "book.txt" in line and message in line


@pytest.mark.long
@pytest.mark.parametrize(
    "command", ["attention_heads.py", "environment_reset.py", "rewrite_package.py", "grid_gradient.py --steps 5"]
)
def test_the_short_examples_check_themselves(command, tmp_path):
    name, *flags = command.split()
    assert "All forms give the same result" in python(EXAMPLES / name, *flags, cwd=tmp_path).stdout
