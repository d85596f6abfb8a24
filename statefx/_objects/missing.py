"""Stands for an entry that is not there. It is a pytree with no leaves, so it can pass through a trace."""

from typing import Any

import jax


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()
jax.tree_util.register_static(_Missing)
