"""The step of a random program that puts a custom derivative around a conditional or a loop."""

import numpy as np


def ruled(step, scope, state):
    """Halves a small or a large array, or one row of it, a number of times."""
    c, name = scope.controls[step.control], "x" if step.variant == 5 else "buffer"
    is_loop, is_whole = step.variant % 2 and step.variant < 5, step.variant < 2 or name == "x"
    np_ = scope.api.np
    times = lambda c: c % 3 if is_loop else c % 2

    def fun(api, c, array):
        halve = lambda array: array / 2 if is_whole else api.write("set", array, c, array[c] / 2)
        if not is_loop:
            return api.cond(times(c) == 1, halve, lambda array: array, array, strategy=step.strategy)
        body = lambda carry: (carry[0] + 1, halve(carry[1]))
        options = {"max_steps": None, "strategy": step.strategy}
        return api.while_loop(lambda carry: carry[0] < times(c), body, (np.int32(0), array), **options)[1]

    def factor(c):
        share = np_.asarray(np.float32([1, 0.5, 0.25]))[times(c)]
        return share if is_whole else np_.where(np.arange(len(state[name])) == c, share, 1)[:, None]

    return {name: scope.api.scale_by_rule(fun, factor, c, state[name], prefers_jvp=step.control == 2)}
