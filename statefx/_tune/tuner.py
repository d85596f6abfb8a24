"""Picks the lowering of each conditional and loop by timing the whole step."""

import contextlib
import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from statefx._cost import cache
from statefx._explain import report, sites, staged_step, text
from statefx._lanes.lowering_rule import Decision
from statefx._tune import forced_paths, stand_ins
from statefx._tune.plan import Entry, Plan
from statefx._tune.stopwatch import OutOfTime, Step, Trial

_LEAST_GAIN = 0.03  # A forced branch runs up to about this much faster than one that comes and goes.
_HEATS = 6  # At most, while a gain is neither clear nor gone.

Lowerings = dict[str, str]  # By key.


def tune(
    jitted: Callable[..., Any],
    /,
    *args: Any,
    time_budget: float = 300.0,
    memory_limit: int | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Plan:
    """Times `jitted(*args, **kwargs)` under each lowering of each "auto" conditional and loop, one at a time.

    >>> import jax, jax.numpy as jnp, statefx
    >>> step = jax.jit(lambda i, x: statefx.periodic_reset(i, x + 1, every=100, name="memory"), donate_argnums=1)
    >>> plan = statefx.tune(step, 1, jnp.ones(8), progress=False)
    >>> list(plan.entries)
    ['memory']
    >>> float(plan.apply(step)(100, jnp.ones(8)).sum())
    0.0

    Each branch, or of a `switch` the four likeliest, is forced in turn and weighted by its rate. Last of all, `tune`
    tries all selects together, since they can fuse with each other. In a distributed run every process must call
    `tune`, and all get the same plan.

    Tuning has no outside effect: the step runs on copies of its arguments, Refs that it closes over are put back, and
    no print, debug callback or `io_callback` fires. The result of an `io_callback` is zeros, so if the step needs the
    real one, pass it as an argument. A `pure_callback` does run, but only on the values that your arguments give it.

    Put `vmap` and `grad` inside the step; each derivative gets a lowering of its own. Loops, batched conditionals,
    and conditionals with effects, or with a loop or a `pure_callback` in, around or after them, are not forced but
    timed on the given arguments, so those should be typical.

    Args:
        jitted: The result of `jax.jit` or `nnx.jit`.
        *args: The step's arguments.
        time_budget: Seconds. The most expensive site comes first, and those for which no time is left keep "auto".
            A compilation or a run that has begun is not interrupted.
        memory_limit: Bytes of temporary memory that the step may need on a device.
        progress: Whether to show a progress bar.
        **kwargs: The step's keyword arguments.

    Returns:
        A `Plan`, which keeps the choice of "auto" unless another is faster by more than both 3% and the noise.

    Raises:
        TypeError: If an argument is a shape or a tracer, and not a real array.
        ValueError: If `time_budget` or `memory_limit` is negative; if the result of an `io_callback` reaches a loop, a
            solver or a `pure_callback`; or if the step has an effect that cannot be switched off, such as an
            `ffi_call` with `has_side_effect=True`.

    Warns:
        UserWarning: If no plan fits `memory_limit`, or the result of an `io_callback` steers a conditional that is
            not forced. That one is not timed.
    """
    if time_budget is None:
        raise TypeError("time_budget is None, but must be a number of seconds. For no limit, pass math.inf.")
    if not time_budget >= 0 or not (memory_limit is None or memory_limit >= 0):
        raise ValueError(f"time_budget and memory_limit cannot be negative, but are {time_budget} and {memory_limit}.")
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))):
        raise TypeError("tune runs the step, so it needs real arrays. statefx.explain takes shapes.")
    deadline = time.monotonic() + time_budget
    search = _Tuner(Step(staged_step.as_jitted(jitted, args, kwargs), args, kwargs, deadline), memory_limit)

    if search.undecided and time_budget:
        stand_ins.check(search.jaxpr)
        if untimed := search.leave_steered_sites():
            warnings.warn(
                f"tune fires no callbacks, so it cannot time {', '.join(untimed)}, where the predicate depends on the "
                "result of an io_callback. The estimate decides there. Pass that result to the step as an argument.",
                stacklevel=2,
            )

    import tqdm.auto  # Here, since in a notebook without widgets the import warns.

    hidden = not progress or jax.process_index() > 0
    bar = tqdm.auto.tqdm(search.undecided, "tuning", unit="site", disable=hidden)
    with bar, contextlib.suppress(OutOfTime):
        for decision in bar:
            search.try_each_lowering(decision)
        search.try_all_selects()
    if memory_limit is not None and (needed := search.temp_bytes()) > memory_limit:
        warnings.warn(
            f"The step needs {text.size(needed)} of temporary memory, and tuning found no plan within the "
            f"limit of {text.size(memory_limit)}. statefx.explain shows what takes it.",
            stacklevel=2,
        )
    return Plan(search.entries, search.device)


class _Tuner:
    """Starts from the choices of "auto", and changes them where the stopwatch says so."""

    def __init__(self, step: Step, memory_limit: int | None) -> None:
        self.step, self.memory_limit = step, memory_limit
        self.jaxpr, _, decisions = step.staged
        self.forcible = forced_paths.forcible_calls(self.jaxpr, [decision.occurrence for decision in decisions])
        by_key = {decision.occurrence.key: decision for decision in decisions if decision.choice.candidates}
        ranked = report.most_expensive_first(sites.describe(step.staged))
        self.undecided = [by_key[site.key] for site in ranked if site.key in by_key]
        self.entries = {
            occurrence.key: Entry(choice.lowering.name, choice.lowering.name, occurrence.signature, {})
            for occurrence, choice, _ in decisions
            if choice.candidates
        }
        device = decisions[0].occurrence.device if decisions else None
        self.device = device or cache.device_kind(jax.local_devices()[0])

    @property
    def lowerings(self) -> Lowerings:
        return {key: entry.lowering for key, entry in self.entries.items()}

    def leave_steered_sites(self) -> list[str]:
        """Gives up on the sites at which a made-up value would pick the branch, and returns their keys."""
        steered = stand_ins.steered_sites(self.jaxpr)
        occurrences = [decision.occurrence for decision in self.undecided]
        keys = [each.key for each in occurrences if each.op.site in steered and each.call not in self.forcible]
        self.undecided = [decision for decision in self.undecided if decision.occurrence.key not in keys]
        return keys

    def temp_bytes(self) -> float:
        return self.step.temp_bytes(Trial(tuple(self.lowerings.items())))

    def try_each_lowering(self, decision: Decision) -> None:
        key = decision.occurrence.key
        options = {lowering: self.lowerings | {key: lowering} for lowering in decision.choice.candidates}
        seconds = self._adopt_fastest(options, decision.choice.lowering.name, [decision])
        self.entries[key] = dataclasses.replace(self.entries[key], seconds=seconds)

    def try_all_selects(self) -> None:
        """Selects can fuse with each other, a gain that no single change shows."""
        selects = {each.occurrence.key: "select" for each in self.undecided if "select" in each.choice.candidates}
        options = {"apart": self.lowerings, "together": self.lowerings | selects}
        if len(self.undecided) > 1 and options["together"] != options["apart"]:
            self._adopt_fastest(options, "apart", self.undecided)

    def _adopt_fastest(
        self, options: Mapping[str, Lowerings], default: str, varied: Sequence[Decision]
    ) -> dict[str, float]:
        """Keeps `default` unless another option is clearly faster. Returns the time of each."""
        trials = {name: Trial(tuple(lowerings.items())) for name, lowerings in options.items()}
        if self.memory_limit is not None:
            trials = self.step.within(self.memory_limit, trials)
        scenarios = forced_paths.scenarios(
            [each.occurrence for each in varied if each.occurrence.call in self.forcible]
        )
        for samples in itertools.islice(self.step.race(trials, scenarios), _HEATS):
            leader, is_clear = _lead(samples, default)
            if is_clear:
                break
        for key, lowering in options[leader if is_clear else default].items():
            self.entries[key] = dataclasses.replace(self.entries[key], lowering=lowering)
        return {name: float(np.median(times)) for name, times in samples.items()}


def _lead(samples: Mapping[str, np.ndarray], default: str) -> tuple[str, bool]:
    """The option that looks worth having, and whether its gain stands out from the noise."""
    best = min(samples, key=lambda name: float(np.median(samples[name])))
    if default not in samples:
        return best, True
    gains = samples[default] - samples[best]  # Paired by round, so that drift cancels.
    gain = np.median(gains)
    if gain <= _LEAST_GAIN * np.median(samples[default]):
        return default, True
    noise = 2 * np.median(np.abs(gains - gain)) / math.sqrt(len(gains))  # About the median's standard error.
    return best, bool(gain > 3 * noise)
