"""One conditional, carried through `vmap` and autodiff until shapes and device are final."""

# Importing these registers their rules.
from statefx._cond import (
    batching_rule,
    eager_rule,
    jvp_rules,
    lowering_rule,
    partial_eval_rules,
    reopening,
    sum_rule,
    transpose_rule,
)
from statefx._cond.primitive import bind, branch_p

__all__ = [
    "autodiff",
    "batching",
    "bind",
    "branch_p",
    "compiling",
    "eager",
    "nesting",
    "partial_eval",
    "reopening",
    "transposing",
]
