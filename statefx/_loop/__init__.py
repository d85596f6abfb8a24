"""The loop: one primitive, carried through `vmap` and autodiff until shapes and device are final."""

from statefx._loop import rules
from statefx._loop.lowerings import LOWERINGS

rules.register(LOWERINGS)
