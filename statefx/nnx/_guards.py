"""Lets a branch write to NNX objects, and tells its writes from those of other threads.

Each module and Variable has a `TraceState`, called its guard here, which holds the JAX trace that created the object.
NNX checks it before an assignment, and raises `TraceContextError` in any other trace. A branch is a trace of its own,
and NNX has no public way to admit one. So statefx gives each object that it finds a `_Guard`. That behaves as NNX's
does, except on a thread that is tracing a branch: there a listener saves the object's old contents and admits the
write. The guard also records which thread checked it last, which is how a write by another thread is recognised.
"""

import contextlib
import itertools
import operator
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax.errors
import jax
from flax.nnx import tracers

from statefx._objects.containers import Items
from statefx._objects.search import Search
from statefx.nnx import _compat as nnx_private

Trace = object  # JAX's opaque token for one.
Listener = Callable[[int, Trace], Trace]  # Maps an object's `id` and trace to the trace that NNX is to check against.


class _Listeners(threading.local):
    stack: tuple[Listener, ...] = ()


_listeners = _Listeners()
_clock = itertools.count()


class _Guard(tracers.TraceState):
    home: Trace  # The trace that the object belongs to.
    owner: int  # The object's identity.
    checks: Mapping[int, int] = types.MappingProxyType({})  # The time of each thread's last check, by thread id.

    @property
    def _jax_trace(self) -> Trace:  # type: ignore[override]
        trace = self.home
        for listener in _listeners.stack:
            trace = listener(self.owner, trace)
        self.checks = {**self.checks, threading.get_ident(): next(_clock)}
        return trace

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tracers.TraceState, ()  # A pickled model loads without statefx.


def install(search: Search) -> None:
    """Gives the modules and Variables that were found a guard that can be listened to, if they have none yet."""
    variables = search.found(nnx_private.VARIABLE)
    nodes = search.found(nnx_private.NODE)
    _install(variables, variables)
    _install(nodes, list(map(operator.methodcaller("get", nnx_private.STATE), map(vars, nodes))))


def _install(owners: Sequence[Any], holders: Sequence[Any]) -> None:
    for owner, holder in zip(owners, holders):
        if holder is None:  # A module that is being built or unpickled has no guard yet.
            continue
        old = holder._trace_state
        if type(old) is not _Guard or old.owner != id(owner):  # `copy.copy` shares the guard of the original.
            guard = object.__new__(_Guard)
            guard.home, guard.owner = old.home if type(old) is _Guard else old._jax_trace, id(owner)
            object.__setattr__(holder, "_trace_state", guard)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    outer = _listeners.stack
    _listeners.stack = (*outer, listener)
    try:
        yield
    finally:
        _listeners.stack = outer


def is_writable(value: object) -> bool:
    """Whether a module or a Variable may be changed in the current trace."""
    return _guard_of(value).is_valid()


def _guard_of(value: Any) -> Any:
    holder = value if nnx_private.is_variable(value) else vars(value).get(nnx_private.STATE)
    return getattr(holder, "_trace_state", None)


class _Checks(NamedTuple):
    """When this thread, and any other, last checked a guard. -1 stands for never."""

    own: int
    others: int


def _last_checks(value: Any) -> _Checks:
    checks = dict(getattr(_guard_of(value), "checks", {}))
    return _Checks(checks.pop(threading.get_ident(), -1), max(checks.values(), default=-1))


class Writes:
    """Which of the objects that a search has found this thread changes, and what they held just before."""

    def __init__(self, search: Search) -> None:
        install(search)
        self._search, self._trace, self._start = search, tracers.current_jax_trace(), next(_clock)
        self._before: dict[int, Items] = {}  # By the identity of an object whose guard this thread has checked.
        self._metadata: dict[int, dict[str, Any]] = {}
        variables = search.found(nnx_private.VARIABLE)
        # NNX never checks the guard of a Variable that holds a Ref.
        is_ref = map(operator.itemgetter("ref"), map(operator.attrgetter(nnx_private.METADATA), variables))
        self._unguarded = list(itertools.compress(variables, is_ref))
        self._branch: Trace = None
        self.in_branch = False

    @contextlib.contextmanager
    def recording(self, *, allow: bool) -> Iterator[None]:
        """Surrounds a branch. With `allow`, it may change whatever could be changed outside it."""
        self._branch = tracers.current_jax_trace()

        def on_check(identity: int, trace: Trace) -> Trace:
            if (value := self._search.get(identity)) is None:
                return trace
            if identity not in self._before:
                checks = _last_checks(value)
                if checks.others > checks.own and self._has_tracer(value):
                    raise RuntimeError(
                        f"Two threads write {self._search.name(value)} in a branch at the same time. Put a lock around "
                        "the calls, or give each thread a model of its own with nnx.clone."
                    )
                self._before[identity] = self._search.items(value)
                if nnx_private.is_variable(value):
                    self._metadata[identity] = value.get_metadata()
            return self._branch if allow and trace == self._trace else trace

        self._before = {}
        self._metadata = {id(variable): variable.get_metadata() for variable in self._unguarded}
        self.in_branch = True
        try:
            with listening(on_check):
                yield
        finally:
            self.in_branch = False

    def is_writable_outside(self, owner: Any) -> bool:
        """Whether an object may be changed just outside the branch."""
        return _guard_of(owner).jax_trace == self._trace

    def rollback_target(self, owner: Any, noted: Items) -> Items | None:
        """The contents to restore in an object that has changed, or None if another thread made the change.

        `noted` is what the object held at the time of the search.
        """
        if id(owner) in self._before:
            if self._was_refilled(self._before[id(owner)], noted):  # That came before the first check.
                return noted
            # A tracer must not outlive its branch, whichever thread wrote last.
            is_theirs = self.last_writer_is_other_thread(owner) and not self._has_tracer(owner)
            return None if is_theirs else self._before[id(owner)]
        if nnx_private.is_variable(owner):  # NNX checks every assignment to a Variable, and this thread made none.
            return None
        if vars(owner).get(nnx_private.STATE) is not noted.get(nnx_private.STATE):
            return noted if self._was_refilled(vars(owner), noted) else None
        # NNX does not check `del module.x` either, so the branch is blamed unless another thread has written.
        return None if _last_checks(owner).others > self._start else noted

    def _was_refilled(self, contents: Items, noted: Items) -> bool:
        """Whether a transform in this branch has refilled a module.

        When `nnx.jit` or `nnx.cond` returns, it does so with no check, and gives it a guard for the caller's trace.
        """
        state = contents.get(nnx_private.STATE)
        guard = getattr(state, "_trace_state", None)
        home = guard.home if type(guard) is _Guard else getattr(guard, "jax_trace", None)
        return state is not noted.get(nnx_private.STATE) and home == self._branch != self._trace

    def _has_tracer(self, owner: object) -> bool:
        leaves = jax.tree.leaves(list(self._search.items(owner).values()), nnx_private.is_object)
        return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)

    def last_writer_is_other_thread(self, owner: object) -> bool:
        """Whether another thread has checked an object's guard since the search, and since this thread last did."""
        checks = _last_checks(owner)
        return checks.others > max(checks.own, self._start)

    def undo_metadata(self) -> list[Any]:
        """Puts back the metadata of the Variables in which this thread has changed it, and returns them."""
        changed = []
        for identity, old in self._metadata.items():
            variable = self._search.get(identity)
            new = variable.get_metadata()
            if new.keys() != old.keys() or not all(new[k] is x or (new[k] == x) is True for k, x in old.items()):
                object.__setattr__(variable, nnx_private.METADATA, old)
                changed.append(variable)
        self._metadata = {}
        return changed


@contextlib.contextmanager
def with_remedy(remedy: str) -> Iterator[None]:
    """Adds a remedy to the error with which NNX refuses a write, unless a conditional further in has added one."""
    try:
        yield
    except flax.errors.TraceContextError as error:
        if "statefx" not in str(error):
            error.args = (f"{error}. {remedy}",)
        raise
