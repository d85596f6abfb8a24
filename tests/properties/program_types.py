"""The steps of a random program that compute in narrow dtypes, or set weak types against them.

Each adds a float32 number to the "tally" of the state. In one lane every value and derivative is one that its dtype
holds exactly, so the oracle need not model rounding. Over several lanes they no longer fit.
"""

import jax.numpy as jnp
import numpy as np
from frameworks import WIDTH

# Numbers that use all of a dtype's digits. A sum of two overflows, or in bfloat16 is rounded.
FULL = {
    "float16": (65504, 65440, 49184),
    "bfloat16": (255, 129, 193),
    "float8_e4m3fn": (416, 288, 352),
    "float8_e5m2": (57344, 40960, 49152),
    "int8": (127, -101, 77),
    "uint8": (255, 201, 77),
    "int16": (32767, -20001, 777),
}
DTYPES = tuple(FULL)
GAIN = np.full((WIDTH, WIDTH), 0.5, np.float32)  # The weight that is cast. A power of two keeps products exact.


def is_float(dtype):
    return jnp.issubdtype(jnp.dtype(dtype), jnp.floating)


def narrow(step, scope, state):
    """Arithmetic in `step.dtype` in a branch or on the one trip of a loop."""
    api, c, tally = scope.api, scope.controls[step.control], state["tally"]
    row = api.np.asarray(np.float32(FULL[step.dtype])[:, None] * np.eye(WIDTH, dtype=np.float32))[c % 3]

    def add(tally):
        if not is_float(step.dtype):
            k = row.astype(step.dtype)
            return tally + abs((k * k + k).astype(np.float32)).sum()  # It wraps around.
        k, gain = api.cast(row, step.dtype), api.cast(scope.weights["gain"], step.dtype)
        product = [lambda: k * gain[0], lambda: k @ gain, lambda: k * gain[c % 3]][step.variant % 3]()
        return tally + api.cast(product, np.float32).sum()

    # The tally is never negative, but reading it gives the predicate an axis for every `vmap`. Over any other axis
    # JAX itself would sum in the narrow dtype.
    fires = (c % 4 != 0) & (tally >= 0)
    if step.variant < 4:
        return {"tally": api.cond(fires, add, lambda tally: tally, tally, strategy=step.strategy)}
    body = lambda carry: (carry[0] + 1, add(carry[1]))
    options = {"max_steps": None, "strategy": step.strategy}
    return {"tally": api.while_loop(lambda carry: carry[0] < fires, body, (np.int32(0), tally), **options)[1]}


def weak(step, scope, state):
    """A weakly typed value, too large for most dtypes, meets a narrow one in a conditional or a loop's carry."""
    api, c, options = scope.api, scope.controls[step.control], {"strategy": step.strategy}
    number = float if is_float(step.dtype) and step.control else int
    traced = api.np.where(scope.controls[step.control - 1] % 3 == 0, number(3), number(2**17))
    small = (c % 3 + 1).astype(step.dtype)

    def meet(large, small):
        large, small = {"best": large}, {"best": small}

        def loop(first, then):
            body = lambda carry: (carry[0] + 1, then)
            return api.while_loop(lambda carry: carry[0] < c % 2, body, (np.int32(0), first), max_steps=None, **options)

        forms = [
            lambda: api.when(c % 2 == 1, lambda _: small, large, **options),
            lambda: api.switch(c % 3, [lambda: small, lambda: large, lambda: {"best": small["best"] * 2}], **options),
            lambda: loop(large, small)[1],
            lambda: loop(small, large)[1],
            lambda: api.scan(lambda *_: (large, None), small, np.arange(2))[0],
            lambda: api.cond(c % 2 == 1, lambda: small, lambda: large, **options),
        ]
        return api.np.asarray(forms[step.variant]()["best"]).astype(np.float32)

    # Every dtype here is narrow, so a traced number may be refused. A known one may only be if it does not fit.
    large = number(2**17) if step.variant == 5 else traced
    refusals = () if step.variant == 5 and step.dtype == "bfloat16" else TypeError
    widened = lambda: meet(large * 1.0, small.astype(np.float32))  # Still weak, and not to be refused.
    return {"tally": state["tally"] + api.unless_refused(refusals, "best", lambda: meet(large, small), widened)}
