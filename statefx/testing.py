"""Assertions about a compiled step, for a project's own tests. They never run the step."""

from collections.abc import Callable, Sequence
from typing import Any

from statefx._explain.explanation import explain
from statefx._explain.report import Finding, most_expensive_first, section

__all__ = ["assert_in_place", "assert_skips_work"]

_UNKNOWN = "Whether the step copies is unknown: the compiled program could not be read."


def assert_in_place(jitted: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Asserts that the step updates its large state in place.

    >>> import jax, jax.numpy as jnp, statefx, statefx.testing
    >>> step = jax.jit(lambda i, memory: statefx.periodic_reset(i, memory, every=1000), donate_argnums=1)
    >>> statefx.testing.assert_in_place(step, 0, jax.ShapeDtypeStruct((4096, 4096), jnp.float32))

    State is an argument of 1 MiB or more that is donated, or whose next value is an output. An argument that is only
    read may be copied, and so may state inside a branch, as when a target network takes the online one's weights.

    Put `vmap` and `grad` inside the step. Under `vmap`, lanes of state must not be fetched and put back whole in
    order to write to a part of them.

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
    `grad` inside the step; the derivatives of a conditional are judged too.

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
