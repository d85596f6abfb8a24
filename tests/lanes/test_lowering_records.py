"""A lowering is one record. Strategies, prices and reports learn of it from its operation's list."""

import pathlib
import re
import shutil

import jax
import jax.numpy as jnp
import pytest
from helpers import python

import statefx

ROOT = pathlib.Path(__file__).parents[2]

CHECK = """
import jax, jax.numpy as jnp, statefx
w, xs = jnp.eye(4) / 2, jnp.arange(-12.0, 12.0).reshape(6, 4)
loss = lambda cond: lambda w: jax.vmap(lambda x: cond(x[0] > 0, lambda: jnp.tanh(x @ w), lambda: x))(xs).sum()
step = jax.jit(jax.grad(loss(lambda *args: statefx.cond(*args, strategy="any"))))
assert {site.lowering for site in statefx.explain(step, w).sites} == {"any"}
assert jnp.allclose(step(w), jax.grad(loss(jax.lax.cond))(w), atol=1e-5)
"""


def test_the_manuals_lowering_is_one_file_and_one_entry_in_a_list(tmp_path):
    section = (ROOT / "docs" / "architecture.md").read_text().split("## Adding a lowering")[1]
    folder = shutil.copytree(ROOT / "statefx", tmp_path / "statefx") / "_cond" / "lowerings"
    (folder / "any_lane.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    with (folder / "__init__.py").open("a") as listing:
        listing.write("from statefx._cond.lowerings import any_lane\nLOWERINGS += (any_lane.LOWERING,)\n")
    assert python("-c", CHECK, cwd=tmp_path, check=False).stderr == ""


def test_an_unknown_name_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match=r"Unknown strategy 'gahter'.*'gather'"):
        statefx.when(True, jnp.sin, 1.0, strategy="gahter")
    monkeypatch.setenv("STATEFX_STRATEGY", "gahter")
    with pytest.raises(ValueError, match="STATEFX_STRATEGY is 'gahter'"):
        jax.jit(lambda p: statefx.when(p, jnp.sin, 1.0))(True)
