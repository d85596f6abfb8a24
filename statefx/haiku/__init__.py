"""Conditionals, loops and resets for Haiku modules."""

from statefx._api.extras import require

require("haiku", extra="haiku", adapter="haiku")

from statefx.haiku._conditionals import cond, switch, when  # noqa: E402
from statefx.haiku._loops import while_loop  # noqa: E402
from statefx.haiku._resettable import Resettable  # noqa: E402

__all__ = ["Resettable", "cond", "switch", "when", "while_loop"]
