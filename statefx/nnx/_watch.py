"""Notices the changes to NNX objects that no store carries.

NNX guards an assignment to a module or a Variable, but not an edit to a dict or a list in one.
"""

import contextlib
import gc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flax import nnx

from statefx._objects import containers, host_arrays
from statefx._objects.search import Search
from statefx._objects.snapshot import Snapshot
from statefx._state import purity
from statefx._state.store import Store, Updates
from statefx.nnx import _compat as nnx_private
from statefx.nnx import _model


def held(candidates: Sequence[Any]) -> list[Any]:
    """Those of some containers that are in any module or Variable.

    Nothing leads from a container to its holder, so this scans the heap. It runs only once one has been edited.
    """
    alive = gc.get_objects()
    objects = containers.of_kinds(
        alive, {kind for kind in set(map(type, alive)) if issubclass(kind, nnx_private.KINDS)}
    )
    del alive  # It holds this frame's own variables.
    search = Search(dict(enumerate(filter(nnx_private.is_complete, objects))), nnx_private.LAYOUTS)
    snapshot = Snapshot(search, nnx_private.is_object)
    return [each for each in candidates if search.has_found(each) and snapshot.is_state(each)]


class Aliases:
    """The containers that a branch reaches without their module, as after `stats = model.stats`."""

    def __init__(self, search: Search) -> None:
        assert search.approach is not None
        self._approach = search.approach
        outside = list(itertools.filterfalse(search.has_found, search.approach.editable()))
        groups = {layout: [x for x in outside if search.layout(type(x)) is layout] for layout in _EDITABLE}
        self._noted = [(layout, group, layout.read(group)) for layout, group in groups.items() if group]
        self._users_own: set[int] = set()

    def undo(self) -> list[Any]:
        """Puts back what those that are state held, and returns them."""
        edited = {
            id(group[i]): (layout, group[i], then.items(i))
            for layout, group, then in self._noted
            for i in then.differences(layout.read(group))
            if id(group[i]) not in self._users_own
        }
        # The scan is slow, and every call of a Haiku module would ask for one.
        skipped = [name for framework in purity.loaded() for name in framework.bookkeeping]
        suspects = [x for _, x, _ in edited.values() if self._approach.trail(x)[-1].key not in skipped]
        state = held(suspects) if suspects else []
        for layout, container, items in map(edited.pop, map(id, state)):
            assert layout.write is not None
            layout.write(container, items)
        self._users_own.update(edited)
        return state

    def check(self) -> None:
        for container in self.undo():
            raise ValueError(
                f"A branch edits {self._approach.trail(container)[-1].key}, a {type(container).__name__} in an NNX "
                "module or Variable that the branch does not refer to, so the edit cannot be carried. Reach it "
                "through its module, in statefx.nnx.cond, switch, when or while_loop."
            )


_EDITABLE = containers.DICT, containers.SEQUENCE


class _Watch(Store):
    """Reports and undoes any change. The objects stay locked, so NNX refuses most changes itself."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        search = _model.find(roots)
        self._snapshot = Snapshot(search, nnx_private.is_object, nnx_private.is_object, nnx_private.is_data)
        self._aliases = Aliases(search)

    @contextlib.contextmanager
    def branch(self) -> Iterator[Updates]:
        updates = Updates()
        with host_arrays.read_only(self._snapshot, None):
            yield updates
        self._aliases.check()
        for change in self._snapshot.undo():
            if not nnx_private.is_bookkeeping(change.key):
                updates.written[
                    nnx_private.label(self._snapshot.search.name(change.owner), change.owner, change.key)
                ] = None

    def abort(self) -> None:
        self._snapshot.undo()
        self._aliases.undo()


OBJECTS = purity.Objects((nnx.Pytree, nnx.Variable), nnx.State, _Watch, held)
