"""The ways to turn a `dispatch` into code. To add one, write a file beside these and list its record."""

from statefx._cond.lowerings import cond
from statefx._experts.lowerings import gather, loop, select

# In the order of preference.
LOWERINGS = (
    cond.LOWERING,
    select.LOWERING,
    gather.LOWERING,
    loop.LOWERING,
)
