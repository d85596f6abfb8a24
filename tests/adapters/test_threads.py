"""Another thread's write to an NNX model is never undone or blamed on a branch."""

import concurrent.futures
import copy
import pickle
import threading
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close

import statefx
from statefx._state import junction

X = jnp.ones(2)


class Net(nnx.Module):
    def __init__(self):
        self.linear, self.table = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Variable(np.ones(2, np.float32))
        self.steps, self.calls, self.bare = nnx.Variable(jnp.int32(0)), nnx.Variable(jnp.int32(0)), jnp.int32(0)

    def __call__(self, x):
        return self.linear(x) * self.table[...]


def train(net):
    net.steps[...] += 1
    net.bare += 1


def in_another_thread(fun, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(fun, *args).result(timeout=60)


WRITERS = {
    "plain": train,
    "jit": lambda net: nnx.jit(train)(net),
    "conditional": lambda net: statefx.nnx.when(jnp.array(True), train, net),
}
FORMS = {
    "core": lambda fun: statefx.cond(jnp.array(False), fun, lambda x: x, X),
    "core loop": lambda fun: statefx.while_loop(lambda x: x[0] > 9, fun, X),
    "scan": lambda fun: statefx.scan(lambda x, _: (fun(x), None), X, length=0),
    "nnx": lambda fun: statefx.nnx.cond(jnp.array(False), lambda x: x, fun, X),
    "nnx loop": lambda fun: statefx.nnx.while_loop(lambda x: x[0] > 9, fun, X),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_while_a_branch_reads_is_kept(writer, form):
    net, writes = Net(), []

    def branch(x):
        writes.append(in_another_thread(WRITERS[writer], net))
        return net(x)

    FORMS[form](branch)
    assert net.steps[...] == net.bare == len(writes) > 0


@pytest.mark.parametrize("taken", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_each_thread_keeps_its_own_writes(taken, fails):
    net = Net()

    def branch():
        in_another_thread(lambda: net.calls.set_value(jnp.int32(10)))
        net.calls[...] += 1
        in_another_thread(train, net)
        if fails:
            raise KeyError

    try:
        statefx.nnx.when(jnp.array(taken), branch)
    except KeyError:
        taken = False
    assert (net.steps[...], net.bare, net.calls[...]) == (1, 1, 10 + taken)


def test_a_write_during_one_branch_outlasts_the_next():
    net = Net()

    def first():
        in_another_thread(train, net)
        net.bare += 10

    statefx.nnx.switch(jnp.int32(1), [first, lambda: None, lambda: None])
    assert net.bare == 1


def test_a_write_to_the_same_variable_after_the_branch_is_kept(monkeypatch):
    net, join = Net(), junction.join
    overwrite = lambda: in_another_thread(lambda: net.calls.set_value(jnp.int32(10)))

    statefx.nnx.when(jnp.array(False), lambda: (net.calls.set_value(jnp.int32(1)), overwrite()))
    assert net.calls[...] == 10

    net.calls[...] = 0
    monkeypatch.setattr(junction, "join", lambda *args, **options: (join(*args, **options), overwrite())[0])
    statefx.nnx.when(jnp.array(False), lambda: net.calls.set_value(jnp.int32(1)))
    assert net.calls[...] == 10


def test_two_branches_that_write_one_variable_at_once_leave_no_tracer_in_it():
    net = Net()

    def branch():
        net.calls[...] += 1
        with pytest.raises(RuntimeError, match=r"Two threads write net\.calls"):
            in_another_thread(statefx.nnx.when, True, lambda: net.calls.set_value(jnp.int32(5)))

    statefx.nnx.when(jnp.array(True), branch)
    assert net.calls[...] == 1


@pytest.mark.parametrize("cond", [statefx.cond, statefx.nnx.cond])
def test_threads_trace_calls_of_one_model_at_the_same_time(cond):
    net, both_inside = Net(), threading.Barrier(2, timeout=60)
    table = net.table.get_raw_value()

    def branch(x):
        both_inside.wait()
        return net(x)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda p: cond(jnp.array(p), branch, lambda x: x, X), [True, False]))
    assert_close(results, [net(X), X])
    assert net.table.get_raw_value() is table and table.flags.writeable
    train(net)


def test_a_model_that_has_met_a_conditional_copies_and_pickles_as_before():
    variable = nnx.Variable(jnp.int32(0))
    statefx.nnx.when(jnp.array(True), lambda: variable.set_value(jnp.int32(1)))
    assert b"statefx" not in pickle.dumps(variable)
    for twin in copy.copy(variable), nnx.clone(variable), pickle.loads(pickle.dumps(variable)):
        statefx.nnx.when(jnp.array(True), lambda twin=twin: twin.set_value(twin[...] + variable[...]))
        assert (twin[...], variable[...]) == (2, 1)


class Layers(nn.Module):
    meet: Callable

    def setup(self):
        self.dense = nn.Dense(2)

    def __call__(self, x, form):
        def branch(x):
            self.meet()
            return self.dense(x)

        if form == "core":
            return statefx.when(jnp.array(True), branch, x)
        return statefx.linen.when(jnp.array(True), lambda _, x: branch(x), self, x)


@pytest.mark.parametrize("form", ["core", "linen"])
@pytest.mark.parametrize("is_bound", [False, True])
def test_threads_call_one_linen_model_and_leave_no_hook_on_it(is_bound, form):
    variables = Layers(lambda: None).init(jax.random.key(0), X, "linen")
    inside, may_leave = ([threading.Event(), threading.Event()] for _ in range(2))
    turns = iter(range(2))

    def meet():
        if (turn := next(turns, None)) is not None:
            inside[turn].set()
            assert may_leave[turn].wait(60)

    model = Layers(meet)
    bound = model.bind(variables)
    want = bound.dense(X)
    call = (lambda: bound(X, form)) if is_bound else (lambda: model.apply(variables, X, form))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        futures = []
        for turn in 0, 1:
            futures.append(pool.submit(call))
            assert inside[turn].wait(60)
        for turn in 0, 1:  # The first to enter leaves first, which nested calls in one thread never do.
            may_leave[turn].set()
            assert_close(futures[turn].result(60), want)
    assert_close(call(), want)
    assert "sow" not in vars(bound) and not {"variable", "reserve"} & set(vars(bound.scope))
