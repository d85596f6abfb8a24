"""Picks each conditional's lowering by timing the whole step."""

import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from statefx._cond.conditional import PRIMITIVE_NAME
from statefx._cost import cache
from statefx._cost.steering import CallSite, Occurrence
from statefx._explain import staging, text
from statefx._jaxpr import jaxprs
from statefx._jaxpr.compat import Jaxpr
from statefx._tune.plan import Entry, Plan
from statefx._tune.stopwatch import Scenario, Step, Trial, agreed, refs_restored

_LEAST_GAIN = 0.03  # A forced branch runs up to about this much faster than one that comes and goes.
_HEATS = 6  # At most, while a gain is neither clear nor gone.
_SCENARIOS = 4


def tune(
    jitted: Callable[..., Any],
    /,
    *args: Any,
    time_budget: float = 300.0,
    memory_limit: int | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Plan:
    """Times `jitted(*args, **kwargs)` under each lowering of each "auto" conditional, one at a time.

    >>> import jax, jax.numpy as jnp, statefx
    >>> step = jax.jit(lambda i, x: statefx.periodic_reset(i, x + 1, every=100, name="memory"), donate_argnums=1)
    >>> plan = statefx.tune(step, 1, jnp.ones(8), progress=False)
    >>> list(plan.entries)
    ['memory']
    >>> float(plan.apply(step)(100, jnp.ones(8)).sum())
    0.0

    Each branch is forced in turn and weighted by its rate. A conditional with effects or a batched
    predicate, or with a `while` loop in, around or after it, is timed on the given arguments, so those
    should be typical. The step runs on copies of them, and Refs that it closes over are put back, but its
    callbacks do fire. In a distributed run every process must call `tune`, and all get the same plan.

    Args:
        jitted: The result of `jax.jit` or `nnx.jit`.
        time_budget: Seconds after which no further conditional is started; the rest keep "auto".
        memory_limit: Bytes of temporary memory that the step may need on a device.
        progress: Whether to show a progress bar.
    """
    if not time_budget >= 0 or not (memory_limit is None or memory_limit >= 0):
        raise ValueError(f"time_budget and memory_limit cannot be negative, but are {time_budget} and {memory_limit}.")
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))):
        raise TypeError("tune runs the step, so it needs real arrays. statefx.explain takes shapes.")
    deadline = time.monotonic() + time_budget
    step = Step(staging.as_jitted(jitted), args, kwargs)
    own_args, own_kwargs = step.arguments()
    jaxpr, _, choices = staging.stage(step.jitted, own_args, own_kwargs, plan=None)
    entries = {o.key: Entry(c.lowering, c.lowering, o.signature, {}) for o, c, _ in choices if c.candidates}
    looping = _feeding_loops(jaxpr)
    unforced = {o.call for o, _, _ in choices if o.op.lanes or o.nested or o.op.site in looping}
    open_choices = [(occurrence, choice) for occurrence, choice, _ in choices if len(choice.candidates) > 1]

    def current() -> dict[str, str]:
        return {key: entry.lowering for key, entry in entries.items()}

    def contest(plans: Mapping[str, dict[str, str]], holder: str, sites: Sequence[Occurrence]) -> dict[str, float]:
        """Adopts the best of `plans`, and returns their times."""
        trials = {name: Trial(tuple(plan.items())) for name, plan in plans.items()}
        if memory_limit is not None:
            trials = step.within(memory_limit, trials)
        with refs_restored(jaxpr):
            for samples in itertools.islice(step.race(trials, _scenarios(sites, unforced)), _HEATS):
                leader, is_clear = _lead(samples, holder)
                if is_clear:
                    break
        for key, lowering in plans[leader if is_clear else holder].items():
            entries[key] = dataclasses.replace(entries[key], lowering=lowering)
        return {name: float(np.median(times)) for name, times in samples.items()}

    def has_time() -> bool:
        return bool(agreed([time.monotonic() < deadline])[0])

    import tqdm.auto  # Here, since in a notebook without widgets the import warns.

    hidden = not progress or jax.process_index() > 0
    for site, choice in tqdm.auto.tqdm(open_choices, "tuning", unit="conditional", disable=hidden):
        if has_time():
            seconds = contest(
                {name: current() | {site.key: name} for name in choice.candidates}, choice.lowering, [site]
            )
            entries[site.key] = dataclasses.replace(entries[site.key], seconds=seconds)
    # Selects can fuse with each other, a gain that no single change shows.
    together = current() | {site.key: "select" for site, choice in open_choices if "select" in choice.candidates}
    if together != current() and len(open_choices) > 1 and has_time():
        contest({"apart": current(), "together": together}, "apart", [site for site, _ in open_choices])
    if memory_limit is not None:
        needed = step.temp_bytes(Trial(tuple(current().items())))
        if needed > memory_limit:
            warnings.warn(
                f"The step needs {text.size(needed)} of temporary memory, and tuning found no plan within the "
                f"limit of {text.size(memory_limit)}. statefx.explain shows what takes it.",
                stacklevel=2,
            )
    device = next((occurrence.device for occurrence, _, _ in choices), None)
    return Plan(entries, device or cache.device_kind(jax.local_devices()[0]))


def _feeding_loops(jaxpr: Jaxpr) -> set[CallSite]:
    """The conditionals on which a `while` loop may depend. With one of them forced, it might never end."""
    needed: set[Any] = set()
    sites: set[CallSite] = set()
    for eqn in reversed(jaxpr.eqns):
        inputs, within = jaxprs.variables(eqn.invars), [eqn, *(e for c in jaxprs.children(eqn) for e in jaxprs.walk(c))]
        written = [*eqn.outvars, *(var for var in inputs if isinstance(var.aval, jax.ref.AbstractRef))]
        if not needed.isdisjoint(written) or any(e.primitive.name == "while" for e in within):
            needed.update(inputs)
            sites.update(e.params["site"] for e in within if e.primitive.name == PRIMITIVE_NAME)
    return sites


def _scenarios(sites: Sequence[Occurrence], unforced: Collection[str]) -> list[Scenario]:
    """Every call at its likeliest branch, then at its second likeliest, and so on."""
    ranked = {
        site.call: sorted(((rate, b) for b, rate in enumerate(site.op.site.rates)), reverse=True)
        for site in sites
        if site.call not in unforced and not site.op.hazard()
    }
    scenarios = [
        (weight, tuple((call, own[k if k < len(own) else 0][1]) for call, own in ranked.items()))
        for k in range(_SCENARIOS)
        if (weight := sum(own[k][0] for own in ranked.values() if k < len(own)))
    ]
    total = sum(weight for weight, _ in scenarios)
    return [(weight / total, forced) for weight, forced in scenarios] or [(1.0, ())]


def _lead(samples: Mapping[str, np.ndarray], automatic: str) -> tuple[str, bool]:
    """The lowering that looks worth having, and whether its gain stands out from the noise."""
    best = min(samples, key=lambda name: float(np.median(samples[name])))
    if automatic not in samples:
        return best, True
    gains = samples[automatic] - samples[best]  # Paired by round, so that drift cancels.
    gain = np.median(gains)
    if gain <= _LEAST_GAIN * np.median(samples[automatic]):
        return automatic, True
    noise = 2 * np.median(np.abs(gains - gain)) / math.sqrt(len(gains))  # About the median's standard error.
    return best, bool(gain > 3 * noise)
