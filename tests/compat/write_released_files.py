"""Writes the folder of one release. Run it with that release (e6e63e5, 3629605 or dab02c6) on the path, and JAX 0.10.2:

git worktree add ../released e6e63e5
PYTHONPATH=../released python tests/compat/write_released_files.py
"""

import dataclasses
import json
import os

import jax
import released
from flax import serialization

import statefx


def write_plan(name, step, *args):
    """Each entry gets a lowering that "auto" did not pick, so that a test can tell whether it is in force."""
    tuned = statefx.tune(jax.jit(step), *args, progress=False)
    entries = {}
    for key, entry in tuned.entries.items():
        others = sorted(entry.seconds.keys() - {entry.automatic})
        entries[key] = dataclasses.replace(entry, lowering=others[0] if others else entry.automatic)
    statefx.Plan(entries, tuned.device).save(FILES / f"plan_{name}.json")


def write_checkpoint(make):
    run, stem = make(), FILES / make.__name__
    state, _ = run.outputs(run.state, range(released.SAVED_AFTER))
    stem.with_suffix(".msgpack").write_bytes(serialization.to_bytes(state))
    _, later = run.outputs(state, range(released.SAVED_AFTER, released.STEPS))
    stem.with_suffix(".json").write_text(json.dumps(later) + "\n")


if __name__ == "__main__":
    FILES, PLANNED, CHECKPOINTED = released.RELEASES[statefx.__version__]
    os.environ["STATEFX_CACHE_DIR"] = str(FILES / "cache")
    for step in PLANNED:
        write_plan(step.__name__, step, *released.PLANNED_ARGUMENTS)
    for make in CHECKPOINTED:
        write_checkpoint(make)
        write_plan(make.__name__, make().step, make().state, released.wave(0, 3))
