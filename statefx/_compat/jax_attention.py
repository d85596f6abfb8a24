"""The operands of JAX's primitives for cuDNN attention, which it does not document.

Both take the query, key, value and bias, and then six arrays of lengths, offsets and pages, which are empty unless they
are used. The backward one also takes the softmax statistics, the output and its cotangent.
"""

import math

from statefx._compat.jax_core import Eqn, aval_of

_FORWARD_OPERANDS = 10


def _is_backward(eqn: Eqn) -> bool:
    return "is_training" not in eqn.params


def _head_dim(eqn: Eqn) -> int:
    """The layout is either [batch, time, head, feature] or [batch, head, time, feature]."""
    return 1 if eqn.params["layout"] else 2


def is_plain(eqn: Eqn) -> bool:
    """Whether it has no lengths or pages, which might point out of bounds, no dropout, and no code of the user's."""
    has_lengths = any(aval_of(x).shape != (0,) for x in eqn.invars[4:_FORWARD_OPERANDS])
    return not has_lengths and not eqn.params["dropout_rate"] and eqn.params.get("score_mod") is None


def flops(eqn: Eqn) -> int:
    """Two products forward, and five backward. A causal mask or a window, which may spare some, is not counted."""
    query, key = (aval_of(x).shape for x in eqn.invars[:2])
    keys = key[3 - _head_dim(eqn)]
    return (5 if _is_backward(eqn) else 2) * 2 * math.prod(query) * keys


def head_dims(eqn: Eqn) -> tuple[list[int | None], list[int | None]]:
    """For each operand and each result of one that `is_plain`, the dimension of its heads."""
    own, bias = _head_dim(eqn), 1 if aval_of(eqn.invars[3]).ndim == 4 else None
    operands = [own, own, own, bias, *[None] * 6]
    if _is_backward(eqn):
        return [*operands, 1, own, own], operands[: len(eqn.outvars)]
    return operands, [own, 1] if eqn.params["is_training"] else [own]
