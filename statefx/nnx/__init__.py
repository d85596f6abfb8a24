"""Conditionals, loops and resets for Flax NNX modules."""

from statefx._api.extras import require

require("flax", extra="flax", adapter="nnx")

from statefx.nnx._conditionals import cond, switch, when  # noqa: E402
from statefx.nnx._loops import while_loop  # noqa: E402
from statefx.nnx._resettable import InitialValue, ResetCounter, Resettable  # noqa: E402

__all__ = ["InitialValue", "ResetCounter", "Resettable", "cond", "switch", "when", "while_loop"]
