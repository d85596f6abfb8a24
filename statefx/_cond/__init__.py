"""The conditional: one primitive, carried through `vmap` and autodiff until shapes and device are final."""

from statefx._cond import eager_rule, rules
from statefx._cond.conditional import Conditional
from statefx._cond.lowerings import LOWERINGS

rules.register(Conditional, LOWERINGS, eager_rule.branch_by_branch)
