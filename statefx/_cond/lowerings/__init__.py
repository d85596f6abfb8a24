"""The ways to turn a conditional into code. To add one, write a file beside these and list its record."""

from statefx._cond.lowerings import gather, in_step, loop, select

# In the order of preference. The first that applies is what the user would have had without statefx.
LOWERINGS = (
    in_step.LOWERING,  # This is "cond": the lowering in `cond.py`, extended to devices that must take one path.
    select.LOWERING,
    gather.LOWERING,
    loop.LOWERING,
)
