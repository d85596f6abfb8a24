"""Assertions about a compiled step, for a project's own tests. They never run the step."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax

from statefx._compat import jax_lowering
from statefx._cost import gpus
from statefx._explain.explanation import explain
from statefx._explain.report import Finding, most_expensive_first, section

__all__ = ["absent_devices", "assert_in_place", "assert_skips_work"]

_MOST_DEVICES = 4096
_UNKNOWN = "Whether the step copies is unknown: the compiled program could not be read."


def absent_devices(kind: str, count: int = 1) -> list[jax.Device]:
    """GPUs that a step can be compiled for, and not run on. They need the extra `cuda-compiler`, and no GPU.

    ```python
    cards = jax.sharding.Mesh(statefx.testing.absent_devices("H100", 8), "data")
    memory = jax.ShapeDtypeStruct((8192, 4096), jnp.float32, sharding=jax.NamedSharding(cards, jax.P("data")))
    step = jax.jit(lambda i, memory: statefx.periodic_reset(i, memory, every=1000), donate_argnums=1)
    statefx.testing.assert_in_place(step, 0, memory)
    ```

    Put them in a mesh or a sharding, and give that to `jax.ShapeDtypeStruct`s. `statefx.explain` and the assertions
    then judge what XLA's GPU compiler makes of the step. statefx prices it with the card's public figures. JAX 0.10.2
    makes no CUDA graphs for an absent card, so there a report's `waits` lists every conditional.

    Args:
        kind: "A100", "H100", "H200" or "B200".
        count: How many, from 1 to 4,096.

    Returns:
        The devices. Each call for one kind gives the same ones, so shardings from several calls can be mixed.

    Raises:
        ValueError: If `kind` is not one of those, or `count` is out of range.
        ImportError: If JAX's CUDA plugin is not installed.
    """
    if not isinstance(kind, str) or kind not in gpus.CARDS:
        raise ValueError(f"Unknown kind of device {kind!r}. Use one of {list(gpus.CARDS)}.")
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= int(count) <= _MOST_DEVICES:
        raise ValueError(f"count must be a whole number from 1 to {_MOST_DEVICES}, but is {count!r}.")
    devices = _cards(kind)
    if devices is None:
        raise ImportError(
            "absent_devices needs JAX's CUDA plugin, which exists for Linux and needs no GPU. Install statefx's "
            'extra: pip install ".[cuda-compiler]" in its clone.'
        )
    return devices[: int(count)]


@functools.cache
def _cards(kind: str) -> list[jax.Device] | None:
    """One machine of each kind serves all calls, since JAX cannot mix the devices of two."""
    return jax_lowering.absent_gpus(gpus.target_config(gpus.CARDS[kind]), _MOST_DEVICES)


def assert_in_place(jitted: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Asserts that the step updates its large state in place.

    >>> import jax, jax.numpy as jnp, statefx, statefx.testing
    >>> step = jax.jit(lambda i, memory: statefx.periodic_reset(i, memory, every=1000), donate_argnums=1)
    >>> statefx.testing.assert_in_place(step, 0, jax.ShapeDtypeStruct((4096, 4096), jnp.float32))

    State is an argument of 1 MiB or more that is donated, or whose next value is an output. An argument that is only
    read may be copied, and so may state inside a branch, as when a target network takes the online one's weights.

    Put `vmap` and `grad` inside the step. Under `vmap`, lanes of state must not be fetched and put back whole in
    order to write to a part of them.

    A partial write to a lane's buffer stays in place from 1 KiB a lane, also if the buffer is stacked over layers on
    its first or second axis. The buffer is moved if it is cast or reshaped (beyond axes of size 1) before the write,
    if it is sharded within a lane, or if a layer's part is taken out, written to and put back. Under "gather" and
    "loop", a write in a second conditional inside the branch moves the whole buffer of each live lane.

    State that is read and then conditionally written is copied if its old value is used afterwards, if the read lies
    outside an inner `jit` that holds the conditional, or if one branch reads and overwrites it with no dependence
    between the two. It is also copied if a slice of sharded state, or a slice taken in an inner `jit`, is used only by
    cheap elementwise work after the conditional.

    Args:
        jitted: The result of `jax.jit` or `nnx.jit`.
        *args: The step's arguments. Arrays may be `jax.ShapeDtypeStruct`s.
        **kwargs: The step's keyword arguments.

    Raises:
        AssertionError: If state is copied, by a `copy` or in another form, on a step that skips its branches; if
            state that mostly comes back unchanged is not donated; or if the compiled program cannot be read.
    """
    report = explain(jitted, *args, **kwargs)
    if report.copies is None:
        raise AssertionError(_UNKNOWN)
    _fail_on(
        {
            "Large arguments are copied": [copy for copy in report.copies if copy.is_waste],
            "State is not donated": [state for state in report.undonated if state.kept],
        }
    )


def assert_skips_work(jitted: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Asserts that no conditional, of statefx or of `lax`, computes an expensive branch that is not taken.

    >>> import jax, jax.numpy as jnp, statefx, statefx.testing
    >>> def lane(w, x):
    ...     return statefx.cond(x[0] > 0, lambda: jnp.tanh(x @ w), lambda: x, strategy="cond")
    >>> statefx.testing.assert_skips_work(jax.vmap(lane, (None, 0)), jnp.ones((128, 128)), jnp.ones((256, 128)))

    Expensive means a million FLOPs or 1 MiB in all, and more than a few operations for each lane. Put `vmap` and
    `grad` inside the step; the derivatives of a conditional are judged too. So is a select that "auto" chose, but a
    plain `jnp.where` is not: `statefx.explain` lists those in `skippable`.

    Args:
        jitted: The result of `jax.jit` or `nnx.jit`, or a plain function.
        *args: The step's arguments. Arrays may be `jax.ShapeDtypeStruct`s.
        **kwargs: The step's keyword arguments.

    Raises:
        AssertionError: If such a branch runs; or if, under `vmap`, skipping it costs fetching whole lanes of state
            and putting them back, or the compiled program cannot be read to tell.
    """
    report = explain(jitted, *args, **kwargs)
    moves_lanes = any(site.lanes and site.lowering != "select" for site in report.sites)
    if moves_lanes and report.copies is None:
        raise AssertionError(_UNKNOWN)
    round_trips = [copy for copy in report.copies or [] if copy.is_waste and copy.how == "round trip"]
    _fail_on(
        {
            "Conditionals compute every branch": [
                site for site in most_expensive_first(report.sites) if site.wastes_work
            ],
            "vmap turned conditionals into selects": [select for select in report.selects if select.wastes_work],
            "Skipping lanes moves more than they change": round_trips if moves_lanes else [],
        }
    )


def _fail_on(findings: dict[str, Sequence[Finding]]) -> None:
    if sections := [section(title, found) for title, found in findings.items() if found]:
        raise AssertionError("\n".join(sections))
