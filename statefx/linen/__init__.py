"""Conditionals, loops and resets for Flax linen modules."""

from statefx._api.extras import require

require("flax", extra="flax", adapter="linen")

from statefx.linen._conditionals import cond, switch, when  # noqa: E402
from statefx.linen._loops import while_loop  # noqa: E402
from statefx.linen._resettable import Resettable  # noqa: E402

__all__ = ["Resettable", "cond", "switch", "when", "while_loop"]
