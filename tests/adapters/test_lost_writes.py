"""A write in a branch takes effect just if the branch is taken, or is refused, however its object is reached."""

import functools
import gc
import threading
import types
import weakref

import flax.errors
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close

import statefx


class Cell(nnx.Module):
    def __init__(self):
        self.h = nnx.Variable(jnp.float32(0))
        self.stats = nnx.Variable({"n": jnp.float32(0)})


def store_and_return(variable):
    variable[...] = h = variable[...] + 1
    return h


HOLDERS = {
    "module": lambda cell: (cell, lambda given: store_and_return(given.h)),
    "variable": lambda cell: (cell.h, store_and_return),
    "dict of state": lambda cell: (
        cell.stats.get_raw_value(),
        lambda given: given.update(n=(n := given["n"] + 1 + cell.h[...])) or n,
    ),
}
FORMS = {
    "cond": lambda p, fun, x: statefx.cond(p, fun, lambda _: 0.0, x),
    "switch": lambda p, fun, x: statefx.switch(p * 1, [lambda _: 0.0, fun], x),
    "dispatch": lambda p, fun, x: statefx.dispatch(p * 1, lambda _, x: fun(x), jnp.ones(2), x),
    "rewrite": lambda p, fun, x: statefx.rewrite(fun)(x),
}


def test_rewrite_carries_a_write_to_a_module():
    ours, plain = Cell(), Cell()
    fun = HOLDERS["module"](ours)[1]
    assert_close((statefx.rewrite(fun)(ours), nnx.state(ours)), (fun(plain), nnx.state(plain)))
    assert ours.h[...] != 0


@pytest.mark.parametrize(
    ("holder", "form"), [(a, b) for a in HOLDERS for b in FORMS if (a, b) != ("module", "rewrite")]
)
def test_the_core_refuses_a_value_that_is_stored_and_returned(holder, form):
    @nnx.jit
    def step(cell, p):
        operand, fun = HOLDERS[holder](cell)
        with pytest.raises(ValueError, match=r"own copy of an argument|of the state in its arguments"):
            FORMS[form](p, fun, operand)

    step(cell := Cell(), True)
    assert cell.h[...] == cell.stats["n"] == 0


def test_haiku_refuses_a_dict_of_state_that_is_edited_as_an_operand():
    def forward(p):
        stats = hk.get_state("stats", (), init=lambda *_: {"n": jnp.float32(0)})
        return statefx.haiku.cond(p, lambda given: given.update(n=(n := given["n"] + 1)) or n, lambda _: 0.0, stats)

    with pytest.raises(ValueError, match="of the state in its arguments"):
        hk.transform_with_state(forward).init(None, True)


def test_rewrite_lets_a_step_edit_its_own_copy_of_a_plain_argument():
    def step(state):
        state.info.update(n=jnp.where(state.x > 9, 0, state.info["n"]))
        return state.x + state.info["n"]

    state = flax.struct.dataclass(type("State", (), {"__annotations__": {"x": object, "info": dict}}))
    make = lambda: state(jnp.float32(10), {"n": jnp.float32(3)})
    assert_close(statefx.rewrite(step)(make()), jax.jit(step)(make()))


def boxed(model, depth):
    box = functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(depth), model)
    return lambda: functools.reduce(lambda box, _: box.inner, range(depth), box)


def in_a_class(model):
    holder = type("Holder", (), {"model": model})
    return lambda: holder().model


def in_a_method(model):
    class Trainer:
        def __init__(self):
            self.models = {"student": [model]}

        @property
        def student(self):
            return self.models["student"][0]

        def __call__(self):
            return self.student

    return Trainer()


def among_layers(model):
    layers = [nnx.Variable(0.0)] * 5000 + [model]
    return lambda: layers[-1]


def among_data(model):
    rows = [[i] for i in range(20_000)] + [[model]]
    return lambda: rows[-1][0]


def in_a_python_module(model):
    module = types.ModuleType("registry")
    module.current_model = model
    return lambda: module.current_model


WAYS = {
    "boxes": lambda model: boxed(model, 50),
    "class": in_a_class,
    "method": in_a_method,
    "layers": among_layers,
    "partial": lambda model: functools.partial(lambda x: x, x=model),
    "python module": in_a_python_module,
    "weak reference": weakref.ref,
}


@pytest.mark.parametrize("way", WAYS)
def test_an_nnx_model_is_found_through_what_the_code_names(way):
    @nnx.jit
    def step(cell, p):
        get = WAYS[way](cell)

        def count():
            get().stats["n"] += 1

        with pytest.raises((ValueError, flax.errors.TraceContextError)):
            statefx.cond(p, count, lambda: None)
        statefx.nnx.when(p, count)

    cell = Cell()
    for p in False, True, False:
        step(cell, p)
    assert cell.stats["n"] == 1


@pytest.mark.parametrize(
    "way", [among_data, lambda model: (x for x in [model] * 9).__next__], ids=["data", "generator"]
)
@pytest.mark.parametrize("around", [nnx.jit, lambda f: f], ids=["jit", "eager"])
def test_a_write_beyond_the_rule_is_refused_and_the_remedy_works(way, around):
    @around
    def step(cell, p):
        get = way(cell)
        with pytest.raises(flax.errors.TraceContextError, match=r"use statefx\.nnx"):
            statefx.when(p, lambda: get().h.set_value(5.0))
        with pytest.raises(flax.errors.TraceContextError, match="Pass the module as an operand"):
            statefx.nnx.when(p, lambda: get().h.set_value(5.0))
        statefx.nnx.when(p, lambda _: get().h.set_value(get().h[...] + 1), cell)

    cell = Cell()
    for p in False, True, False:
        step(cell, jnp.array(p))
    assert cell.h[...] == 1


@pytest.mark.parametrize("size", [2, 300])
def test_a_write_past_the_checks_of_nnx_is_seen_at_any_size(size):
    class Leaf(nnx.Module):
        def __init__(self):
            self.v, self.bare = nnx.Variable(np.float32(1)), jnp.float32(1)

    graph, state = nnx.split(nnx.List([Leaf() for _ in range(size)]))

    @jax.jit
    def run(state, p):
        model = nnx.merge(graph, state, copy=True)
        for leaf in model[0], model[-1]:
            statefx.nnx.when(p, lambda _, leaf=leaf: vars(leaf).update(bare=7.0), model)
        return model[0].bare + model[-1].bare

    assert (run(state, False), run(state, True)) == (2, 14)


@pytest.mark.parametrize("when", [statefx.when, statefx.nnx.when])
@pytest.mark.parametrize("size", [1, 5000])
def test_an_edit_through_an_alias_alone_is_undone_and_refused(when, size):
    cell = Cell()
    stats = cell.stats.get_raw_value()
    stats.update(dict.fromkeys(map(str, range(size)), stats["n"]))
    gc.freeze()
    with pytest.raises(ValueError, match="edits stats, a dict that it closes over"):
        when(jnp.array(False), lambda: stats.update(n=5.0))
    assert cell.stats["n"] == 0


@pytest.mark.parametrize(
    "run",
    [
        lambda edit: statefx.when(jnp.array(False), edit),
        lambda edit: statefx.while_loop(lambda x: x < 0, lambda x: edit() or x, 0),
        lambda edit: statefx.scan(lambda x, _: (x, edit()), 0, length=0),
        lambda edit: hk.transform(lambda: statefx.haiku.when(jnp.array(False), edit)).init(None),
    ],
    ids=["when", "while_loop", "scan", "haiku"],
)
def test_an_array_that_is_replaced_in_a_container_of_nobody_is_put_back(run):
    totals = {"layers": [old := jnp.zeros(2)]}
    with pytest.raises(ValueError, match="a list that it closes over"):
        run(lambda: totals["layers"].__setitem__(0, old + 1))
    assert totals["layers"][0] is old


@pytest.mark.parametrize("when", [statefx.when, statefx.nnx.when])
@pytest.mark.parametrize("edit", [lambda d: d.pop("n"), lambda d: d.update(more=d["n"] + 1)], ids=["remove", "add"])
def test_an_array_that_is_added_or_removed_through_an_alias_is_undone_and_refused(when, edit):
    stats = Cell().stats.get_raw_value()
    stats["last"] = jnp.ones(())
    before = dict(stats)
    with pytest.raises(ValueError, match="edits stats, a dict that it closes over"):
        when(jnp.array(False), lambda: edit(stats))
    assert [(key, id(x)) for key, x in stats.items()] == [(key, id(x)) for key, x in before.items()]


def test_a_closure_may_fill_a_cache_with_concrete_arrays():
    tables = {1: jnp.arange(1)}

    def branch(x):
        with jax.ensure_compile_time_eval():
            tables[2] = jnp.arange(2)
        return x + tables[2]

    assert statefx.when(jnp.array(True), branch, jnp.ones(2)).tolist() == [1, 2]
    assert list(tables) == [1, 2]


def test_a_closure_may_count_log_and_pop_in_python():
    calls, log, keys = {"n": 0}, [], [jnp.zeros(()), jnp.ones(())]

    def branch(x):
        calls["n"] += 1
        log.append(jnp.shape(x))
        return x + keys.pop(0)

    assert statefx.when(jnp.array(True), branch, 2.0) == 2
    assert (calls, log, len(keys)) == ({"n": 1}, [()], 1)


def python_when(p, fun):
    if p:
        fun()


@pytest.mark.parametrize("when", [statefx.when, statefx.nnx.when])
@pytest.mark.parametrize("first", [[], [np.float32(0)]], ids=["empty", "filled"])
@pytest.mark.parametrize("entry", [lambda x: x, lambda x: {"loss": x + 1, 0: None}], ids=["outer", "computed"])
def test_a_tracer_that_is_appended_through_an_alias_is_undone_and_refused(when, first, entry):
    @jax.jit
    def step(p, x):
        history = nnx.Variable(list(first)).get_raw_value()
        with pytest.raises(ValueError, match=r"edits history, a list that it closes over.*Return the new value"):
            when(p, lambda: history.append(entry(x)))
        assert history == first

    step(False, 1.0)


def test_a_tracer_that_is_put_in_an_empty_dict_through_an_alias_is_undone_and_refused():
    stats = nnx.Variable({}).get_raw_value()
    with pytest.raises(ValueError, match="edits stats, a dict that it closes over"):
        statefx.nnx.when(jnp.array(False), lambda: stats.update(n=jnp.sin(1.0)))
    assert not stats


NUMPY_ALIASES = {
    "table": lambda table: lambda: table.fill(1),
    "row": lambda table: lambda row=table[0]: row.fill(1),
    "stats['tables'][0]": lambda table: lambda stats={"tables": (table,)}: stats["tables"][0].fill(1),
    "args[0]": lambda table: functools.partial(np.copyto, table, 1),
}
RUNS = {
    "when": lambda edit: statefx.when(jnp.array(False), edit),
    "nnx": lambda edit: statefx.nnx.when(jnp.array(False), edit),
    "haiku": lambda edit: hk.transform(lambda: statefx.haiku.when(jnp.array(False), edit)).init(None),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("name", NUMPY_ALIASES)
def test_a_numpy_array_that_is_edited_through_an_alias_is_refused_by_name(name, run):
    variable = nnx.Variable(np.zeros((2, 2000)))
    with pytest.raises(ValueError, match="read-only") as caught:
        RUNS[run](NUMPY_ALIASES[name](variable.get_raw_value()))
    (note,) = caught.value.__notes__
    assert f"closes over ({name})" in note and "reach it through that module" in note
    assert not variable.get_raw_value().any() and variable.get_raw_value().flags.writeable


@pytest.mark.parametrize(
    "run",
    [
        lambda table: statefx.while_loop(lambda x: x < 0, lambda x: table.fill(1) or x, 0),
        lambda table: statefx.nnx.while_loop(lambda x: x < 0, lambda x: table.fill(1) or x, 0),
        lambda table: statefx.scan(lambda x, _: (x, table.fill(1)), 0, length=0),
        lambda table: statefx.dispatch(jnp.array(0), lambda w: table.fill(1) or w, jnp.ones(2)),
        lambda table: statefx.when(jnp.array([False, False]), lambda x: table.fill(1) or x, jnp.ones(2)),
    ],
    ids=["while_loop", "nnx", "scan", "dispatch", "mask"],
)
def test_every_form_refuses_an_edit_to_a_numpy_array_that_it_closes_over(run):
    with pytest.raises(ValueError, match=r"closes over \(table\)"):
        run(table := np.zeros(2))
    assert not table.any() and table.flags.writeable


def test_a_view_of_a_numpy_array_that_was_found_is_refused_too():
    variable = nnx.Variable(np.zeros((2, 2)))
    row = variable.get_raw_value()[0]
    with pytest.raises(ValueError, match=r"closes over \(row\)"):
        statefx.nnx.when(jnp.array(False), lambda _: row.fill(1), variable)
    assert not row.any() and row.flags.writeable and variable.get_raw_value().flags.writeable


@pytest.mark.parametrize("taken", [False, True])
def test_an_edit_through_the_module_instead_of_an_alias_equals_python(taken):
    def step(when, p):
        variable = nnx.Variable({"table": np.zeros(2, np.float32), "last": [jnp.float32(0)]})

        def edit():
            variable.get_raw_value()["table"][0] = 1
            variable.get_raw_value()["last"][0] += 2

        when(p, edit)
        return variable.get_raw_value()

    assert_close(jax.jit(step, static_argnums=0)(statefx.nnx.when, taken), step(python_when, taken))


@pytest.mark.parametrize("taken", [False, True])
def test_an_item_of_a_variable_beyond_the_rule_is_carried_once_its_module_is_an_operand(taken):
    """Without the operand nothing can see the write, since NNX does not check its guard for `variable[key] = x`."""

    def step(when, cell, p):
        get = among_data(cell)
        when(p, lambda: get().stats.__setitem__("n", jnp.float32(5)))

    got, want = Cell(), Cell()
    nnx.jit(lambda cell, p: step(lambda p, fun: statefx.nnx.when(p, lambda _: fun(), cell), cell, p))(got, taken)
    step(python_when, want, taken)
    assert_close(nnx.state(got), nnx.state(want))


def test_numpy_arrays_that_a_branch_only_reads_keep_their_flags():
    base = np.ones(4)
    view, fixed = base[:2], np.ones(2)
    fixed.flags.writeable = False
    base_of_early = np.ones(2)
    early = base_of_early[:]
    base_of_early.flags.writeable = False
    lent = np.lib.stride_tricks.as_strided(np.ones(2), (2,), (8,))  # NumPy could not make this writeable again.
    arrays = [view, base, fixed, early, base_of_early, lent, np.broadcast_arrays(np.ones(1), fixed)[0]]
    assert statefx.when(jnp.array(True), lambda x: x + sum(each[0] for each in arrays), 0.0) == 7
    assert [x.flags.writeable for x in arrays[:6]] == [True, True, False, True, False, True]


def test_another_thread_may_fill_buffers_that_a_branch_only_leads_to():
    hits, log, trainer = np.zeros(1), [], types.SimpleNamespace(replay=np.zeros(1))

    def record():
        hits[0] = trainer.replay[0] = 1
        log.append(entry)

    def branch():
        (thread := threading.Thread(target=record)).start()
        thread.join()
        assert trainer.replay.flags.writeable

    entry = jnp.ones(())
    statefx.when(jnp.array(False), branch)
    assert hits[0] == trainer.replay[0] == len(log) == 1


def test_linen_state_that_a_branch_also_closes_over_is_carried():
    class Counter(nn.Module):
        def __call__(self, p):
            stats = self.variables["stats"]
            statefx.linen.when(p, lambda m: m.put_variable("stats", "n", stats["n"] + 1), self)

    run = lambda p: Counter().apply({"stats": {"n": jnp.zeros(())}}, jnp.array(p), mutable=True)[1]["stats"]["n"]
    assert (run(False), run(True)) == (0, 1)


@pytest.mark.parametrize("checkpoints", [None, 2])
@pytest.mark.parametrize("through_alias", [False, True])
def test_an_eager_scan_that_edits_a_dict_of_state_is_undone_and_refused(checkpoints, through_alias):
    cell = Cell()
    stats = cell.stats.get_raw_value()
    find = (lambda: stats) if through_alias else (lambda: cell.stats.get_raw_value())

    def step(carry, _):
        find()["n"] += 1
        return carry, None

    with pytest.raises(ValueError, match="stats"):
        statefx.scan(step, 0.0, length=4, checkpoints=checkpoints)
    assert cell.stats["n"] == 0


def test_a_bound_linen_module_is_found_through_attributes():
    class Counter(nn.Module):
        def __call__(self):
            self.get_variable("stats", "seen")[0] += 1

    @jax.jit
    def run(p):
        far, near = (Counter().bind({"stats": {"seen": [jnp.float32(0)]}}, mutable=True) for _ in range(2))
        get = boxed(far, 50)
        statefx.linen.when(p, lambda _: get()(), near)
        return far.variables["stats"]["seen"][0]

    assert (run(False), run(True)) == (0, 1)


@pytest.mark.parametrize("size", [4, 1 << 19])
def test_a_numpy_array_of_any_size_is_edited_just_if_the_branch_is_taken(size):
    @jax.jit
    def run(p):
        variable = nnx.Variable({"table": np.zeros(size, np.float32)})
        statefx.nnx.when(p, lambda: variable["table"].fill(1))
        return variable["table"][-1]

    assert (run(False), run(True)) == (0, 1)


@pytest.mark.parametrize("taken", [False, True])
def test_a_linen_module_inside_nnx_writes_its_variables(taken):
    def make():
        return nnx.bridge.lazy_init(nnx.bridge.ToNNX(nn.BatchNorm(False, momentum=0.5), rngs=nnx.Rngs(0)), x)

    x, call = jnp.ones((3, 4)), lambda m: m(jnp.ones((3, 4)), mutable=["batch_stats"])
    got, want = make(), make()
    loop = lambda m, p: statefx.nnx.while_loop(lambda i: i < 2 * p, lambda i: (call(m), i + 1)[1], 0)
    nnx.jit(lambda m, p: (statefx.nnx.cond(p, call, lambda _: x, m), loop(m, p)))(got, taken)
    for _ in range(3 * taken):
        call(want)
    assert_close(got.mean[...], want.mean[...])
