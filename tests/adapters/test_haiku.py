import functools

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest
from helpers import assert_close, conditionals, normal, python_if

import statefx
from statefx.haiku import Resettable, cond, switch

KEY, X = jax.random.key(0), normal(0, 4, 3)


def in_order(pred, true_fun, false_fun, *operands):
    """The oracle for init: both branches, as written."""
    results = true_fun(*operands), false_fun(*operands)
    return results[0] if pred else results[1]


class Counter(hk.Module):
    def __call__(self, x):
        count = hk.get_state("count", (), init=jnp.ones) + 1
        hk.set_state("count", count)
        return hk.Linear(3)(x) * count


def unjitted(f):
    return lambda *args: jax.disable_jit()(f)(*args)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, unjitted])
@pytest.mark.parametrize("p", [True, False])
def test_init_is_as_if_the_branches_ran_in_order(p, wrap, leak_checker):
    def model(cond):
        def forward(p, x):
            x = cond(p, lambda x: Counter()(hk.Linear(3)(x)), lambda x: hk.nets.MLP([3])(hk.Linear(3)(x)), x)
            return hk.Linear(3)(x)

        return hk.transform_with_state(forward)

    params, state = wrap(model(cond).init)(KEY, p, X)
    assert {"linear", "linear_1", "linear_2"} <= params.keys()
    assert_close((params, state), model(in_order).init(KEY, p, X))
    assert_close(model(cond).apply(params, state, KEY, p, X)[0], model(in_order).apply(params, state, KEY, p, X)[0])


def test_unnamed_experts_are_separate_and_each_is_trained():
    model = hk.transform(lambda i: switch(i, [lambda x: hk.Linear(3)(x) for _ in range(3)], X).sum())
    params = model.init(KEY, 0)
    for i, name in enumerate(["linear", "linear_1", "linear_2"]):
        grads = jax.jit(jax.grad(model.apply))(params, None, i)
        assert [key for key in grads if grads[key]["w"].any()] == [name]


class Named(hk.Module):
    def __init__(self, name="block"):
        super().__init__(name)

    def __call__(self, x):
        return hk.Linear(3)(x)


def test_an_explicit_name_is_one_module_and_a_default_is_not():
    def forward(p):
        branch = lambda: lambda: Named()(Named("tied")(hk.Linear(3, name="head")(X)))
        return hk.Linear(3, name="head")(cond(p, branch(), branch()))

    first, second = (hk.transform(forward).init(KEY, p) for p in (True, False))
    assert sorted(first) == ["block/linear", "block_1/linear", "head", "head_1", "tied/linear"]
    assert_close(first, second, 0)


def test_an_untaken_branch_fires_no_callback_at_init():
    seen = []
    loud = hk.transform(
        lambda p: cond(p, hk.remat(lambda x: jax.debug.callback(seen.append, x) or hk.Linear(3)(x)), jnp.sin, X)
    )
    assert "linear" in jax.block_until_ready(jax.jit(loud.init)(KEY, False))
    jax.effects_barrier()
    assert not seen


def test_the_running_init_idiom_and_the_old_signature_still_work():
    def forward(p):
        layer = hk.Linear(3)
        return layer(X) if hk.running_init() else cond(p, X, layer, 2 * X, jnp.abs)

    params = hk.transform(forward).init(KEY, True)
    assert_close(hk.transform(forward).apply(params, None, False), abs(2 * X))


def scanned(f, x):
    return hk.scan(lambda x, _: (f(x), None), x, None, length=2)[0]


def lifted(f, x):
    inner = hk.transform_with_state(f)
    get, updater = hk.lift_with_state(inner.init, name="inner")
    out, state = inner.apply(*get(hk.next_rng_key(), x), hk.next_rng_key(), x)
    updater.update(state)
    return out


def noisy(counter, x):
    return (counter or Counter(name="c"))(x) + jax.random.normal(hk.next_rng_key(), x.shape)


AROUND = {
    "scan": scanned,
    "remat": lambda f, x: hk.remat(f)(x),
    "vmap": lambda f, x: hk.vmap(f, split_rng=False)(x),
    "grad": lambda f, x: hk.grad(lambda x: f(x).sum())(x),
    "lift": lifted,
    "layer_stack": lambda f, x: hk.layer_stack(2, name="stack")(f)(x),
}


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.parametrize("inside", [True, False])
def test_composes_with_haikus_transforms(name, inside, leak_checker):
    def model(cond):
        def forward(p, x):
            # hk.scan needs its modules made outside it, and the lifts inside.
            layer = functools.partial(noisy, Counter() if name == "scan" else None)
            if inside:
                x = cond(p, functools.partial(AROUND[name], layer), jnp.sin, x)
            else:
                x = AROUND[name](lambda x: cond(p, layer, jnp.sin, x), x)
            return x, hk.next_rng_key()

        return hk.transform_with_state(forward)

    start = model(cond).init(KEY, True, X)
    assert_close(start, model(python_if).init(KEY, True, X))
    ours = jax.jit(model(cond).apply)
    for p in True, False:
        assert_close(ours(*start, KEY, p, X), model(python_if).apply(*start, KEY, p, X), 1e-4)


def test_setters_getters_and_mixed_precision():
    def model(cond):
        def forward(p):
            double = lambda next_setter, value, _: next_setter(2 * value)
            shift = lambda next_getter, value, _: next_getter(value + 1)
            policy = jmp.get_policy("params=float32,compute=bfloat16,output=float32")
            with (
                hk.custom_setter(double),
                hk.custom_getter(shift, state=True),
                hk.mixed_precision.push_policy(hk.Linear, policy),
            ):
                return cond(p, Counter(), jnp.sin, X)

        return hk.transform_with_state(forward)

    start = model(cond).init(KEY, False)
    got, want = jax.jit(model(cond).apply)(*start, None, True), model(python_if).apply(*start, None, True)
    assert_close(got, want, 2e-2)
    assert got[1]["counter"]["count"] == 6


def test_state_that_is_first_created_at_apply():
    declared = hk.transform_with_state(
        lambda p: cond(p, lambda: hk.set_state("n", hk.get_state("n", (), init=jnp.ones) + 1), lambda: None)
    )
    assert [jax.jit(declared.apply)({}, {}, None, p)[1]["~"]["n"] for p in (True, False)] == [2, 1]
    undeclared = hk.transform_with_state(lambda p: cond(p, lambda: hk.set_state("n", 1.0), lambda: None))
    with pytest.raises(ValueError, match=r"~/n is first created in true_fun.*Create it at init"):
        undeclared.apply({}, {}, None, True)


def test_hk_vmap_with_a_batched_predicate():
    def forward(f, split_rng):
        each = lambda x: cond(x[0] > 0, f, jnp.sin, x)
        return hk.vmap(each, split_rng=split_rng and not hk.running_init())(X)

    dropout = lambda x: hk.dropout(hk.next_rng_key(), 0.5, hk.Linear(3)(x))
    for split_rng in True, False:
        model = hk.transform(functools.partial(forward, dropout, split_rng))
        out = jax.jit(model.apply)(model.init(KEY), KEY)
        assert_close(out[X[:, 0] <= 0], jnp.sin(X[X[:, 0] <= 0]))
    with pytest.raises(ValueError, match="counter/count, which is shared across the batch"):
        hk.transform_with_state(lambda: forward(lambda x: Counter()(x), False)).init(KEY)


def test_operands_do_not_grow_with_the_model():
    def operands(layers):
        def forward(p, x):
            for _ in range(layers):
                x = Counter()(x)
            return cond(p, Counter(), jnp.sin, x)

        model = hk.transform_with_state(forward)
        (eqn,) = conditionals(model.apply, *jax.eval_shape(model.init, KEY, True, X), KEY, True, X)
        return len(eqn.invars), len(eqn.outvars)

    assert operands(1) == operands(20) == (5, 2)


def test_outside_a_transform():
    with pytest.raises(ValueError, match=r"inside hk.transform.*call statefx.cond"):
        cond(True, jnp.sin, jnp.cos, 1.0)


@pytest.mark.parametrize("impure", [lambda: hk.set_state("n", 5.0), hk.next_rng_key, lambda: hk.Linear(1)(X)])
def test_the_core_cond_catches_an_impure_branch(impure):
    def forward():
        hk.set_state("n", 1.0)
        with pytest.raises(ValueError, match=r"must be pure. Use statefx.haiku.cond"):
            statefx.cond(True, lambda: (impure(), 0)[1], lambda: 0)
        return hk.get_state("n"), hk.get_params()

    forward = functools.partial(lambda f: np.testing.assert_equal(f(), (1.0, {})), forward)
    assert hk.transform_with_state(forward).init(KEY) == ({}, {"~": {"n": 1.0}})


def run(model, calls, **kwargs):
    params, state = model.init(KEY, X)
    step = jax.jit(lambda state: model.apply(params, state, KEY, X, **kwargs))
    outs = []
    for _ in range(calls):
        out, state = step(state)
        outs.append(out)
    return outs, state


@pytest.mark.parametrize(
    "make",
    [
        lambda: functools.partial(hk.BatchNorm(True, True, 0.5), is_training=True),
        lambda: hk.Sequential([Counter(), hk.ExponentialMovingAverage(0.5), Counter()]),
        lambda: lambda x: Counter()(hk.Linear(3)(x)),
        lambda: hk.layer_stack(2)(lambda x: Counter()(x)),
        lambda: Resettable(Counter(), 2),
        lambda: functools.partial(scanned, Counter()),
    ],
)
def test_a_reset_model_is_a_fresh_one(make, leak_checker):
    plain, wrapped = (
        hk.transform_with_state(lambda x, w=w: w(make())(x)) for w in (lambda m: m, lambda m: Resettable(m, 3))
    )
    assert_close(wrapped.init(KEY, X)[0], plain.init(KEY, X)[0], 0)
    (outs, state), (fresh, fresh_state) = run(wrapped, 5), run(plain, 2)
    assert_close(outs[3:], fresh)
    assert_close(
        {name: state[name] for name in fresh_state if "resettable" not in name},
        {k: v for k, v in fresh_state.items() if "resettable" not in k},
    )


def test_only_the_wrapped_module_is_reset():
    model = hk.transform_with_state(lambda x: (Resettable(Counter(), 1)(x), Counter()(x)))
    state = run(model, 3)[1]
    assert (state["counter"]["count"], state["counter_1"]["count"]) == (2, 4)


def test_batch_norm_is_reset_whole_while_evaluating():
    def forward(x, train=True, reset=None):
        return Resettable(hk.BatchNorm(True, True, 0.5))(x, is_training=train, reset=reset)

    model = hk.transform_with_state(forward)
    params, start = model.init(KEY, X)
    trained = model.apply(params, start, None, 5 * X)[1]
    assert_close(jax.jit(lambda reset: model.apply(params, trained, None, X, False, reset)[1])(True), start)


def test_finding_the_state_leaves_python_objects_alone(leak_checker):
    class Lazy(hk.Module):
        first = mask = None

        def __call__(self, x, keys):
            if self.first is None:
                self.first, self.mask = hk.Linear(3), jnp.ones(x.shape)
            return hk.Linear(3)(self.first(x)) * self.mask + jax.random.normal(next(keys), x.shape)

    def model(wrap):
        return hk.transform_with_state(lambda x: wrap(Lazy())(x, hk.PRNGSequence(hk.next_rng_key())))

    assert_close(run(model(lambda m: Resettable(m, 2)), 1)[0], run(model(lambda m: m), 1)[0])


def test_a_function_that_lifts_transparently():
    def function(x):
        inner = hk.transform_with_state(lambda x: Counter()(x))
        get, updater = hk.experimental.transparent_lift_with_state(inner.init, allow_reuse=True)
        updater.update(inner.apply(*get(hk.next_rng_key(), x), None, x)[1])

    model = hk.transform_with_state(lambda x: Resettable(function, 2)(x))
    assert run(model, 3)[1]["counter"]["count"] == 2


@pytest.mark.parametrize("initial", [lambda shape, _: jnp.full(shape, 2.0), lambda *_: jnp.asarray(np.float32(2))])
def test_a_scalar_parameter_made_in_a_branch_is_an_array(initial):
    model = hk.transform(lambda p: cond(p, lambda: hk.get_parameter("s", (), init=initial), lambda: 0.0))
    leaf = model.init(KEY, jnp.array(True))["~"]["s"]
    assert isinstance(leaf, jax.Array) and leaf == 2


def test_a_function_that_is_listed_twice_is_refused_if_it_builds_a_layer():
    build = lambda x: hk.Linear(3)(x)
    stored = hk.transform(build).init(KEY, X)
    for conditional in lambda: switch(0, [build, jnp.sin, build], X), lambda: cond(True, build, build, X):
        with pytest.raises(ValueError, match=r"builds the layer linear.*a function for each"):
            hk.transform(conditional).init(KEY)
        assert_close(hk.transform(conditional).apply(stored, None), hk.transform(build).apply(stored, None, X))
    # These share on purpose.
    hk.transform(lambda: switch(0, [hk.Linear(3)] * 2, X)).init(KEY)
    hk.transform(lambda: switch(0, [lambda x: hk.Linear(3, name="tied")(x)] * 2, X)).init(KEY)


def test_declared_state_that_a_branch_edits_starts_unedited():
    def bump():
        hk.get_state("stats", (), init=lambda *_: {"n": jnp.zeros(())})["n"] += 1

    model = hk.transform_with_state(lambda p: statefx.haiku.when(p, bump))
    assert [model.apply({}, {}, None, p)[1]["~"]["stats"]["n"] for p in (True, False)] == [1, 0]


def test_an_edit_to_state_that_is_an_operand_is_refused_unless_it_is_returned():
    def bump(stats):
        stats["n"] += 1

    def run(fun, operand):
        model = hk.transform_with_state(lambda: statefx.haiku.when(True, fun, operand(hk.get_state("stats"))))
        return model.apply({}, {"~": {"stats": {"n": jnp.int32(0)}}}, None)[0]

    with pytest.raises(ValueError, match="edits a dict of the state"):
        run(bump, lambda stats: stats)
    assert run(lambda stats: bump(stats) or stats, lambda stats: stats) == {"n": 1}
    assert run(bump, dict) is None  # A dict of the caller's own is scratch.
