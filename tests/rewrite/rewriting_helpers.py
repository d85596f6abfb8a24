import jax
import jax.numpy as jnp
from helpers import normal
from jax import lax

from statefx._jaxpr import jaxprs, table

WIDTH = 64
W, X = normal(0, WIDTH, WIDTH) / 8, normal(1, 6, WIDTH)
FLAGS = jnp.array([True, False, False, True, False, False])


def heavy(x, w=W):
    return jnp.tanh(x @ w)


def of_kind(jaxpr, kind):
    return [eqn for eqn in jaxprs.walk(jaxpr) if table.kind(eqn) is kind]


def sites(fun, *args):
    jaxpr = jax.make_jaxpr(fun)(*args)
    return of_kind(jaxpr, table.Kind.BRANCH) + of_kind(jaxpr, table.Kind.LOOP)


def products(site):
    """The number of matrix products in each branch."""
    return [len(of_kind(branch, table.Kind.DOT)) for branch in jaxprs.children(site)]


def tree_where(pred, a, b):
    return jax.tree.map(lambda a, b: jnp.where(pred, a, b), a, b)


def shrink(x):
    return lax.while_loop(lambda x: jnp.abs(x[0]) > 0.1, lambda x: x / 2, x)
