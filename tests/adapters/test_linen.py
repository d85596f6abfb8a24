import collections
import ctypes
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, conditionals, loop_map, normal

import statefx
from statefx.linen import Resettable, cond, switch

KEY, X = jax.random.key(0), normal(0, 4, 3)


def python_cond(pred, true_fun, false_fun, mdl, *operands):
    return true_fun(mdl, *operands) if pred else false_fun(mdl, *operands)


def in_order(pred, true_fun, false_fun, mdl, *operands):
    results = true_fun(mdl, *operands), false_fun(mdl, *operands)
    return results[0] if pred else results[1]


def compact(fun):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, *args, **kwargs):
            return fun(self, *args, **kwargs)

    return Model()


def same(_, x):
    return x


class Counter(nn.Module):
    @nn.compact
    def __call__(self, x):
        count = self.variable("state", "count", jnp.ones, ())
        count.value += 1
        return nn.Dense(3)(x) * count.value


class Eager(nn.Module):
    """Its `setup` computes, and declares a variable that is not constant."""

    def setup(self):
        self.w = 2 * self.param("w", nn.initializers.normal(), (3,))[None]
        self.noise = self.variable("state", "noise", lambda: jax.random.normal(self.make_rng("params"), (1, 3)))

    def __call__(self, x):
        self.noise.value *= 2
        return x * self.w + self.noise.value


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: jax.disable_jit()(f)])
@pytest.mark.parametrize("p", [True, False])
def test_init_is_as_if_the_branches_ran_in_order(p, wrap, leak_checker):
    def model(cond):
        def forward(self, p, x):
            outer = nn.Dense(3)
            x = cond(p, lambda _, x: outer(nn.Dense(3)(x)), lambda _, x: Counter()(nn.Dense(3)(x)), self, x)
            return nn.Dense(3)(outer(x))

        return compact(forward)

    variables = wrap(model(cond).init)(KEY, p, X)
    assert len(variables["params"]) == 5
    assert_close(variables["params"], model(in_order).init(KEY, p, X)["params"])
    assert variables["state"]["Counter_0"]["count"] == (1 if p else 2)


def test_experts_are_separate_unless_named():
    def forward(self, i):
        return switch(i, [lambda _, x: nn.Dense(3, name="tied")(nn.Dense(3)(x)) for _ in range(3)], self, X)

    variables = [compact(forward).init(KEY, i) for i in range(3)]
    assert sorted(variables[0]["params"]) == ["Dense_0", "Dense_1", "Dense_2", "tied"]
    assert_close(variables[1:], variables[:1] * 2, 0)


@pytest.mark.parametrize("through", ["closure", "argument"])
def test_setup_modules(through, leak_checker):
    def model(cond):
        class Model(nn.Module):
            def setup(self):
                self.norm, self.eager = nn.BatchNorm(use_running_average=False), Eager()

            def __call__(self, p, x):
                pick = lambda m: self if through == "closure" else m
                x = cond(p, lambda m, x: pick(m).eager(pick(m).norm(x)), lambda m, x: -pick(m).eager(x), self, x)
                return self.eager(x)

        return Model()

    variables = jax.jit(model(cond).init)(KEY, True, X)
    assert_close(variables, model(python_cond).init(KEY, True, X))
    for p in True, False:
        apply = lambda model, p: model.apply(variables, p, X, mutable=["batch_stats", "state"])
        assert_close(jax.jit(functools.partial(apply, model(cond)))(p), apply(model(python_cond), p))


def test_keys_are_those_of_nn_cond():
    def forward(cond, self, p):
        draw = lambda count: lambda m: [m.make_rng("noise") for _ in range(count)][-1]
        return cond(p, draw(2), draw(1), self), self.make_rng("noise")

    for p in True, False:
        ours, theirs = (
            compact(functools.partial(forward, c)).apply({}, p, rngs={"noise": KEY}) for c in (cond, nn.cond)
        )
        assert_close(ours, theirs, 0)


def test_filters_match_nn_cond():
    def forward(cond, self, p):
        def branch(m):
            m.put_variable("a", "n", m.get_variable("a", "n") + 1)
            flags = m.has_variable("b", "n"), m.is_mutable_collection("b"), m.has_rng("x"), m.has_rng("y")
            return jnp.array(flags)

        return cond(p, branch, lambda _: jnp.zeros(4, bool), self, variables="a", rngs="x")

    start, options = {"a": {"n": 0.0}, "b": {"n": 0.0}}, {"mutable": True, "rngs": {"x": KEY, "y": KEY}}
    for p in True, False:
        assert_close(*(compact(functools.partial(forward, c)).apply(start, p, **options) for c in (cond, nn.cond)))


def test_a_filter_keeps_names_and_closure_writes():
    def forward(self, p):
        counter = Counter()
        return cond(p, lambda _, x: nn.Dense(3)(counter(x)), lambda _, x: nn.Dense(3)(x), self, X, variables=["params"])

    variables = compact(forward).init(KEY, True)
    assert sorted(variables["params"]) == ["Counter_0", "Dense_0", "Dense_1"]
    assert (
        jax.jit(lambda p: compact(forward).apply(variables, p, mutable="state"))(True)[1]["state"]["Counter_0"]["count"]
        == 3
    )


def test_an_immutable_collection_raises_as_in_flax():
    model = compact(lambda self, p: cond(p, lambda _, x: Counter()(x), same, self, X))
    with pytest.raises(nn.module.errors.ModifyScopeVariableError):
        model.apply(model.init(KEY, True), True)


def test_partitioned_boxes_survive():
    def forward(self, p):
        box = self.variable("state", "v", nn.with_partitioning(jnp.ones, ("x",)), (3,))
        dense = nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("x", None)))
        return cond(p, lambda _: setattr(box, "value", dense(box.value)), lambda _: None, self)

    variables = jax.jit(compact(forward).init)(KEY, False)
    assert variables["params"]["Dense_0"]["kernel"].names == ("x", None)
    new = jax.jit(lambda p: compact(forward).apply(variables, p, mutable="state"))(True)[1]["state"]["v"]
    assert new.names == ("x",)
    assert_close(new.value, variables["params"]["Dense_0"]["kernel"].value.sum(0))


def test_an_untaken_branch_sows_zeros():
    def forward(self, p):
        def logged(m, x):
            m.sow("intermediates", "seen", x)
            m.sow("intermediates", "total", x[0], reduce_fn=jnp.multiply, init_fn=lambda: 1.0)
            return nn.Dense(3)(x)

        self.sow("intermediates", "seen", 2 * X)
        return cond(p, logged, same, self, X)

    variables = compact(forward).init(KEY, True)
    apply = jax.jit(lambda p: compact(forward).apply(variables, p, capture_intermediates=True, mutable="intermediates"))
    for p in True, False:
        out, logs = apply(p)
        logs = logs["intermediates"]
        assert_close(logs["seen"], (2 * X, X * p))
        assert_close(logs["total"], X[0] if p else jnp.ones(3))
        assert_close(logs["Dense_0"]["__call__"], (out * p,))


def test_a_variable_first_made_at_apply():
    declared = compact(
        lambda self, p: cond(p, lambda m: setattr(m.variable("c", "n", jnp.ones, ()), "value", 5), lambda _: None, self)
    )
    assert [jax.jit(lambda p: declared.apply({}, p, mutable="c"))(p)[1]["c"]["n"] for p in (True, False)] == [5, 1]
    put = compact(lambda self, p: cond(p, lambda m: m.put_variable("c", "n", 1.0), lambda _: None, self))
    with pytest.raises(ValueError, match=r"c/n is first created in true_fun.*Create it at init"):
        put.apply({}, True, mutable="c")


STACKED = {"variable_axes": {"params": 0, "state": 0}, "split_rngs": {"params": True}}
AROUND = {
    "remat": lambda cls, x: nn.remat(cls)(name="m")(x),
    "jit": lambda cls, x: nn.jit(cls)(name="m")(x),
    "vmap": lambda cls, x: nn.vmap(cls, **STACKED)(name="m")(x),
    "scan": lambda cls, x: nn.scan(lambda m, x, _: (m(x), None), length=2, **STACKED)(cls(name="m"), x, None)[0],
}


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.parametrize("inside", [True, False])
def test_composes_with_lifted_transforms(name, inside):
    def model(cond):
        def forward(self, p, x):
            if inside:
                return cond(p, lambda _, x: AROUND[name](Counter, x), same, self, x)

            class Body(nn.Module):
                @nn.compact
                def __call__(self, x):
                    return cond(p, lambda _, x: Counter()(x), same, self, x)

            return AROUND[name](Body, x)

        return compact(forward)

    variables = model(python_cond).init(KEY, True, X)
    assert_close(model(cond).init(KEY, True, X), variables)
    untaken = model(cond).init(KEY, False, X)
    assert_close(untaken, variables | {"state": jax.tree.map(jnp.ones_like, variables["state"])})
    ours = jax.jit(lambda p: model(cond).apply(variables, p, X, mutable="state"))
    for p in True, False:
        assert_close(ours(p), model(python_cond).apply(variables, p, X, mutable="state"), 1e-4)


@pytest.mark.parametrize("axis", [0, None])
def test_nn_vmap_with_a_batched_predicate(axis):
    class Body(nn.Module):
        @nn.compact
        def __call__(self, x):
            return cond(x[0] > 0, lambda _, x: Counter()(x), same, self, x)

    model = nn.vmap(Body, variable_axes={"params": None, "state": axis}, split_rngs={"params": False})()
    if axis is None:
        with pytest.raises(ValueError, match=r"Counter_0/count, which is shared across the batch.*variable_axes"):
            model.init(KEY, X)
    else:
        assert_close(jax.jit(model.init)(KEY, X)["state"]["Counter_0"]["count"], 1.0 + (X[:, 0] > 0))


def test_an_exception_leaves_a_bound_module_as_it_was():
    class Model(nn.Module):
        def setup(self):
            self.counter = Counter()

    bound = Model().bind({}, rngs={"params": KEY}, mutable=True)
    with pytest.raises(ZeroDivisionError):
        cond(True, lambda m: m.counter(X), lambda m: 1 / 0, bound)
    assert bound.variables == {}
    bound.counter(X)
    assert_close(bound.variables, Model().init(KEY, method=lambda m: m.counter(X)), 0)


def test_operands_do_not_grow_with_the_model():
    def operands(layers):
        def forward(self, p, x):
            for _ in range(layers):
                x = Counter()(x)
            return cond(p, lambda _, x: Counter()(x), same, self, x)

        apply = functools.partial(compact(forward).apply, mutable="state")
        (eqn,) = conditionals(apply, jax.eval_shape(compact(forward).init, KEY, True, X), True, X)
        return len(eqn.invars), len(eqn.outvars)

    assert operands(1) == operands(20) == (5, 2)


def test_misuse():
    with pytest.raises(ValueError, match=r"an unbound module.*call statefx.cond"):
        cond(True, same, same, Counter(), X)
    impure = compact(lambda self: statefx.cond(True, Counter(), jnp.sin, X))
    with pytest.raises(ValueError, match=r"must be pure. Use statefx.linen.cond"):
        impure.init(KEY)


def placed_in_setup(make):
    class Model(nn.Module):
        def setup(self):
            self.part = make()

        def __call__(self, x):
            return self.part(x)

    return Model()


@pytest.mark.parametrize("place", [lambda make: make(), lambda make: compact(lambda _, x: make()(x)), placed_in_setup])
@pytest.mark.parametrize(
    "make",
    [
        Counter,
        Eager,
        lambda: nn.Sequential([Counter(), nn.BatchNorm(use_running_average=False), Eager()]),
        lambda: nn.jit(Counter)(),
        lambda: nn.vmap(Counter, **STACKED)(),
    ],
)
def test_wrapping_keeps_parameters_and_a_reset_restores_declared_values(make, place):
    plain, wrapped = place(make), place(lambda: Resettable(make(), 2))
    called_once, variables = plain.init(KEY, X), wrapped.init(KEY, X)
    assert_close({c: variables[c] for c in called_once}, called_once, 0)
    step = jax.jit(lambda v: v | wrapped.apply(v, X, mutable=nn.DenyList("params"))[1])
    assert (
        jax.tree.leaves(step(variables)["state"])[0].ravel()[0] != jax.tree.leaves(called_once["state"])[0].ravel()[0]
    )
    # The third call starts from the declared values, as init's own call did.
    assert_close(step(step(step(variables)))["state"], called_once["state"])


def decoder():
    return nn.MultiHeadAttention(num_heads=1, qkv_features=4, decode=True)


def test_decoding_after_a_reset_equals_a_fresh_model():
    model, tokens = Resettable(decoder()), normal(1, 6, 2, 1, 4)
    fresh = model.init(KEY, jnp.zeros((2, 8, 4)))
    assert fresh.keys() == {"params", "cache"}

    @jax.jit
    def step(variables, token, reset):
        out, new = model.apply(variables, token, reset=reset, mutable="cache")
        return variables | new, out

    outs = jax.lax.scan(lambda v, x: step(v, *x), fresh, (tokens[jnp.array([3, 4, 5, 0, 1, 2])], jnp.arange(6) == 3))[1]
    assert_close(outs[3:], jax.lax.scan(lambda v, x: step(v, x, False), fresh, tokens[:3])[1])
    with pytest.raises(ValueError, match=r"cache/cache_index has shape \(\)"):
        Resettable(decoder(), axis=0).apply(fresh, tokens[0], reset=jnp.array([True, False]), mutable="cache")


def test_sequences_that_end_at_different_times():
    model = Resettable(decoder())
    start = model.init(KEY, jnp.zeros((8, 4)))

    def sequence(tokens, resets):
        def step(cache, x):
            out, new = model.apply(start | cache, x[0], reset=x[1], mutable="cache")
            return new, out

        return jax.lax.scan(step, {"cache": start["cache"]}, (tokens, resets))

    args = normal(1, 2, 5, 1, 4), jnp.arange(5)[None] == jnp.array([[2], [4]])
    cache, outs = jax.jit(jax.vmap(sequence))(*args)
    assert cache["cache"]["cache_index"].tolist() == [3, 1]
    assert_close(outs, loop_map(sequence)(*args)[1])


def test_the_counter_must_be_mutable():
    model = Resettable(Counter(), 2)
    with pytest.raises(ValueError, match=r"'statefx', which is not mutable"):
        model.apply(model.init(KEY, X), X, mutable="state")


class Tally(nn.Module):
    """State in a dict, and state that is put without being declared."""

    @nn.compact
    def __call__(self, x):
        totals = self.variable("state", "totals", lambda: {"sum": jnp.ones(()), "ramp": jnp.arange(2.0)})
        totals.value = jax.tree.map(lambda total: total + x, totals.value)
        if not self.has_variable("state", "put"):
            self.put_variable("state", "put", jnp.zeros(()))
        self.put_variable("state", "put", self.get_variable("state", "put") + x)


def test_first_values_are_seen_however_a_variable_is_made():
    start = {"totals": {"sum": 1.0, "ramp": jnp.arange(2.0)}, "put": 0.0}
    untaken = compact(lambda self: cond(False, lambda _: Tally()(jnp.nan), lambda _: None, self))
    assert_close(untaken.init(KEY)["state"]["Tally_0"], start)
    model = Resettable(Tally())
    assert_close(model.apply(model.init(KEY, 10.0), 0.0, reset=True, mutable=True)[1]["state"], start)


@pytest.mark.parametrize("in_setup", [True, False])
def test_a_wrapped_module_stays_shared(in_setup):
    class Pair(nn.Module):
        a: nn.Module
        b: nn.Module

        def __call__(self, x):
            return self.b(self.a(x))

    def model(wrap):
        class Made(nn.Module):
            def setup(self):
                shared = nn.Dense(3)
                self.a, self.b = wrap(shared), shared

            def __call__(self, x):
                return self.b(self.a(x))

        shared = nn.Dense(3)
        return Made() if in_setup else Pair(wrap(shared), shared)

    assert_close(model(Resettable).init(KEY, X), model(lambda m: m).init(KEY, X), 0)


def test_an_initialiser_that_cannot_run_again():
    model = Resettable(nn.SpectralNorm(nn.Dense(3)))
    start = model.init(KEY, X, update_stats=False)
    run = lambda v, **kw: v | model.apply(v, X, mutable="batch_stats", **kw)[1]
    with jax.numpy_rank_promotion("allow"):
        assert_close(run(run(start, update_stats=True), update_stats=False, reset=True), start)


def test_dicts_that_a_branch_stores_or_returns_keep_their_values():
    given = {"x": jnp.ones(())}

    def write(m):
        m.put_variable("state", "old", {"x": jnp.full((), 2.0)})
        m.put_variable("state", "new", given)
        return m.get_variable("state", "old")

    def other(m):
        m.put_variable("state", "new", {"x": jnp.zeros(())})
        return {"x": jnp.zeros(())}

    def run(cond, p):
        model = compact(lambda m: cond(p, write, other, m))
        return model.apply({"state": {"old": {"x": jnp.full((), 5.0)}}}, mutable="state")

    assert_close(jax.jit(functools.partial(run, cond))(True), run(python_cond, True))
    assert list(given) == ["x"]


def test_a_branch_fetches_what_was_declared_around_it():
    def forward(cond, self, p):
        def again(m):
            m.variable("stats", "hits").value += m.param("step", nn.initializers.ones, ())
            return nn.Dense(3, name="layer")(X)

        self.variable("stats", "hits", jnp.zeros, ()), self.param("step", nn.initializers.ones, ())
        first = nn.Dense(3, name="layer")(X)
        return cond(p, again, lambda _: first, self) + cond(p, again, lambda _: X, self)

    for p in True, False:
        assert_close(*(compact(functools.partial(forward, c)).init_with_output(KEY, p) for c in (cond, nn.cond)))
    twice = lambda m: [m.variable("stats", "hits", jnp.zeros, ()) for _ in range(2)] and None
    with pytest.raises(nn.module.errors.NameInUseError):
        compact(lambda self: cond(True, twice, lambda _: None, self)).init(KEY)


def test_a_function_that_is_listed_twice_is_refused_if_it_builds_a_layer():
    experts = lambda name: compact(lambda self: switch(0, [lambda _, x: nn.Dense(3, name=name)(x)] * 3, self, X))
    with pytest.raises(ValueError, match="builds the layer Dense_0"):
        experts(None).init(KEY)
    stored = experts("Dense_0").init(KEY)
    assert_close(experts(None).apply(stored), experts("Dense_0").apply(stored))
    assert list(experts("tied").init(KEY)["params"]) == ["tied"]


def test_a_scalar_variable_made_in_a_branch_is_an_array():
    model = compact(lambda self: cond(True, lambda m: m.param("s", lambda _: jnp.full((), 2.0)), lambda _: 0.0, self))
    assert isinstance(model.init(KEY)["params"]["s"], jax.Array)


def bound_tally():
    return Tally().bind(Tally().init(KEY, 0.0), mutable=True)


@pytest.mark.parametrize("hold", [collections.deque, collections.UserList])
def test_a_bound_module_is_found_in_any_container(hold, leak_checker):
    held = hold([bound_tally()])
    for p in False, True, False:
        compact(lambda self, p: cond(p, lambda _: held[0](1.0), lambda _: None, self)).apply({}, p)
    assert held[0].variables["state"]["put"] == 1


def test_a_write_to_a_module_that_no_reference_leads_to_raises():
    bound = bound_tally()
    address = id(bound)
    hidden = lambda: ctypes.cast(address, ctypes.py_object).value
    with pytest.raises(ValueError, match=r"state/totals is written.*did not find"):
        compact(lambda self: cond(True, lambda _: hidden()(1.0), lambda _: None, self)).apply({})
    assert_close(bound.variables, bound_tally().variables, 0)


class Pair(nn.Module):
    """A tuple that is state, beside one that is sown."""

    @nn.compact
    def __call__(self):
        self.sow("cache", "log", 1.0)
        if not self.has_variable("cache", "pair"):
            self.put_variable("cache", "pair", (jnp.zeros(()), jnp.ones(())))
        self.put_variable("cache", "pair", tuple(x + 1 for x in self.get_variable("cache", "pair")))


def test_a_tuple_is_state_unless_it_is_sown():
    model = Resettable(Pair())
    cache = model.apply(model.init(KEY), reset=jnp.array(True), mutable=True)[1]["cache"]
    assert_close(cache, {"log": (1, 1), "pair": (1, 2)})
    untaken = compact(lambda self: cond(False, lambda _: Pair()(), lambda _: None, self))
    assert_close(untaken.init(KEY)["cache"]["Pair_0"], {"log": (0,), "pair": (0, 1)})
