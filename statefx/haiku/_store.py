"""How to read, roll back and write the state of a Haiku transform."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import haiku as hk
import jax
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from statefx._compat.jax_core import PyTree
from statefx._jaxpr import jaxprs, table
from statefx._objects import nested, snapshot
from statefx._objects.missing import MISSING
from statefx._objects.nested import NestedDicts
from statefx._state import streams
from statefx._state.store import Draws, Key, Store, Updates
from statefx.haiku import _compat as haiku_private

_STREAM = "rng", None
_FRESH = 2**32 - 1  # No split reaches this index, so folding it in starts a stream of its own.


def running_store() -> "HaikuStore | None":
    return HaikuStore("cond") if haiku_private.inside_transform() else None


class HaikuStore(Store):
    """A key is `("params", name)`, `("state", name)` or `_STREAM`."""

    adapter = "statefx.haiku"

    def __init__(self, function: str) -> None:
        if not haiku_private.inside_transform():
            raise ValueError(
                f"statefx.haiku.{function} must be called inside hk.transform or hk.transform_with_state. "
                f"Outside one, call statefx.{function}."
            )
        self._initialising = hk.running_init()
        self.params = NestedDicts(haiku_private.param_dicts() if self._initialising else {})
        self.state = NestedDicts(haiku_private.state_dicts())
        self._first_stream = hk.maybe_get_rng_sequence_state()
        self._stream_after_loop: Any = None  # At init only.
        self._naming = _Naming()
        self._restore_first_names = self._naming.bookmark()

    @contextlib.contextmanager
    def branch(self) -> Iterator[Updates]:
        updates, stream = Updates(), self.read(_STREAM)
        declared: set[str] = set()
        # Haiku keeps the very object that an initialiser gives as the initial value, and the branch may edit it.
        unedited: dict[int, tuple[Any, Any]] = {}
        trace = get_opaque_trace_state()

        def creator(create: Callable[..., Any], shape: Any, dtype: DTypeLike, init: PyTree, context: Any) -> Any:
            declared.add(context.full_name)
            value = create(shape, dtype, init)
            if get_opaque_trace_state() == trace:  # Another trace's value must not outlive it.
                unedited[id(value)] = value, snapshot.copy_if_mutable(value)
            return value

        with (
            self.params.branch(self.copying),
            self.state.branch(self.copying),
            haiku_private.enter_trace(),
            self._naming.branch() as unnamed,
            hk.custom_creator(creator, params=False, state=True),
        ):
            yield updates

        updates.created = {("params", name): new for name, (old, new) in self.params.undo().items() if old is MISSING}
        for name, (old, pair) in self.state.undo().items():
            if old is MISSING and (self._initialising or nested.label(name) in declared):
                _, initial = unedited.get(id(pair.initial), (None, pair.initial))
                updates.created["state", name] = initial
                if pair.current is initial:
                    continue
            if old is MISSING or pair.current is not old.current:
                updates.written["state", name] = pair.current
        if updates.created:
            self.params.keep_additions()
            self.state.keep_additions()
        if self._initialising:
            prefixes = [f"{module}/" for _, (module, _) in updates.created]
            updates.new_layers = [name for name in unnamed if any(p.startswith(f"{name}/") for p in prefixes)]
        if list(map(id, jax.tree.leaves(self.read(_STREAM)))) != list(map(id, jax.tree.leaves(stream))):
            # At init every branch's draws count, so that the parameters after it do not depend on the predicate.
            always = self._initialising and self._stream_after_loop is None
            (updates.created if always else updates.written)[_STREAM] = self.read(_STREAM)
            haiku_private.set_rng(stream)

    def read(self, key: Key) -> PyTree:
        return hk.maybe_get_rng_sequence_state() if key == _STREAM else haiku_private.get_state(key[1], MISSING)

    def write(self, key: Key, value: PyTree) -> None:
        kind, name = key
        if key == _STREAM:
            haiku_private.set_rng(value)
        elif kind == "params":
            haiku_private.set_param(name, value)
        else:
            haiku_private.set_state(name, self.state.merged(self.read(key), value))

    def label(self, key: Key) -> str:
        return "the random stream" if key == _STREAM else nested.label(key[1])

    def finish(self) -> None:
        if self._stream_after_loop is not None:
            haiku_private.set_rng(self._stream_after_loop)

    def abort(self) -> None:
        self.params.rewind()
        self.state.rewind()
        self._restore_first_names()
        if self._first_stream is not None:
            haiku_private.set_rng(self._first_stream)

    def named_values(self) -> Iterator[tuple[str, PyTree]]:
        yield from ((nested.label(name), value) for name, value in nested.leaves(haiku_private.param_dicts()))
        yield from ((nested.label(name), pair.current) for name, pair in nested.leaves(haiku_private.state_dicts()))
        yield self.label(_STREAM), self.read(_STREAM)

    def holds(self, container: object) -> bool:
        return self.state.holds(container) or super().holds(container)

    def padding(self, key: Key, types: Sequence[Any]) -> Callable[[Any], Any] | None:
        if key != _STREAM:
            return None
        return functools.partial(haiku_private.with_reserve, count=max(len(reserved) for _, reserved in types))

    def is_stream(self, key: Key) -> bool:
        return key == _STREAM

    def keep_shared(self, key: Key, stream: Any, index: Any, draws: Sequence[Draws]) -> Any:
        (root, _), (_, reserved) = self.read(_STREAM), stream
        if draws and not reserved:
            # All branches walk one chain of splits, so the longest walk is past every draw.
            shared = max(draws, key=_splits).stream_after()
        else:
            shared = haiku_private.with_reserve((jax.random.fold_in(root, _FRESH), ()), len(reserved))
        return jax.tree.map(functools.partial(streams.keep_shared, index, [root]), stream, shared)

    def bookmark(self) -> Callable[[], None]:
        return self._naming.bookmark()

    def begin_trips(self) -> bool:
        if self._initialising and (stream := self.read(_STREAM)) is not None:
            # The trips draw from a stream of their own, so that later parameters do not depend on their number.
            self._stream_after_loop = stream
            haiku_private.set_rng((jax.random.fold_in(stream[0], _FRESH), ()))
        return False


class _Naming:
    """Names modules as if the branches ran in order, except that an explicit name means one module in all of them."""

    def __init__(self) -> None:
        self._depth, self._context = len(haiku_private.module_stack()), haiku_private.current_context()
        # The key is an explicit name and which use of it in a branch this is. The value has the names taken before it.
        self._claims: dict[tuple[str, int], haiku_private.Names] = {}

    def bookmark(self) -> Callable[[], None]:
        names, claims = haiku_private.Names(), dict(self._claims)

        def restore() -> None:
            names.restore()
            self._claims = dict(claims)

        return restore

    @contextlib.contextmanager
    def branch(self) -> Iterator[list[str]]:
        """Gives the full names of the modules that the branch builds without naming them."""
        uses: collections.Counter[str] = collections.Counter()
        unnamed: list[str] = []

        def on_method(
            call: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object], context: Any
        ) -> Any:
            if not self._builds_in_own_scope(context):
                return call(*args, **kwargs)
            if (name := _explicit_name(context, args, kwargs)) is None:
                call(*args, **kwargs)
                unnamed.append(context.module.module_name)
                return None
            uses[name] += 1
            now = haiku_private.Names(depth=2)
            then = self._claims.setdefault((name, uses[name]), now)
            if then is now:
                return call(*args, **kwargs)
            then.restore(depth=2)
            try:
                return call(*args, **kwargs)
            finally:
                now.restore(depth=2)

        with hk.intercept_methods(on_method):
            yield unnamed

    def _builds_in_own_scope(self, context: Any) -> bool:
        if context.method_name != "__init__" or haiku_private.current_context() is not self._context:
            return False
        return len(haiku_private.module_stack()) == self._depth + 1


def _splits(draws: Draws) -> int:
    return sum(table.kind(eqn) is table.Kind.RANDOM for eqn in jaxprs.walk(draws.jaxpr))


def _explicit_name(context: Any, args: Any, kwargs: Any) -> str | None:
    """The name that the caller gave a constructor. A class's own default does not count."""
    name = kwargs.get("name")
    if name is None and args:
        with contextlib.suppress(TypeError):
            name = inspect.signature(context.orig_class).bind_partial(*args).arguments.get("name")
    return name if isinstance(name, str) and not haiku_private.is_named_by_haiku(context.module, name) else None
