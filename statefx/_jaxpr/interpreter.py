"""The one interpreter: it changes the equations of a jaxpr, at any depth.

There are two ways in. `edit` swaps equations for others of the same types, and traces nothing. `run`
evaluates a jaxpr under the current trace, and lets a rule compute any equation in its own way. This
rule turns each sine into a cosine, also in loops and branches:

    def rule(eqn, values):
        if eqn.primitive is lax.sin_p:
            return [lax.cos(*values)]
        if can_open(eqn):
            return reopen(eqn, values, lambda body: lambda *args: run(body, args, rule))
        return None

Both keep source lines and name scopes. An equation that `can_open` does not know is bound as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Literal, Primitive

from statefx._compat import jax_binding, jax_core, jax_hijax
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import table
from statefx._jaxpr.table import Kind

Values = list[Any]  # Arrays, tracers, NumPy constants or Refs.
Rule = Callable[[Eqn, Values], Sequence[Any] | None]
Opener = Callable[[Jaxpr], Callable[..., Values]]
Rebuild = Callable[[Eqn, Values, Opener], Values]


def edit(jaxpr: Jaxpr, replace: Callable[[Eqn], list[Eqn]]) -> Jaxpr:
    """Swaps each equation, innermost first, for `replace(eqn)`. What is unchanged keeps its identity."""
    # Calls of one jitted function share a jaxpr. They still do afterwards, and it is visited once.
    edited: dict[Jaxpr, Jaxpr] = {}

    def visit(body: Jaxpr) -> Jaxpr:
        if body not in edited:
            eqns = [new for eqn in body.eqns for new in replace(_map_params(eqn, visit))]
            edited[body] = body if _same(eqns, body.eqns) else jax_core.with_body(body, eqns=eqns)
        return edited[body]

    return visit(jaxpr)


def with_bodies(eqn: Eqn, replace: Callable[[Jaxpr], Jaxpr]) -> Eqn:
    """The equation with `replace(body)`, of the same types, for each jaxpr in it. Itself if none changes."""

    def visit(param: Jaxpr) -> Jaxpr:
        body = jax_core.closed(param)
        new = replace(body)
        return param if new is body else jax_binding.like(param, new)

    return _map_params(eqn, visit)


def _map_params(eqn: Eqn, visit: Callable[[Jaxpr], Jaxpr]) -> Eqn:
    def mapped(param: Any) -> Any:
        if isinstance(param, tuple):  # A linear solve has its jaxprs in a named one.
            items = tuple(map(mapped, param))
            return param if _same(items, param) else getattr(param, "_make", tuple)(items)
        return visit(param) if jax_core.is_jaxpr(param) else param

    is_checkpoint = table.kind(eqn) is Kind.CHECKPOINT
    old = jax_hijax.checkpoint_params(eqn) if is_checkpoint else eqn.params
    params = {name: mapped(param) for name, param in old.items()}
    if _same(list(params.values()), list(old.values())):
        return eqn
    return jax_hijax.with_checkpoint_params(eqn, params) if is_checkpoint else eqn.replace(params=params)


def _same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b))


def run(jaxpr: Jaxpr, args: Sequence[Any], rule: Rule, consts: Sequence[Any] | None = None) -> Values:
    """Evaluates a jaxpr. `rule(eqn, values)` gives an equation's results, or None to bind it as it is."""
    body = jaxpr.jaxpr
    env = dict(zip(body.constvars, jaxpr.consts if consts is None else consts, strict=True))
    env.update(zip(body.invars, args, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else env[atom]

    # Outside `jit` the values are real arrays, so each is let go after its last use.
    last_use: dict[Any, Eqn | None] = {
        var: eqn for eqn in body.eqns for var in eqn.invars if not isinstance(var, Literal)
    }
    last_use.update((var, None) for var in body.outvars if not isinstance(var, Literal))
    for eqn in body.eqns:
        values = list(map(read, eqn.invars))
        with jax_binding.as_if_at(eqn):
            results = rule(eqn, values)
            if results is None:
                results = bind(eqn, values)
        env.update(zip(eqn.outvars, results, strict=True))
        for var in eqn.invars:
            if not isinstance(var, Literal) and last_use[var] is eqn:
                env.pop(var, None)
    return list(map(read, body.outvars))


def bind(eqn: Eqn, values: Sequence[Any]) -> Values:
    """Applies an equation to these values."""
    return jax_binding.bind(eqn, values)


def can_open(eqn: Eqn) -> bool:
    """Whether `reopen` knows the equation."""
    return _rebuild_of(eqn) is not None


def reopen(eqn: Eqn, values: Sequence[Any], opened: Opener) -> Values:
    """Applies an equation with `opened(body)`, which may close over new values, in place of each body.

    The derivative rules of a `custom_jvp` or `custom_vjp` stay as they are.
    """
    rebuild = _rebuild_of(eqn)
    assert rebuild is not None, f"{eqn.primitive} cannot be opened"
    return list(rebuild(eqn, list(values), opened))


def register(primitive: Primitive, rebuild: Rebuild) -> None:
    """Teaches `reopen` a primitive of a higher layer."""
    _REGISTERED[primitive] = rebuild


def _rebuild_of(eqn: Eqn) -> Rebuild | None:
    # The branches of `lax.platform_dependent` can each be lowered for one platform only.
    if eqn.params.get("branches_platforms") is not None:
        return None
    # In the hijax form, the code of a function with a custom rule cannot close over new values.
    if table.kind(eqn) in table.CUSTOM_RULES and jax_hijax.replaced(eqn):
        return None
    return _REGISTERED.get(eqn.primitive) or _BY_KIND.get(table.kind(eqn))


def _only_body(eqn: Eqn) -> Jaxpr:
    (body,) = filter(jax_core.is_jaxpr, eqn.params.values())
    return jax_core.closed(body)


def _call(eqn: Eqn, values: Values, opened: Opener) -> Values:
    def constrain(arrays: Values, param: str) -> Values:
        shardings = eqn.params.get(param, [None] * len(arrays))
        return [
            lax.with_sharding_constraint(x, sharding) if isinstance(sharding, jax.NamedSharding) else x
            for x, sharding in zip(arrays, shardings)
        ]

    with jax.named_scope(eqn.params.get("name", "call")):
        results = opened(_only_body(eqn))(*constrain(values, "in_shardings"))
    return constrain(results, "out_shardings")


def _checkpoint(eqn: Eqn, values: Values, opened: Opener) -> Values:
    """Not through `jax.checkpoint`, which would forget that this is a recomputation, and so drop its barrier."""
    params = dict(jax_hijax.checkpoint_params(eqn))
    fun = opened(jax_core.closed(params["jaxpr"]))
    body, extra = jax_core.trace_open(fun, list(map(jax.typeof, values)), "a checkpoint")
    params["jaxpr"] = jax_binding.like(params["jaxpr"], body)
    if isinstance(flags := params.get("prevent_cse"), tuple):  # It has one flag for each operand.
        params["prevent_cse"] = (any(flags),) * len(extra) + flags
    return bind(jax_hijax.with_checkpoint_params(eqn, params), [*extra, *values])


def _cond(eqn: Eqn, values: Values, opened: Opener) -> Values:
    index, *operands = values
    return lax.switch(index, [opened(branch) for branch in eqn.params["branches"]], *operands)


def _scan(eqn: Eqn, values: Values, opened: Opener) -> Values:
    fixed, carried = jax_core.scan_counts(eqn)
    consts, init, xs = values[:fixed], values[fixed : fixed + carried], values[fixed + carried :]
    body = opened(eqn.params["jaxpr"])

    def step(carry: Values, x: Values) -> tuple[Values, Values]:
        results = body(*consts, *carry, *x)
        return results[:carried], results[carried:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = jax_core.scan(step, init, xs, **options)
    return [*carry, *ys]


def loop_parts(eqn: Eqn, values: Values, opened: Opener) -> tuple[Callable[..., Any], Callable[..., Values], Values]:
    """The `cond_fun`, `body_fun` and `init` of a `lax.while_loop` equation."""
    body_start = eqn.params["cond_nconsts"]
    carry_start = body_start + eqn.params["body_nconsts"]
    test, body = opened(eqn.params["cond_jaxpr"]), opened(eqn.params["body_jaxpr"])
    return (
        lambda carry: test(*values[:body_start], *carry)[0],
        lambda carry: body(*values[body_start:carry_start], *carry),
        values[carry_start:],
    )


def is_batched_loop(eqn: Eqn) -> bool:
    """Whether a `vmap` has given a `lax.while_loop` equation a test for each lane."""
    return table.kind(eqn) is Kind.WHILE and bool(eqn.params["cond_jaxpr"].out_avals[0].shape)


def _while(eqn: Eqn, values: Values, opened: Opener) -> Values:
    test, body, init = loop_parts(eqn, values, opened)
    if not is_batched_loop(eqn):
        return lax.while_loop(test, body, init)

    # `lax.while_loop` takes only a scalar test, so this spells out how JAX lowers one for each lane.
    def masked(carry: Values) -> Values:
        going = test(carry)
        spread = lambda x: lax.broadcast_in_dim(going, jax.typeof(x).shape, range(going.ndim))
        return [lax.select(spread(old), new, old) for new, old in zip(body(carry), carry)]

    return lax.while_loop(lambda carry: test(carry).any(), masked, init)


def _custom_call(eqn: Eqn, values: Values, opened: Opener) -> Values:
    return jax_binding.bind_custom_call(eqn, values, opened(_only_body(eqn)))


def _shard_map(eqn: Eqn, values: Values, opened: Opener) -> Values:
    body = opened(_only_body(eqn))
    mapped = jax.shard_map(
        lambda *args: tuple(body(*args)),
        axis_names=eqn.params["newly_manual_axes"],
        **{name: eqn.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")},
    )
    return list(mapped(*values))


_REGISTERED: dict[Primitive, Rebuild] = {}
_BY_KIND: dict[Kind, Rebuild] = {
    Kind.CALL: _call,
    Kind.CHECKPOINT: _checkpoint,
    Kind.COND: _cond,
    Kind.SCAN: _scan,
    Kind.WHILE: _while,
    Kind.CUSTOM_JVP: _custom_call,
    Kind.CUSTOM_VJP: _custom_call,
    Kind.SHARD_MAP: _shard_map,
}
