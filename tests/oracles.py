"""Python's own loops, with the signatures of statefx's."""

import itertools


def python_while(cond_fun, body_fun, init, *, max_steps=None, **_):
    carry = init
    for _ in itertools.count() if max_steps is None else range(max_steps):
        if not cond_fun(carry):
            break
        carry = body_fun(carry)
    return carry
