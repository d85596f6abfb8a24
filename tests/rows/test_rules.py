"""Each rule of the table, against its own primitive: a lane's result needs that lane alone, and its step gives it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, plain
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.lax import linalg

from statefx._jaxpr import fragments, interpreter, jaxprs, table
from statefx._rows import layouts, rules
from statefx._rows.analysis import Analysis
from statefx._rows.layouts import Place


class Draw:
    """Shapes of three dimensions, as a rule with equal sizes among them, where a rule could take one for another."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.shape = (
            (4, 4, 4) if seed % 3 == 0 else tuple(self.rng.permutation([2, 4, self.rng.choice([2, 4])]).tolist())
        )
        self.axis, self.other, self.third = self.rng.permutation(3).tolist()

    def floats(self, *shape):
        return self.rng.normal(size=shape or self.shape).astype(np.float32)

    def ints(self, *shape, below=2):
        return self.rng.integers(below, size=shape or self.shape).astype(np.int32)

    def keys(self):
        return jax.random.wrap_key_data(self.ints(*self.shape[:2], 2, below=99).astype(np.uint32))

    def squares(self):
        x = self.floats(*self.shape[:2], 2, 2)
        return x @ x.swapaxes(-1, -2) + np.eye(2, dtype=np.float32)

    def at(self, value, elsewhere):
        return tuple(value if d == self.axis else elsewhere for d in range(3))

    def with_size(self, size):
        return tuple(size if d == self.axis else n for d, n in enumerate(self.shape))


def on(fun, *makers):
    """A case: `fun(draw, *arrays)`, on floats unless some makers are given."""
    return lambda draw: (lambda *xs: fun(draw, *xs), [make(draw) for make in makers or [Draw.floats]])


def window(init, op):
    return on(lambda d, x: lax.reduce_window(x, init, op, d.at(2, 1), d.at(1, 1), "SAME"))


def scatter(method):
    by_vmap = lambda d, x, i, u: jax.vmap(lambda x, i, u: getattr(x.at[i], method)(u))(x, i, u)
    return on(by_vmap, Draw.floats, lambda d: d.ints(d.shape[0]), lambda d: d.floats(*d.shape[::2]))


def keyed(fun):
    return on(lambda _, keys: jax.vmap(jax.vmap(fun))(keys), Draw.keys)


def convolution(d, x):
    kernel = jnp.arange(2.0 * x.shape[2] * (1 + d.axis % 2)).reshape(1 + d.axis % 2, x.shape[2], 2)
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))


ROWS = lambda x: jnp.arange(x.shape[0])
FLOATS, BOOLS, TWO = Draw.floats, lambda d: d.ints() > 0, (Draw.floats, Draw.floats)
CASES = {
    "add": on(lambda d, x, y: x + y, FLOATS, lambda d: d.floats(*d.with_size(1))),
    "select_n": on(lambda _, *xs: lax.select(*xs), BOOLS, *TWO),
    "clamp": on(lambda _, x: lax.clamp(0.0, x, 1.0)),
    "convert_element_type": on(lambda _, x: x.astype(jnp.bfloat16)),
    "copy": on(lambda _, x: jnp.array(x)),
    "name": on(lambda _, x: checkpoint_name(x, "x")),
    "stop_gradient": on(lambda _, x: lax.stop_gradient(x)),
    "bitcast_convert_type": on(lambda _, x: lax.bitcast_convert_type(x, jnp.uint8)),
    "random_bits": keyed(lambda key: jax.random.bits(key, (4,))),
    "random_clone": keyed(jax.random.clone),
    "random_fold_in": keyed(lambda key: jax.random.fold_in(key, 3)),
    "random_split": keyed(lambda key: jax.random.split(key, 4)),
    "random_unwrap": keyed(jax.random.key_data),
    "random_wrap": keyed(lambda key: jax.random.wrap_key_data(jax.random.key_data(key))),
    "random_seed": on(lambda _, x: jax.vmap(jax.vmap(jax.random.key))(x[..., 0]), Draw.ints),
    **{name: on(lambda d, x, f=name: getattr(lax, f)(x, d.axis)) for name in rules.RULES if name.startswith("cum")},
    **{f"reduce_{op}": on(lambda d, x, f=op: getattr(jnp, f)(x, d.axis)) for op in ("sum", "max", "min", "prod")},
    **{
        f"reduce_{op}": on(lambda d, x, f=op: getattr(lax, f"reduce_{f}")(x, [d.axis]), BOOLS)
        for op in ("and", "or", "xor")
    },
    **{
        name: on(lambda d, x, f=name: getattr(jnp, f)(x, axis=d.axis))
        for name in ("argmax", "argmin", "sort", "unstack")
    },
    "reduce": on(lambda d, x: lax.reduce(x, 0.0, lambda a, b: jnp.maximum(abs(a), abs(b)), [d.axis])),
    "split": on(lambda d, x: jnp.split(x, 2, d.axis)),
    "top_k": on(lambda d, x: lax.top_k(x, x.shape[d.axis], axis=d.axis)),
    "approx_top_k": on(lambda d, x: lax.approx_max_k(x, 2, reduction_dimension=d.axis - 3)),
    "concatenate": on(lambda d, *xs: jnp.concatenate(xs, d.axis), *TWO),
    "stack": on(lambda d, *xs: jnp.stack(xs, d.axis), *TWO),
    "iota": on(lambda d, x: x + lax.broadcasted_iota(x.dtype, x.shape, d.axis)),
    "rev": on(lambda d, x: jnp.flip(x, d.axis)),
    "squeeze": on(lambda d, x: x.squeeze(d.axis), lambda d: d.floats(*d.with_size(1))),
    "transpose": on(lambda d, x: x.transpose(d.axis, d.other, d.third)[None].swapaxes(0, 1)),
    "broadcast_in_dim": on(
        lambda d, x: lax.broadcast_in_dim(x, (4, *d.shape), (1, 2, 3)), lambda d: d.floats(*d.with_size(1))
    ),
    "reshape": on(lambda d, x: x.reshape([(-1, x.shape[2]), (x.shape[0], -1), (2, -1, 2, 2)][d.axis])),
    "tile": on(lambda d, x: jnp.tile(x, d.at(2, 1))),
    "pad": on(lambda d, x: lax.pad(x, 0.0, d.at((1, -1, 0), (0, 0, 0)))),
    "slice": on(lambda d, x: lax.slice(x, d.at(1, 0), (*x.shape,), [1 + (i == d.other) for i in range(3)])),
    "dynamic_slice": on(
        lambda d, x, i: lax.dynamic_slice(x, [i[0]] * 3, d.with_size(1)), FLOATS, lambda d: 1 + d.ints(1)
    ),
    "dynamic_update_slice": on(
        lambda d, x, u: lax.dynamic_update_slice(x, u, (1, 1, 1)), FLOATS, lambda d: d.floats(*d.with_size(1))
    ),
    "gather": on(lambda d, x, i: jnp.take_along_axis(x, i, d.axis), FLOATS, Draw.ints),
    "gather of an embedding": on(lambda d, x, i: jnp.take(x, i[0], d.axis), FLOATS, Draw.ints),
    "gather by arange": on(lambda _, x, i: x[ROWS(x)[:, None], i[..., 0]], FLOATS, Draw.ints),
    "gather by a flipped arange": on(lambda _, x, i: x[ROWS(x)[::-1], i[:, 0, 0]], FLOATS, Draw.ints),
    "scatter by arange": on(lambda _, x, i: x.at[ROWS(x), i[:, 0, 0]].set(x[:, 0] + 1), FLOATS, Draw.ints),
    "scatter-add to shared rows": on(lambda _, x, i: x.at[i[:, 0, 0]].add(x), FLOATS, Draw.ints),
    "scatter": scatter("set"),
    **{f"scatter-{name}": scatter(name) for name in ("add", "max", "min")},
    "scatter-mul": scatter("multiply"),
    "scatter-sub": scatter("subtract"),
    "dot_general": on(lambda d, *xs: lax.dot_general(*xs, (([d.axis], [d.axis]), ([d.other], [d.other]))), *TWO),
    "conv_general_dilated": on(convolution),
    "reduce_window": window(0.0, lambda a, b: jnp.maximum(abs(a), abs(b))),
    "reduce_window_max": window(-np.inf, lax.max),
    "reduce_window_min": window(np.inf, lax.min),
    "reduce_window_sum": window(0.0, lax.add),
    "fft": on(lambda _, x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2)),
    **{
        name: on(lambda _, x, f=name: getattr(linalg, f)(x), Draw.squares)
        for name in ("cholesky", "eig", "eigh", "lu", "qr", "svd")
    },
    "householder_product": on(lambda _, x: linalg.householder_product(x, x[..., 0]), Draw.squares),
    "triangular_solve": on(lambda _, x: linalg.triangular_solve(x, x + 1, left_side=x.shape[0] > 2), Draw.squares),
    "lu_pivots_to_permutation": on(lambda _, x: linalg.lu_pivots_to_permutation(x, 4), Draw.ints),
    "tridiagonal_solve": on(lambda _, x, b: linalg.tridiagonal_solve(x, 9 + x, x, b[..., None]), *TWO),
}
# These need devices, a kernel or an export, and have tests in test_layers.py and tests/mesh/test_masked_layers.py.
ELSEWHERE = """reshard sharding_constraint psum pmax pmin statefx_stacked dim_as_value platform_index
    dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper"""


def test_each_rule_has_a_case():
    assert set(rules.RULES) <= {*CASES, *ELSEWHERE.split()}
    assert all(
        table.named(name).kind in rules.POINTWISE for name in CASES.keys() - rules.RULES.keys() if " " not in name
    )


def part(x, place, lane):
    """One lane's part of an array, by NumPy's own reshape."""
    if place is None:
        return x
    shape = (*x.shape[: place.dim], -1, place.extent, place.stride, *x.shape[place.dim + 1 :])
    own = (slice(None),) * (place.dim + 1) + (place.start + lane,)
    return x.reshape(shape)[own].reshape(layouts.lane_shape(x.shape, (place,)))


def changed(x, place, lane):
    """The array with another lane's values in this lane, or else with the order of the lane's own reversed."""
    if place is None or not x.ndim:
        return x
    positions = np.arange(x.size).reshape(x.shape)
    own, other = (
        part(positions, place._replace(start=0), i % place.extent).ravel()
        for i in (place.start + lane, place.start + lane + 1)
    )
    order = positions.ravel()
    order[own] = other
    return x.reshape(-1)[order].reshape(x.shape)


def equation(name, seed):
    """The case's equation, the jaxpr around it, and its operands."""
    fun, args = CASES[name](Draw(seed))
    jaxpr, seen = fragments.inlined(jax.make_jaxpr(fun)(*args), lambda _: True), {}
    interpreter.run(jaxpr, args, lambda eqn, values: seen.update({eqn: values}))
    eqn = [eqn for eqn in jaxprs.walk(jaxpr) if eqn.primitive.name == name.split()[0]][-1]
    return (
        jaxpr,
        eqn,
        [x if hasattr(x, "shape") else np.asarray(x, atom.aval.dtype) for x, atom in zip(seen[eqn], eqn.invars)],
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_a_lane_needs_only_itself(name, seed):
    jaxpr, eqn, values = equation(name, seed)
    results, row_wise = interpreter.bind(eqn, values), 0
    for (dim, size), is_factor in itertools.product(enumerate(results[0].shape), (False, True)):
        if size < 2 + 2 * is_factor or size % 2 * is_factor:
            continue
        place = Place(dim, 2, size // 2 if seed % 2 else 1) if is_factor else Place(dim, size)
        rows = Analysis([place.extent], frozenset())
        step = rows.step(rows.setting(jaxpr), eqn, [(place,), *[None] * (len(results) - 1)])
        if step is None:
            continue
        row_wise += 1
        places, lane = [layout[0] for layout in step.ins], place.extent - 1
        own = step.run([part(x, each, lane) for x, each in zip(values, places)])[0]
        np.testing.assert_allclose(plain(own), plain(part(results[0], place, lane)), rtol=1e-4, atol=1e-5)
        if " by " not in name:  # Changing an index that counts the rows would make it another program.
            after = interpreter.bind(eqn, [changed(x, each, lane) for x, each in zip(values, places)])[0]
            for other in range(lane):
                assert_close(plain(part(after, place, other)).real, plain(part(results[0], place, other)).real)
    assert row_wise


@pytest.mark.parametrize(
    ("name", "dims"),
    [("gather by arange", [0, 1, 2]), ("scatter by arange", [0, 2]), ("scatter-add to shared rows", [1, 2])],
)
def test_an_index_that_counts_the_rows_keeps_them_apart(name, dims):
    jaxpr, eqn, _ = equation(name, 0)
    rows = Analysis([4], frozenset())
    steps = [rows.step(rows.setting(jaxpr), eqn, [(Place(dim, 4),)]) for dim in range(3)]
    assert [dim for dim, step in enumerate(steps) if step] == dims
    assert "arange" not in name or steps[0].ins[0] == (Place(0, 4),)
