"""Makes a traced body into a loop that carries only what the body changes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from statefx._compat import jax_core, jax_settings
from statefx._compat.jax_core import Jaxpr
from statefx._cost.call_sites import CallSite, digest
from statefx._cost.overrides import overrides
from statefx._cost.work import WHILE_TRIPS
from statefx._jaxpr import analysis, arrays, jaxprs, local_refs, source
from statefx._lanes.operation import Step
from statefx._loop.loop import Loop
from statefx._mesh import casts, devices

# Up to about 500 trips, each is then recomputed once. A larger `max_steps` adds none, since it may never be reached.
_CHECKPOINTS = 32


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `statefx.while_loop`, already checked."""

    max_steps: int | None = None
    checkpoints: int | None = None
    strategy: str = "auto"
    name: str | None = None
    length: int | None = None  # The number of trips, where it is known.
    source: str | None = None  # The user's line, if that is not the caller's.

    @property
    def trips(self) -> int:
        return self.length or min(WHILE_TRIPS, self.max_steps or WHILE_TRIPS)

    @property
    def slots(self) -> int:
        """How many carries reverse mode keeps."""
        if self.max_steps is None:
            return self.checkpoints or _CHECKPOINTS
        # n checkpoints reverse about n * n / 2 trips with each recomputed once.
        enough = min(math.isqrt(2 * self.max_steps) + 1, _CHECKPOINTS)
        return max(1, min(self.checkpoints or enough, self.max_steps))


class _LoopArguments(NamedTuple):
    """`body(*consts, *carry)` gives the next flag and the next carry."""

    body: Jaxpr
    going: Any
    consts: list[jax.Array]
    init: list[jax.Array]


def bind(
    body: Jaxpr,
    going: Any,
    consts: Sequence[jax.Array],
    init: Sequence[jax.Array],
    options: Options,
    labels: Sequence[str] = (),
) -> list[jax.Array]:
    """Computes `while going: going, *carry = body(*consts, *carry)` from `init`, and returns the carry.

    `body` closes over no tracer, and may read and write Refs among `consts`. `labels` names the carry in reports.
    """
    call = _LoopArguments(body, going, list(consts), list(init))
    if options.max_steps is not None:
        call = _counting(call, options.max_steps)
    refs = [x for x in call.consts if isinstance(x, jax.Ref)]
    first_ref = len(call.init)
    if refs:
        call = _carrying_refs(call)

    results = list(call.init)
    call, changed = _without_unchanged(call)
    call = _on_devices(call)
    site = CallSite(
        options.name,
        options.strategy,
        (0.5, 0.5),
        options.source or source.caller(),
        digest("loop", [call.body]),
        overrides.value.plan,
        writes=tuple(label for label, flag in zip(labels, changed) if flag),
        settings=jax_settings.current(lambda: analysis.has_64_bits(call.body)),
        differs_along=devices.differing_trips(call.body, call.going, [*call.consts, *call.init]),
        may_be_left_out=devices.may_be_left_out(),
    )
    loop = Loop(body=call.body, site=site, checkpoints=options.slots, trips=options.trips)
    results = arrays.place(loop.apply(call.going, [*call.consts, *call.init]), changed, results)

    for ref, value, was_written in zip(refs, results[first_ref:], changed[first_ref:]):
        if was_written:
            ref[...] = value
    return results[: len(init)]


def iterate(
    like: Loop,
    steps: Sequence[Step],
    test: Callable[..., Any],
    trip: Callable[..., tuple[Any, ...]],
    state: tuple[Any, ...],
) -> tuple[Any, ...]:
    """`while test(*state): state = trip(*state)`, as the part of `like`'s derivative that `steps` name."""
    going = test(*state)
    leaves, treedef = jax.tree.flatten(state)
    init = [arrays.vary(x, jax_core.varying(jax.typeof(going))) for x in leaves]
    avals = list(map(jax.typeof, init))

    def flat(*carry: jax.Array) -> list[jax.Array]:
        results = arrays.conform_all(jax.tree.leaves(trip(*treedef.unflatten(carry))), avals)
        return [test(*treedef.unflatten(results)), *results]

    body, consts = jax_core.trace_open(flat, avals, "a loop's body")
    call, changed = _without_unchanged(_LoopArguments(body, going, consts, init))
    loop = like.replace(body=call.body, lanes=()).after(*steps)
    if loop.is_inner_part:  # As a rule, each trip is recomputed about once.
        loop = loop.replace(trips=1)
    return treedef.unflatten(arrays.place(loop.apply(going, [*call.consts, *call.init]), changed, init))


def _retraced(
    fun: Callable[..., Sequence[jax.Array]], going: Any, consts: list[jax.Array], init: list[jax.Array]
) -> _LoopArguments:
    return _LoopArguments(jax_core.trace(fun, list(map(jax.typeof, [*consts, *init]))), going, consts, init)


def _counting(call: _LoopArguments, max_steps: int) -> _LoopArguments:
    """Adds a last carry that counts the trips, and ends the loop at `max_steps`."""

    def counted(*args: jax.Array) -> list[jax.Array]:
        going, *carry = jaxprs.run(call.body, *args[:-1])
        trips = args[-1] + 1
        return [going & (trips < max_steps), *carry, trips]

    return _retraced(counted, call.going & (max_steps > 0), call.consts, [*call.init, jnp.int32(0)])


def _carrying_refs(call: _LoopArguments) -> _LoopArguments:
    """Carries the contents of the Refs as values, after the rest. Then no other rule ever meets a Ref."""
    is_ref = [isinstance(x, jax.Ref) for x in call.consts]
    is_array = [not flag for flag in is_ref]
    consts = arrays.pick(call.consts, is_array)
    pure = local_refs.without_refs(call.body)
    first_ref = len(consts) + len(call.init)

    def body(*args: jax.Array) -> list[jax.Array]:
        own_consts, carry, contents = args[: len(consts)], args[len(consts) : first_ref], args[first_ref:]
        inputs = arrays.place(contents, is_ref, arrays.place(own_consts, is_array, call.consts))
        return jaxprs.run(pure, *inputs, *carry)

    return _retraced(body, call.going, consts, [*call.init, *(ref[...] for ref in arrays.pick(call.consts, is_ref))])


def _without_unchanged(call: _LoopArguments) -> tuple[_LoopArguments, list[bool]]:
    """Makes constants of the carries that the body only hands on, so that lanes can share them."""
    first = len(call.consts)
    changed = [i != first + j for j, i in enumerate(analysis.sources(call.body)[1:])]
    if all(changed):
        return call, changed
    unchanged = [not flag for flag in changed]
    body, _ = jax_core.dce(call.body, [True, *changed], keep=True)
    order = [*range(first), *(first + j for j in arrays.positions(unchanged) + arrays.positions(changed))]
    body = jax_core.with_inputs(body, [body.jaxpr.invars[i] for i in order])
    consts = [*call.consts, *arrays.pick(call.init, unchanged)]
    return _LoopArguments(body, call.going, consts, arrays.pick(call.init, changed)), changed


def _on_devices(call: _LoopArguments) -> _LoopArguments:
    """In a `shard_map` whose devices run different numbers of trips, keeps communication out of the body."""
    axes = jax_core.varying(jax.typeof(call.going)) | jax_core.varying(call.body.out_avals[0])
    if not axes:
        return call

    def varying(*args: jax.Array) -> list[jax.Array]:
        results = jaxprs.run(call.body, *map(casts.retype, args, call.body.in_avals))
        return [arrays.vary(x, axes) for x in results]

    consts, init = ([arrays.vary(x, axes) for x in group] for group in (call.consts, call.init))
    call = _retraced(varying, arrays.vary(call.going, axes), consts, init)
    return call._replace(body=casts.keep_local(call.body, axes))
