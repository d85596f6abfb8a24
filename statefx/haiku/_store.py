"""How to read, roll back and write the state of a Haiku transform."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import haiku as hk
import jax

from statefx._jaxpr import jaxprs
from statefx._state import ledger, streams
from statefx._state.store import MISSING, Changes, Key, Outcome, Store
from statefx.haiku import _compat as frame

_RNG = "rng", None
_FRESH = 2**32 - 1  # No split reaches this index, so folding it in starts a stream of its own.


class HaikuStore(Store):
    def __init__(self, function: str) -> None:
        if not frame.inside_transform():
            raise ValueError(
                f"statefx.haiku.{function} must be called inside hk.transform or hk.transform_with_state. "
                f"Outside one, call statefx.{function}."
            )
        self.start, self.names = frame.Snapshot(), frame.Names()
        self.before: frame.Snapshot | None = self.start  # None once a branch has added to the frame.
        self.depth = len(frame.module_stack())
        self.context = frame.current_context()
        self.claims: dict[tuple[str, int], frame.Names] = {}

    @contextlib.contextmanager
    def branch(self) -> Iterator[Changes]:
        before = self.before or frame.Snapshot()
        changes, declared = Changes(), set()

        def creator(create: Callable[..., Any], shape: Any, dtype: Any, init: Any, context: Any) -> Any:
            declared.add(context.full_name)
            return create(shape, dtype, init)

        share = functools.partial(self._share_names, collections.Counter())
        with frame.enter_trace(), hk.intercept_methods(share), hk.custom_creator(creator, params=False, state=True):
            yield changes
        initialising, (params, state, rng) = hk.running_init(), before.restore()
        changes.created = {("params", name): value for name, value in params.items()}
        for name, (old, pair) in state.items():
            if old is ledger.ABSENT and (initialising or "/".join(name) in declared):
                changes.created["state", name] = pair.initial
                if pair.current is pair.initial:
                    continue
            changes.written["state", name] = pair.current
        if rng is not None:
            (changes.created if initialising else changes.written)[_RNG] = rng
        self.before = None if changes.created else before

    def _share_names(self, uses: Any, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        """Gives a module the name that the same explicit name got in an earlier branch."""
        own_scope = len(frame.module_stack()) == self.depth + 1 if context.method_name == "__init__" else False
        name = own_scope and frame.current_context() is self.context and _explicit_name(context, args, kwargs)
        if not name:
            return call(*args, **kwargs)
        uses[name] += 1
        now = frame.Names(depth=2)
        then = self.claims.setdefault((name, uses[name]), now)
        if then is now:
            return call(*args, **kwargs)
        then.restore(depth=2)
        try:
            return call(*args, **kwargs)
        finally:
            now.restore(depth=2)

    def abort(self) -> None:
        self.start.restore()
        self.names.restore()

    def read(self, key: Key) -> Any:
        return hk.maybe_get_rng_sequence_state() if key == _RNG else frame.get_state(key[1], MISSING)

    def write(self, key: Key, value: Any) -> None:
        kind, name = key
        if key == _RNG:
            frame.set_rng(value)
        else:
            (frame.set_param if kind == "params" else frame.set_state)(name, value)

    def label(self, key: Key) -> str:
        return "the random stream" if key == _RNG else "/".join(key[1])

    def named_values(self) -> Iterator[tuple[str, Any]]:
        yield from (("/".join(name), value) for name, value in frame.all_params())
        yield from (("/".join(name), pair.current) for name, pair in frame.all_state())
        yield self.label(_RNG), self.read(_RNG)

    def reconcile(self, key: Key, types: Sequence[Any]) -> Callable[[Any], Any] | None:
        if key != _RNG:
            return None
        return functools.partial(frame.with_reserve, count=max(len(reserved) for _, reserved in types))

    def settle(self, key: Key, value: Any, index: Any, outcomes: Callable[[], list[Outcome] | None]) -> Any:
        if key != _RNG:
            return value
        before = self.read(_RNG)
        if not value[1] and (known := outcomes()):
            # All branches walk one chain of splits, so the longest walk is past every draw.
            shared = max(known, key=_splits).value()
        else:
            shared = frame.with_reserve((jax.random.fold_in(before[0], _FRESH), ()), len(value[1]))
        return jax.tree.map(functools.partial(streams.keep_shared, index, before[:1]), value, shared)


def _splits(outcome: Outcome) -> int:
    return sum(eqn.primitive.name == "random_split" for eqn in jaxprs.walk(outcome.jaxpr))


def _explicit_name(context: Any, args: Any, kwargs: Any) -> str | None:
    """The name that the caller gave a constructor. A class's own default does not count."""
    name = kwargs.get("name")
    if name is None and args:
        with contextlib.suppress(TypeError):
            name = inspect.signature(context.orig_class).bind_partial(*args).arguments.get("name")
    return name if isinstance(name, str) and not frame.is_named_by_haiku(context.module, name) else None
