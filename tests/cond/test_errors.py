"""Bad input is refused at trace time, with its cause and a remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

from statefx import cond, periodic_reset, reset_if, switch

X, SIN, COS = np.ones(3, np.float32), jnp.sin, jnp.cos
FLAGS = np.array([True, False, True])


def batched(branch):
    return jax.vmap(lambda p: cond(p, branch, lambda: 0.0), axis_name="i")(FLAGS)


def with_ref(ref):
    return batched(lambda: jax.ref.set(ref, ..., 1.0) or 0.0)


CASES = {
    r"pred must be a boolean or a number.*is None": lambda: cond(None, SIN, COS, X),
    r"pred must be a boolean or a number.*'yes'": lambda: cond("yes", SIN, COS, X),
    r"predicate has shape \(2,\).*output has shape \(3,\)": lambda: cond([jnp.bool_(True)] * 2, SIN, COS, X),
    r"false_fun must be callable.*Pass the function": lambda: cond(True, SIN, X),
    r"both by position and as operand=": lambda: cond(True, SIN, COS, X, operand=X),
    r"branches\[1\] must be callable": lambda: switch(0, [SIN, None], X),
    r"branches is empty": lambda: switch(0, [], X),
    r"branches must be a sequence": lambda: switch(0, SIN, X),
    r"index must be an integer, but is 1.5": lambda: switch(1.5, [SIN, COS], X),
    r"predicate has shape \(2,\).*jax.vmap": lambda: switch(np.arange(2), [SIN, COS], X),
    r"rate is the share.*between 0 and 1, not 1.5": lambda: cond(True, SIN, COS, X, rate=1.5),
    r"between 0 and 1, not -0.1": lambda: reset_if(True, X, rate=-0.1),
    r"between 0 and 1, not nan": lambda: reset_if(True, X, rate=float("nan")),
    r"rate is traced": lambda: reset_if(True, X, rate=jnp.sin(0.5)),
    r"one number for each of the 2 branches": lambda: switch(0, [SIN, COS], X, rates=[1.0]),
    r"rates must add up to 1": lambda: switch(0, [SIN, COS], X, rates=[0.9, 0.9]),
    r"Unknown strategy 'where'. Use 'auto' or one of .*'select'": lambda: cond(True, SIN, COS, X, strategy="where"),
    r"name must be a non-empty string": lambda: cond(True, SIN, COS, X, name=3),
    r"every must be a whole number of steps, 1 or more, but is 0": lambda: periodic_reset(1, X, every=0),
    r"every must be.*but is -2": lambda: periodic_reset(1, X, every=-2),
    r"every must be.*but is 2.5": lambda: periodic_reset(1, X, every=2.5),
    r"every must be.*but is None": lambda: periodic_reset(1, X, every=None),
    r"every must be.*an array of float32": lambda: periodic_reset(1, X, every=jnp.sin(1.0)),
    r"step must be an integer": lambda: periodic_reset(1.5, X, every=2),
    r"predicate of a reset must be a boolean.*None": lambda: reset_if(None, X),
    r"needs axis=": lambda: reset_if(FLAGS, X),
    r"scalar or a vector, but has shape \(1, 3\)": lambda: reset_if(FLAGS[None], X, axis=0),
    r"state\['b'\] has shape \(2,\).*3 rows on axis 0": lambda: reset_if(FLAGS, {"a": X, "b": X[:2]}, axis=0),
    r"state has shape \(3,\).*on axis 1": lambda: reset_if(FLAGS, X, axis=1),
    r"axis must be an int or None": lambda: reset_if(FLAGS, X, axis=0.0),
    r"axis must be one value or a tree prefix": lambda: reset_if(FLAGS, {"a": X}, axis={"b": 0}),
    r"init must be one value or a tree prefix": lambda: reset_if(False, {"a": X}, {"b": 0}),
    r"init gives float32\[2\].* for state\['a'\], which is float32\[3\]": lambda: reset_if(
        False, {"a": X}, {"a": X[:2]}
    ),
    r"init gives 0.5 for state, which is int32": lambda: reset_if(False, np.int32(1), 0.5),
    r"init gives 300 for state, which is uint8": lambda: reset_if(False, np.uint8(1), lambda: 300),
    r"init gives int32.* for state, which is uint8.*can hold": lambda: reset_if(False, np.uint8(1), np.int32(-1)),
    r"init gives float32.* which is float16": lambda: reset_if(
        False, X.astype(np.float16), np.float32([0, 1e9, np.inf])
    ),
    r"init gives 'zeros'": lambda: reset_if(False, X, "zeros"),
    r"state\[0\] is a PRNG key, which has no zero. Pass init=": lambda: reset_if(False, [jax.random.key(0)]),
    r"state\['mode'\] is of type str": lambda: reset_if(False, {"mode": "train"}),
    r"output\['y'\] different types: int32\[3\].* in false_fun, but float32\[3\].* in true_fun.*astype": lambda: cond(
        True, lambda: {"y": X}, lambda: {"y": X.astype(int)}
    ),
    r"different types: int8\[\].* in false_fun, but 300 in true_fun": lambda: cond(
        True, lambda: 300, lambda: np.int8(1)
    ),
    r"different types: int32\[\].* but 0.5": lambda: cond(True, lambda: 0.5, lambda: np.int32(1)),
    r"float32\[3\].* in branches\[0\], but 0.0 in branches\[1\].*one shape": lambda: switch(
        0, [lambda: X, lambda: 0.0]
    ),
    r"different pytree structures": lambda: cond(True, lambda: X, lambda: (X, X)),
    r"different values: 'b' in false_fun, but 'a' in true_fun": lambda: cond(True, lambda: "a", lambda: "b"),
    r"true_fun has effects.*Use strategy='cond'": lambda: cond(
        False, lambda: jax.debug.print(""), lambda: None, strategy="select"
    ),
    r"false_fun has a while loop": lambda: cond(
        True, SIN, lambda x: lax.while_loop(jnp.any, SIN, x), X, strategy="select"
    ),
    r"batched by vmap, and a branch uses a Ref": lambda: with_ref(jax.new_ref(jnp.zeros(()))),
    r"batched by vmap, and a branch calls checkify.check": lambda: batched(lambda: checkify.check(False, "no") or 0.0),
    r"calls psum over the axis 'i' of a vmap": lambda: batched(lambda: lax.psum(jnp.sin(1.0), "i")),
}


@pytest.mark.parametrize("message", CASES)
def test_message(message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.make_jaxpr(lambda: CASES[message]())()
