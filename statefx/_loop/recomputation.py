"""What it takes to run a trip a second time: no effect may fire again, and the results must be the same."""

from collections.abc import Iterator, Sequence

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import analysis, arrays, effects, jaxprs, source, table
from statefx._jaxpr.table import Kind
from statefx._lanes import draws
from statefx._loop.loop import Loop


def part(jaxpr: Jaxpr, wanted: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """What a second run needs to give the wanted outputs, and which of the inputs it reads."""
    jaxpr = jaxprs.only(effects.quiet(jaxpr), arrays.positions(wanted))
    everything = [True] * sum(wanted)
    return jax_core.dce(jaxpr, everything, keep=True)[0], jax_core.dce(jaxpr, everything, keep=False)[1]


def again(loop: Loop, jaxpr: Jaxpr) -> Jaxpr:
    """All of a part of the loop's body, for a second run."""
    jaxpr, _ = part(jaxpr, [True] * len(jaxpr.out_avals))
    refuse_unrepeatable(loop, jaxpr)
    return jaxpr


def refuse_unrepeatable(loop: Loop, jaxpr: Jaxpr) -> None:
    """Raises if `jaxpr`, a part of the loop's body, has results that a second run would not give."""
    for eqn in _leaves(jaxpr):
        if any(map(effects.is_outward, eqn.effects)) or table.kind(eqn) is Kind.STATEFUL_RANDOM:
            raise ValueError(
                f"The gradient of the loop at {loop.site.source} runs trips again, but needs the result of "
                f"{eqn.primitive.name} at {source.of(eqn, 'a line in its body')}, which a second run need not "
                "repeat. If the result depends only on the arguments, use jax.pure_callback, or jax.random with a "
                "key; if not, compute it before the loop, or use jax.jvp."
            )


def depends_on_batch(jaxpr: Jaxpr) -> bool:
    """Whether a lane might get other results if it ran again beside other lanes."""
    return draws.depend_on_batch(jaxpr) or analysis.contains(jaxpr, [Kind.UNKNOWN])


def _leaves(jaxpr: Jaxpr) -> Iterator[Eqn]:
    return (eqn for eqn in jaxprs.distinct_eqns(jaxpr) if not jaxprs.children(eqn))
