"""One conditional, carried through `vmap` and autodiff until shapes and device are final."""

from statefx._compat import jax_rules
from statefx._primitive import autodiff, batching, compiling, transposing
from statefx._primitive.branch import bind, branch_p

__all__ = ["autodiff", "batching", "bind", "branch_p", "compiling", "transposing"]

jax_rules.borrow_cond_rules(branch_p)
