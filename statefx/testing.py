"""Assertions about a compiled step, for a project's own tests. They never run the step."""

from collections.abc import Callable
from typing import Any

from statefx._explain.explaining import explain
from statefx._explain.report import section

__all__ = ["assert_in_place", "assert_skips_work"]


def assert_in_place(jitted: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Asserts that no argument of 1 MiB or more is copied on a step that skips its branches.

    >>> import jax, jax.numpy as jnp, statefx, statefx.testing
    >>> step = jax.jit(lambda i, memory: statefx.periodic_reset(i, memory, every=1000), donate_argnums=1)
    >>> statefx.testing.assert_in_place(step, 0, jax.ShapeDtypeStruct((4096, 4096), jnp.float32))
    """
    report = explain(jitted, *args, **kwargs)
    if report.copies is None:
        raise AssertionError("Whether the step copies is unknown: the compiled program could not be read.")
    _fail_on(
        {
            "Large arguments are copied": [copy for copy in report.copies if copy.every_step and copy.path],
            "State is not donated": [state for state in report.undonated if state.kept],
        }
    )


def assert_skips_work(jitted: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Asserts that no conditional, of statefx or of `lax`, computes an expensive branch that is not taken.

    Expensive means a million FLOPs or 1 MiB in all, and more than a few operations for each lane.
    """
    report = explain(jitted, *args, **kwargs)
    _fail_on(
        {
            "Conditionals compute every branch": [site for site in report.sites if site.wastes_work],
            "vmap turned conditionals into selects": [select for select in report.selects if select.wastes_work],
        }
    )


def _fail_on(findings: dict[str, list[Any]]) -> None:
    if sections := [section(title, found) for title, found in findings.items() if found]:
        raise AssertionError("\n".join(sections))
