"""A choice of lowering for each conditional and loop of a step."""

import dataclasses
import functools
import json
import os
import pathlib
import re
import threading
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from statefx._cost import files
from statefx._cost.call_sites import Occurrence, outline
from statefx._cost.choice import duration
from statefx._cost.overrides import overrides
from statefx._explain import text
from statefx._lanes import lowering

FORMAT = 2


@dataclasses.dataclass(frozen=True)
class Entry:
    """What a plan holds for one conditional or loop.

    Attributes:
        lowering: The choice.
        automatic: What "auto" picks without the plan.
        signature: A digest of the structure, to notice a changed model. None fits any.
        seconds: The time of the whole step under each lowering that was timed.
    """

    lowering: str
    automatic: str
    signature: str | None
    seconds: Mapping[str, float]

    def __post_init__(self) -> None:
        if self.lowering not in lowering.names():
            raise ValueError(f"there is no lowering {self.lowering!r}, only {lowering.names()}")


class _Entered(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Any] = []


_entered = _Entered()


class Plan:
    """What `tune` found. It replaces the estimate of "auto", and never changes a result.

    >>> import jax, jax.numpy as jnp, pathlib, statefx, tempfile
    >>> step = jax.jit(lambda i, x: statefx.periodic_reset(i, x, every=100, name="memory"))
    >>> plan = statefx.tune(step, 1, jnp.ones(2), time_budget=0, progress=False)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     plan.save(path := pathlib.Path(folder, "plan.json"))
    ...     loaded = statefx.Plan.load(path)
    >>> with loaded:
    ...     step(100, jnp.ones(2)).tolist()
    [0.0, 0.0]

    `with plan:` holds for what this thread runs or lowers, functions that are already compiled too.
    `plan.apply(jitted)` holds for that one function, in any thread.

    A plan fits the step that was tuned, with the same `vmap`s and `grad`s. A conditional or loop that it does not
    know, that has changed, or that runs on another kind of device, falls back to "auto" with a warning.

    Attributes:
        entries: For each key, which is the `name=` of a conditional or loop or else a digest of it, an `Entry`.
        device: The kind of device that was timed.
    """

    def __init__(self, entries: Mapping[str, Entry], device: str) -> None:
        self.entries: Mapping[str, Entry] = types.MappingProxyType(dict(entries))
        self.device = device
        # JAX hashes the plan on every call, and equal plans share compiled code.
        self._identity = json.dumps([device, sorted((k, e.lowering, e.signature) for k, e in entries.items())])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (dict(self.entries), self.device)

    def __enter__(self) -> "Plan":
        context = overrides(dataclasses.replace(overrides.value, plan=self))
        context.__enter__()
        _entered.contexts.append(context)
        return self

    def __exit__(self, *exception: Any) -> None:
        _entered.contexts.pop().__exit__(*exception)

    def apply(self, jitted: Callable[..., Any]) -> Any:
        """`jitted`, with this plan in force whenever it is called, traced or lowered."""

        def planned(fun: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(fun, updated=())
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                with self:
                    return fun(*args, **kwargs)

            return wrapper

        result = planned(jitted)
        for method in "lower", "trace", "eval_shape":
            if hasattr(jitted, method):
                setattr(result, method, planned(getattr(jitted, method)))
        return result

    def lowering_for(self, occurrence: Occurrence, candidates: tuple[str, ...]) -> str | None:
        """Called by lowering. None, with a warning, if the plan does not fit."""
        entry = self.entries.get(occurrence.key)
        if occurrence.op.site.masking:
            entry = self._for_one_lane(occurrence) or entry
        if occurrence.device != self.device:
            problem = f"was tuned on another device, {self.device}, and this is {occurrence.device}"
        elif entry is None:
            problem = "has no entry for it, so the model has changed or is another"
        elif entry.signature not in (None, occurrence.signature) or entry.lowering not in candidates:
            problem = "was tuned before this part of the model changed"
        else:
            return entry.lowering
        warnings.warn(
            f"{occurrence.key} at {occurrence.op.site.source} falls back to 'auto': the plan "
            f"{problem}. Run statefx.tune again.",
            stacklevel=2,
        )
        return None

    def _for_one_lane(self, occurrence: Occurrence) -> Entry | None:
        """A mask's entry in a plan from 0.3.0, which took the digest of a function's trace on one lane.

        That trace is not made any more, so the entry is found by its name, or else by its lanes and its turn.
        """
        signatures = {key: entry.signature for key, entry in self.entries.items() if entry.signature}
        if any("-mask-" in signature for signature in signatures.values()):
            return None
        fitting = [
            key for key, own in signatures.items() if "-" in own and outline(own) == outline(occurrence.signature)
        ]
        call = occurrence.call
        if occurrence.op.site.name is None:
            unnamed = (re.match(r"\w+-[0-9a-f]{6}(#\d+)?", key) for key in fitting)
            calls = list(dict.fromkeys(match[0] for match in unnamed if match))
            call = calls[occurrence.turn] if occurrence.turn < len(calls) else call
        key = occurrence._replace(call=call).key
        return dataclasses.replace(self.entries[key], signature=None) if key in fitting else None

    def to_dict(self) -> dict[str, Any]:
        """What `save` writes."""
        entries = {key: dataclasses.asdict(entry) for key, entry in self.entries.items()}
        return {"format": FORMAT, "device": self.device, "entries": entries}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON. A reader sees the old file or the new one, never a part. Its permissions stay."""
        files.write_atomically(pathlib.Path(path), json.dumps(self.to_dict(), indent=2))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads a file that `save` wrote.

        Raises:
            OSError: If the file cannot be read.
            ValueError: If it is damaged, is not a plan, or comes from a newer statefx.
        """
        data = pathlib.Path(path).read_bytes()
        try:
            stored = json.loads(data)  # From bytes, which allows for a BOM and for UTF-16.
            if (version := stored["format"]) <= FORMAT:
                entries = {key: _entry(key, fields) for key, fields in stored["entries"].items()}
                return cls(_from_format_1(entries) if version < 2 else entries, stored["device"])
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
            raise ValueError(
                f"{os.fspath(path)} is damaged or is not a statefx plan: {_cause(error)}. Mend it, or run "
                "statefx.tune again."
            ) from error
        raise ValueError(
            f"{os.fspath(path)} has plan format version {version}, from a newer statefx; this one has {FORMAT}. "
            "Upgrade statefx, or run statefx.tune again."
        )

    def _table(self) -> tuple[list[str], text.Rows]:
        def times(entry: Entry) -> str:
            return ", ".join(f"{name} {duration(s)}" for name, s in entry.seconds.items()) or "not timed"

        rows = [(key, entry.lowering, entry.automatic, times(entry)) for key, entry in self.entries.items()]
        return ["site", "lowering", "auto", "step time"], rows

    def __repr__(self) -> str:
        return f"Plan for {self.device}\n{text.table(*self._table())}"

    def _repr_html_(self) -> str:
        return text.html_table(*self._table())


def _entry(key: str, fields: Any) -> Entry:
    try:
        seconds = {name: float(each) for name, each in fields["seconds"].items()}
        return Entry(fields["lowering"], str(fields["automatic"]), fields["signature"], seconds)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"in the entry {key!r}, {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON: {error}"
    return f"there is no field {error}" if isinstance(error, KeyError) else str(error)


def _from_format_1(entries: dict[str, Entry]) -> dict[str, Entry]:
    """The branches of two optimizer wrappers have changed since, and so have their digests. The choice holds."""
    return {
        key: dataclasses.replace(entry, signature=None) if re.match(r"(multi_steps|skip_spikes)\b", key) else entry
        for key, entry in entries.items()
    }
