"""The ways to turn a loop into code. To add one, write a file beside these and list its record."""

from statefx._loop.lowerings import gather, loop, select

# In the order of preference. The first that applies is what the user would have had without statefx.
LOWERINGS = (
    select.LOWERING,
    gather.LOWERING,
    loop.LOWERING,
)
