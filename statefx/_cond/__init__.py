"""One conditional, carried through `vmap` and autodiff until shapes and device are final."""

from statefx._cond import autodiff, batching, compiling, reopening, transposing
from statefx._cond.primitive import bind, branch_p
from statefx._jaxpr import compat_rules

__all__ = ["autodiff", "batching", "bind", "branch_p", "compiling", "reopening", "transposing"]

compat_rules.borrow_cond_rules(branch_p)
