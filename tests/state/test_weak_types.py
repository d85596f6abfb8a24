"""A Python number keeps its value opposite a narrow dtype, or is refused, also once it is traced."""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close

import statefx


def no_trips(scan, number, narrow):
    return scan(lambda _, x: (x, None), number, jnp.zeros(0, narrow.dtype))[0]


# Each gives `number` in Python.
FORMS = {
    "when": lambda number, narrow: statefx.when(narrow < 0, lambda _: narrow, number),
    "computed": lambda number, narrow: statefx.cond(narrow < 0, lambda: narrow, lambda: jnp.asarray(number) * 1),
    "switch": lambda number, narrow: statefx.switch((narrow > 0) * 1, [lambda: narrow, lambda: number]),
    "first carry": lambda number, narrow: statefx.while_loop(lambda _: narrow < 0, lambda _: narrow, number),
    "next carry": lambda number, narrow: statefx.while_loop(lambda x: x == 1, lambda _: number, narrow),
    "scan": functools.partial(no_trips, statefx.scan),
    "reset": lambda number, narrow: statefx.reset_if(narrow > 0, narrow, number),
}
TOO_MUCH = [(1e5, "float16"), (1e-9, "float16"), (-jnp.inf, "float8_e4m3fn"), (300, "uint8"), (100_000, "float16")]


@pytest.mark.filterwarnings("ignore:overflow")  # `lax.scan` casts before statefx can look.
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("number", "dtype"), TOO_MUCH)
def test_a_number_that_does_not_fit_is_refused(form, number, dtype):
    narrow = jnp.ones((), dtype)
    for step in FORMS[form], lambda _, narrow: FORMS[form](number, narrow):
        with pytest.raises(TypeError, match=r"[Cc]ast|wider"):
            jax.make_jaxpr(step)(number, narrow)


@pytest.mark.parametrize("form", sorted(set(FORMS) - {"computed"}))
@pytest.mark.parametrize(("number", "dtype"), [(2.5, "float16"), (0, "bfloat16"), (200, "uint8")])
def test_a_known_number_that_fits_takes_the_dtype(form, number, dtype):
    for given in number, jnp.asarray(number):
        assert_close(jax.jit(functools.partial(FORMS[form], given))(jnp.ones((), dtype)), jnp.asarray(number, dtype))


@pytest.mark.parametrize("form", FORMS)
def test_a_traced_integer_takes_a_wide_dtype(form):
    assert_close(jax.jit(FORMS[form])(100_000, jnp.float32(1)), jnp.float32(1e5))


def test_an_array_that_a_branch_fills_with_a_number():
    step = jax.jit(lambda p, x: statefx.cond(p, lambda: x, lambda: jnp.full(2, 3.0)))
    assert_close(step(False, jnp.ones(2, jnp.float16)), jnp.full(2, 3, jnp.float16))


def test_a_traced_initial_value_needs_the_range_of_its_dtype():
    reset = jax.jit(lambda state, init: statefx.reset_if(True, state, init))
    assert_close(reset(jnp.ones(2, jnp.bfloat16), jnp.full(2, 3.0, jnp.float32)), jnp.full(2, 3, jnp.bfloat16))
    for state, init in (jnp.float16(1), jnp.float32(1e5)), (jnp.uint8(1), jnp.int32(300)):
        with pytest.raises(TypeError, match="astype"):
            reset(state, init)
    assert not jax.jit(lambda x: statefx.reset_if(True, x, lambda: jnp.zeros(2)))(jnp.ones(2, jnp.float16)).any()
