"""One loop, carried through `vmap` and autodiff until shapes and device are final."""

from statefx._loop import batching_rule, jvp_rule, lowering_rule, partial_eval_rules, reverse_rules, sum_rule
from statefx._loop.builder import Options, bind
from statefx._loop.first_test import first_flag
from statefx._loop.primitive import loop_p

__all__ = [
    "Options",
    "batching",
    "bind",
    "compiling",
    "first_flag",
    "gradients",
    "loop_p",
    "nesting",
    "partial_eval",
    "tangents",
]
