"""Times a step under different lowerings, on copies of its arguments."""

import copy
import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from statefx._compat import jax_core
from statefx._cost.call_sites import Occurrence
from statefx._cost.overrides import Overrides, overrides
from statefx._explain import staged_step
from statefx._tune import executable
from statefx._tune.forced_paths import Scenario

# In a round, each trial runs once. A heat is a number of rounds, after which the times are looked at.
_SECONDS_EACH = 1.5  # For a heat.
_ROUNDS = 7, 300  # In a heat: at least, at most.
_FEWEST_ROUNDS = 3  # In a heat that the deadline cuts short.


@dataclasses.dataclass(frozen=True)
class Trial:
    """A plan that is being tried: keys, each with its lowering."""

    lowerings: tuple[tuple[str, str], ...]

    def lowering_for(self, occurrence: Occurrence, candidates: tuple[str, ...]) -> str | None:
        lowering = dict(self.lowerings).get(occurrence.key)
        return lowering if lowering in candidates else None


def agreed(values: Any) -> np.ndarray:
    """The first process's values, so that all take the same steps."""
    array = np.asarray(values, np.float32)
    return np.asarray(multihost_utils.broadcast_one_to_all(array)) if jax.process_count() > 1 else array


class OutOfTime(Exception):
    """The next compilation or round would end after the deadline."""


class Step:
    """A jitted function and its arguments, which it can be called on any number of times to no effect."""

    def __init__(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any], deadline: float) -> None:
        self.jitted, self.deadline = jitted, deadline  # On the clock of `time.monotonic`.
        self.compile_seconds = 0.0  # The longest so far.
        self.round_seconds = 0.0  # Of the last race.
        # An object that copies itself, as an NNX module does, knows best what it shares.
        self.originals, self.treedef = jax.tree.flatten((args, kwargs), lambda x: hasattr(type(x), "__deepcopy__"))
        self.copies: list[Any] = [None] * len(self.originals)
        self.staged = staged_step.stage(jitted, *self.arguments(), plan=None)
        self.refs = executable.closed_over_refs(self.staged.jaxpr)
        self.executables: dict[Overrides, executable.Executable] = {}

    def arguments(self) -> Any:
        """Copies of the arguments. An array is copied again only if the last call consumed it."""
        for i, x in enumerate(self.originals):
            if isinstance(x, jax.Ref):
                self.copies[i] = jax.new_ref(x[...])
            elif isinstance(x, jax.Array):
                if self.copies[i] is None or self.copies[i].is_deleted():
                    self.copies[i] = copy.deepcopy(x)
            else:
                self.copies[i] = x if jax.tree_util.all_leaves([x]) else copy.deepcopy(x)
        return jax.block_until_ready(self.treedef.unflatten(self.copies))

    def compiled(self, override: Overrides) -> executable.Executable:
        if override not in self.executables:
            args, kwargs = self.arguments()
            start = time.monotonic()
            with overrides(override):
                self.executables[override] = executable.Executable(self.jitted, args, kwargs)
            self.compile_seconds = max(self.compile_seconds, time.monotonic() - start)
        return self.executables[override]

    def has_time(self, seconds: float) -> bool:
        return bool(agreed([time.monotonic() + seconds < self.deadline])[0])

    def compile_in_time(self, wanted: Iterable[Overrides]) -> None:
        for override in wanted:
            if override not in self.executables and not self.has_time(self.compile_seconds):
                raise OutOfTime
            self.compiled(override)

    def seconds(self, override: Overrides) -> float:
        call = self.compiled(override).call
        args, kwargs = self.arguments()
        # Refs are put back after each run, or the next would start from what a forced branch wrote.
        # Such a branch may also make a NaN that the real step never does.
        with executable.restored(self.refs), jax.debug_nans(False), jax.debug_infs(False):
            start = time.perf_counter()
            outputs = call(*args, **kwargs)
            # NNX returns its results by changing its arguments.
            results = jax.tree.leaves((outputs, [x for x in self.copies if not isinstance(x, jax.Array)]))
            jax.block_until_ready([x for x in results if isinstance(x, jax.Array) and not x.is_deleted()])
            for ref in (*self.refs, *(x for x in results if isinstance(x, jax.Ref))):
                jax_core.buffer_of(ref).block_until_ready()
            return time.perf_counter() - start

    def temp_bytes(self, trial: Trial) -> float:
        memory = self.compiled(Overrides(trial)).memory
        return float(agreed([memory.temp_size_in_bytes if memory else 0])[0])

    def within(self, limit: int, trials: Mapping[str, Trial]) -> dict[str, Trial]:
        """The trials that fit, or else those that come closest."""
        self.compile_in_time(map(Overrides, trials.values()))
        needs = {name: self.temp_bytes(trial) for name, trial in trials.items()}
        return {name: trial for name, trial in trials.items() if needs[name] <= max(limit, min(needs.values()))}

    def race(self, trials: Mapping[str, Trial], scenarios: Sequence[Scenario]) -> Iterator[dict[str, np.ndarray]]:
        """After each heat, the weighted time of each trial in each round so far. Trials take turns."""
        weights = np.array([scenario.weight for scenario in scenarios])

        def one_round(order: Iterable[str]) -> list[float]:
            times = {
                name: weights @ [self.seconds(Overrides(trials[name], forced=each.forced)) for each in scenarios]
                for name in order
            }
            return [times[name] for name in trials]

        # Only this race's programs are kept, since each holds memory on the device.
        self.executables = {
            override: each for override, each in self.executables.items() if override.plan in trials.values()
        }
        self.compile_in_time(Overrides(trial, forced=each.forced) for trial in trials.values() for each in scenarios)
        for _ in range(2):  # The first round finds the caches cold.
            if not self.has_time(_FEWEST_ROUNDS * self.round_seconds):
                raise OutOfTime
            start = time.perf_counter()
            one_round(trials)
            self.round_seconds = seconds = max(time.perf_counter() - start, 1e-9)
        rounds: list[np.ndarray] = []
        while True:
            wanted = np.clip(_SECONDS_EACH / seconds, *_ROUNDS)
            count = int(agreed([min(wanted, (self.deadline - time.monotonic()) / seconds)])[0])
            if count < min(_FEWEST_ROUNDS, wanted):
                raise OutOfTime
            # The order alternates, since a trial can leave the next one a warm cache or a cold one.
            rounds += list(agreed([one_round(list(trials)[:: -1 if i % 2 else 1]) for i in range(count)]))
            yield dict(zip(trials, np.array(rounds).T))
