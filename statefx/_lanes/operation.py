"""What conditionals, loops and `dispatch` have in common: code for one lane, and the `vmap`s around it."""

import contextlib
import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import jax
from jax.extend.core import Primitive, Var

from statefx._compat import jax_core, jax_rules, jax_settings
from statefx._compat.jax_core import Atom, Aval, Eqn, Jaxpr
from statefx._cost.call_sites import CallSite
from statefx._jaxpr import analysis, arrays, interpreter
from statefx._mesh import collectives, local_code

T = TypeVar("T")

# Names the vmaps that lowering adds, so that rules can tell them from the user's.
LANES = "statefx_lanes"

Axes = Sequence[int | None]  # For each value, where a `vmap` has its lanes. None if they share it.

# How a derivative rule makes one operation from another. Those from "trip" on are the parts of a loop's gradient.
Step = Literal["tangent", "backward", "trip", "record", "sum", "advance", "split", "log", "undo"]

# Computes an operation's results in plain JAX, from the operation, its index and its operands.
Emitter = Callable[[Any, jax.Array, Sequence[jax.Array]], list[jax.Array]]


class Level(NamedTuple):
    """One `vmap` that batches the index. An output with no axis is summed over the lanes."""

    size: int
    in_axes: tuple[int | None, ...]
    out_axes: tuple[int | None, ...]
    mesh_axis: Any = None  # The explicit mesh axes that split the lanes between devices.
    name: Hashable | None = None  # The `axis_name` of the `vmap`.
    mesh: Any = None  # That of `mesh_axis`.

    @property
    def in_mapped(self) -> list[bool]:
        return [axis is not None for axis in self.in_axes]

    @property
    def out_mapped(self) -> list[bool]:
        return [axis is not None for axis in self.out_axes]


class Nesting(enum.Enum):
    """Whether an operation lies in the code of another that has lanes. The outer one fills this in as it is lowered."""

    NONE = enum.auto()
    ONCE = enum.auto()
    COPIED = enum.auto()  # The outer code is emitted several times, so copies made here would multiply.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation:
    """The parameters of a primitive that keeps its code as written for one lane, whatever batches it.

    A *lane* is one element of a `vmap` that batches the predicate. `lax.cond` becomes a select under such a `vmap`;
    here the batching rule only records a `Level`, and lowering decides how the lanes run.

    The primitive's first argument, the index, has one scalar for each lane: the branch to take, or whether to loop.
    Its axes are the levels, in order. The other arguments are the operands.
    """

    primitive: ClassVar[Primitive]
    kind: ClassVar[str]  # Names it in keys and in profiles, unless the user has.
    bodies_field: ClassVar[str]  # The field that holds its jaxpr, or a tuple of them.
    words: ClassVar[tuple[str, str]]  # For errors: what users call its code, and its index.

    site: CallSite
    steps: tuple[Step, ...] = ()  # Those by which derivative rules made it from the user's call.
    lanes: tuple[Level, ...] = ()  # Outermost first.
    nesting: Nesting = Nesting.NONE
    outer_axes: tuple[Hashable, ...] = ()  # The mesh axes along which an outer operation gives devices their own work.
    expert_axes: tuple[Hashable, ...] = ()  # The explicit or automatic mesh axes that split the experts of a dispatch.

    def __init_subclass__(cls, primitive: str) -> None:
        cls.primitive = Primitive(primitive)
        cls.primitive.multiple_results = True
        cls.primitive.def_effectful_abstract_eval(lambda *_, **params: cls(**params).checked_types())
        jax_rules.register_hijax(cls.primitive, cls.bodies_field)
        _BY_PRIMITIVE[cls.primitive] = cls

    # Its code and its types.

    @property
    def bodies(self) -> list[Jaxpr]:
        return jax.tree.leaves(getattr(self, self.bodies_field))

    @property
    def in_avals(self) -> list[Aval]:
        """The types of one lane's operands."""
        return self.bodies[0].in_avals

    @property
    def out_avals(self) -> list[Aval]:
        """The types of one lane's results."""
        raise NotImplementedError

    @property
    def lane_count(self) -> int:
        return math.prod(level.size for level in self.lanes)

    @property
    def has_symbolic_lanes(self) -> bool:
        """Whether an export leaves the number of lanes open."""
        return not isinstance(self.lane_count, int)

    @property
    def role(self) -> str:
        """Its name in reports and saved plans: "forward", or its steps, as in "backward.tangent"."""
        return ".".join(self.steps) or "forward"

    @property
    def has_sums(self) -> bool:
        return not all(mapped for level in self.lanes for mapped in level.out_mapped)

    @property
    def is_nested(self) -> bool:
        return self.nesting is not Nesting.NONE

    def in_avals_for(self, operands: Sequence[Any]) -> list[Aval]:
        """The types of one lane's operands in other code. With no lanes, that may take arrays of other shapes."""
        given = self.in_avals if self.lanes else map(jax.typeof, operands)
        return [own if own.shape == aval.shape else aval for own, aval in zip(self.in_avals, given)]

    def operand_avals(self) -> list[Aval]:
        return self._with_lanes(self.in_avals, [level.in_axes for level in self.lanes])

    def result_avals(self) -> list[Aval]:
        return self._with_lanes(self.out_avals, [level.out_axes for level in self.lanes])

    def _with_lanes(self, avals: list[Aval], axes: list[tuple[int | None, ...]]) -> list[Aval]:
        for level, positions in zip(self.lanes[::-1], axes[::-1]):
            avals = [arrays.with_lanes(a, level.size, i, level.mesh_axis, level.mesh) for a, i in zip(avals, positions)]
        return avals

    @property
    def own_axes(self) -> tuple[Hashable, ...]:
        """The mesh axes along which the operation itself moves lanes."""
        return ()

    def effects(self) -> set[Any]:
        return jax_core.caller_effects(self.bodies)

    def checked_types(self) -> tuple[list[Aval], set[Any]]:
        """Raises if only some devices or lanes would reach a collective.

        Every binding of the primitive asks, so this also sees what a derivative rule adds after the user's call.
        """
        code, index = self.words
        what = f"The derivative of {code.lower()}" if self.steps else code
        names = [level.name for level in self.lanes if level.name is not None]
        for body in self.bodies:
            collectives.refuse_between_devices(body, self.site.differs_along, f"{what} at {self.site.source}", index)
            collectives.refuse_between_lanes(body, names, f"{what} at {self.site.source}", index)
        return self.result_avals(), self.effects()

    def hazard(self) -> str | None:
        """Why its code must not run on a lane that has not asked for it."""
        return next(filter(None, map(analysis.hazard, self.bodies)), None)

    def obstacle_to_step(self) -> str | None:
        """Why a device with no live lane cannot run its code along with the others, or None if it can."""
        return self.hazard()

    def calls_out(self) -> bool:
        return any(map(analysis.calls_out, self.bodies))

    # Other operations made from it.

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    def with_bodies(self, change: Callable[[Jaxpr], Jaxpr]) -> Self:
        return self.replace(**{self.bodies_field: jax.tree.map(change, getattr(self, self.bodies_field))})

    def with_level(self, level: Level, operands: Sequence[Any]) -> tuple[Self, list[Any]]:
        """The operation under one more `vmap` that batches its index, and its operands in the types that it takes."""
        op = self.replace(lanes=(level, *self.lanes))
        if not level.mesh_axis:
            return op, list(operands)
        # The gradient of a `reduced` weight comes from a product over the devices' lanes, which no single lane has.
        op = op.with_bodies(lambda body: local_code.without_reduced(body, arrays.mesh_names(level.mesh_axis)))
        is_changed = lambda x, aval: jax.typeof(x).sharding.spec.reduced != aval.sharding.spec.reduced
        return op, [arrays.conform(x, a) if is_changed(x, a) else x for x, a in zip(operands, op.operand_avals())]

    def with_inner(self, **fields: Any) -> Self:
        """The operation, with these fields set on those in its code, at any depth."""

        def told(eqn: Eqn) -> list[Eqn]:
            return [eqn.replace(params=eqn.params | fields) if eqn.primitive in _BY_PRIMITIVE else eqn]

        return self.with_bodies(lambda body: interpreter.edit(body, told))

    def after(self, *steps: Step) -> Self:
        """The operation, as one that a derivative rule has made by these further steps."""
        return self.replace(steps=(*self.steps, *steps))

    def as_primal(self) -> Self:
        """The operation, as the part of a derivative that needs no tangents."""
        return self.replace(steps=self.steps[:-1]) if self.steps[-1:] == ("tangent",) else self

    # Between it and JAX.

    def apply(self, index: Any, operands: Sequence[Any]) -> list[Any]:
        return list(self.primitive.bind(index, *operands, **vars(self)))

    def as_eqn(self, old: Eqn, args: Sequence[Atom], results: Sequence[Var]) -> Eqn:
        """An equation for it, at the source line of `old`."""
        return jax_rules.new_eqn(old, args, results, dict(vars(self)), self.effects())

    @contextlib.contextmanager
    def call_context(self) -> Iterator[None]:
        """JAX's settings as they were at the user's call, and the axis names that one lane's code could use there."""
        named = [(level.name, level.size) for level in self.lanes if level.name is not None]
        with jax_settings.restored(self.site.settings), jax_core.with_axes(named):
            yield

    @classmethod
    def rule(cls, fun: Callable[..., T]) -> Callable[..., T]:
        """Makes `fun(operation, *args)` a rule for JAX, which passes the parameters, or else an equation last."""

        @functools.wraps(fun)
        def for_jax(*args: Any, **params: Any) -> T:
            op = cls(**(params or args[-1].params))
            with op.call_context():
                return fun(op, *args)

        return for_jax


Op = TypeVar("Op", bound=Operation)

_BY_PRIMITIVE: dict[Primitive, type[Operation]] = {}


def of(eqn: Eqn) -> Any:
    """The `Operation` of an equation of statefx's."""
    return _BY_PRIMITIVE[eqn.primitive](**eqn.params)


def level_of(axis: Any, args: Sequence[Any], in_axes: Axes, out_axes: Axes) -> Level:
    """The level for a `vmap` that is under way."""
    meshes = (mesh for x in args if not (mesh := jax.typeof(x).sharding.mesh).empty)
    mesh = next(meshes, None) if axis.explicit_mesh_axis else None
    return Level(axis.size, tuple(in_axes), tuple(out_axes), axis.explicit_mesh_axis, name_of(axis), mesh)


def name_of(axis: Any) -> Hashable | None:
    """The `axis_name` that the user gave to a `vmap` that is under way."""
    return None if axis.name == LANES else jax_core.vmap_name(axis)
