"""What `Resettable` means, in all three frameworks."""

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, copies_of

import statefx

KEY = jax.random.key(0)


def declared(shape):
    return {"ones": lambda: jnp.ones(shape), "ramp": lambda: jnp.arange(2.0)}


class Haiku:
    """A wrapped module that adds one to its state, and returns what it found there."""

    def __init__(self, state, *args, **options):
        class Inner(hk.Module):
            def __call__(self):
                found = {name: hk.get_state(name, (), init=lambda *_, f=f: f()) for name, f in state.items()}
                for name, value in found.items():
                    hk.set_state(name, value.at[..., :1].add(1))
                return {name: value[..., 0] for name, value in found.items()}

        model = hk.transform_with_state(lambda **kw: statefx.haiku.Resettable(Inner(), *args, **options)(**kw))
        self.state = model.init(KEY)[1]
        self.apply = lambda state, **kw: model.apply({}, state, None, **kw)

    tree = staticmethod(lambda leaves: {"inner": leaves})


class Linen:
    def __init__(self, state, *args, **options):
        class Inner(nn.Module):
            @nn.compact
            def __call__(self):
                variables = {name: self.variable("memory", name, f) for name, f in state.items()}
                found = {name: variable.value[..., 0] for name, variable in variables.items()}
                for variable in () if self.is_initializing() else variables.values():
                    variable.value = variable.value.at[..., :1].add(1)
                return found

        model = statefx.linen.Resettable(Inner(), *args, **options)
        self.state = model.init(KEY)
        self.apply = lambda state, **kw: model.apply(state, mutable=True, **kw)

    tree = staticmethod(lambda leaves: {"memory": leaves})


class Nnx:
    def __init__(self, state, *args, **options):
        class Inner(nnx.Module):
            def __init__(self):
                for name, f in state.items():
                    setattr(self, name, nnx.Variable(f()))

            def __call__(self):
                found = {name: getattr(self, name)[..., 0] for name in state}
                for name in state:
                    getattr(self, name)[..., :1] += 1
                return found

        self.graphdef, self.state = nnx.split(statefx.nnx.Resettable(Inner(), *args, **options))

    def apply(self, state, **kw):
        model = nnx.merge(self.graphdef, state, copy=True)
        return model(**kw), nnx.state(model)

    tree = staticmethod(lambda leaves: leaves)


@pytest.fixture(params=[Haiku, Linen, Nnx])
def framework(request):
    return request.param


def run(model, calls):
    step = jax.jit(
        lambda state, reset, advance: model.apply(state, reset=reset, advance=advance),
        static_argnums=2,
        donate_argnums=0,
    )
    state, seen = model.state, []
    for call in calls:
        found, state = step(state, call.get("reset"), call.get("advance", True))
        seen.append(jax.tree.map(lambda x: x.tolist(), found))
    return seen


def test_the_schedule(framework, strategy):
    seen = run(framework(declared(2), 3, strategy=strategy), [{}] * 7)
    assert seen == [{"ones": 1 + i % 3, "ramp": i % 3} for i in range(7)]


def test_a_forced_reset_leaves_the_counter_alone(framework):
    calls = [{"reset": i == 1} for i in range(5)]
    assert [found["ramp"] for found in run(framework(declared(2), 3), calls)] == [0, 0, 1, 0, 1]


def test_evaluation_neither_counts_nor_fires(framework):
    calls = [{}, {}, {"advance": False}, {"advance": False, "reset": True}, {"advance": False}, {}]
    assert [found["ramp"] for found in run(framework(declared(2), 2), calls)] == [0, 1, 2, 0, 1, 0]


def test_a_constant_costs_no_copy_and_no_schedule_no_counter(framework):
    sizes = lambda *args: sorted(
        x.size for x in jax.tree.leaves(framework({"ones": lambda: 2 * jnp.ones(99)}, *args).state)
    )
    assert (sizes(), sizes(5)) == ([99], [1, 99])


def test_the_counter_never_overflows(framework):
    model = framework(declared(2), 2**31 - 1)
    state = jax.tree.map(lambda x: x + (2**31 - 1) if x.dtype == jnp.int32 else x, model.state)
    assert [int(x) for x in jax.tree.leaves(model.apply(state)[1]) if x.dtype == jnp.int32] == [1]


@pytest.mark.parametrize(
    ("init", "want"),
    [
        (lambda tree: 7, {"ones": 7, "ramp": 7}),
        (lambda tree: lambda: 7, {"ones": 7, "ramp": 7}),
        (lambda tree: tree({"ones": None, "ramp": jnp.array([5.0, 6.0])}), {"ones": 1, "ramp": 5}),
    ],
)
def test_init_overrides(framework, init, want):
    assert run(framework(declared(2), 1, init=init(framework.tree)), [{}, {}])[1] == want


def test_a_vector_resets_rows_and_the_schedule_all(framework):
    model = framework(declared((2, 3)), 3, axis=framework.tree({"ones": 0, "ramp": None}))
    calls = [{"reset": np.array([i == 2, False])} for i in range(4)]
    assert [(found["ones"], found["ramp"]) for found in run(model, calls)] == [
        ([1, 1], 0),
        ([2, 2], 1),
        ([1, 3], 2),
        ([1, 1], 0),
    ]


def test_a_leaf_that_does_not_fit_the_axis_is_named(framework):
    model = framework(declared((3, 2)), axis=0)
    with pytest.raises(ValueError, match=r"ramp has shape \(2,\), which does not have the predicate's 3 rows"):
        model.apply(model.state, reset=np.ones(3, bool))


def test_a_step_that_does_not_reset_copies_nothing(framework):
    model = framework({"ones": lambda: jnp.ones((512, 1024))}, 1000)
    assert copies_of((512, 1024), jax.jit(lambda s: model.apply(s)[1], donate_argnums=0), model.state) == 0


def test_eager_calls_agree(framework, leak_checker):
    model = framework(declared(2), 1)
    first, state = model.apply(model.state)
    assert_close(model.apply(state)[0], first)


@pytest.mark.parametrize("every", [0, -1, 1.5, 2**31])
def test_a_bad_period(framework, every):
    with pytest.raises(ValueError, match="every must be"):
        framework(declared(2), every)


def test_a_cache_that_is_made_and_filled_through_inner_is_reset_to_empty():
    attention = lambda: nnx.MultiHeadAttention(1, 2, decode=True, rngs=nnx.Rngs(0))
    wrapped, fresh, x = statefx.nnx.Resettable(attention()), attention(), jnp.ones((1, 1, 2))
    fresh.init_cache((1, 8, 2))
    wrapped.inner.init_cache((1, 8, 2))
    for prompt in 2, 3:
        wrapped.inner(prompt * x)
    assert_close(wrapped(x, reset=True), fresh(x))
    assert_close(nnx.state(wrapped.inner, nnx.Cache), nnx.state(fresh, nnx.Cache))
