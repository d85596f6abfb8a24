"""The statements of a random program that hold no others. Each gives the entries of the state that it changes."""

from typing import Any, NamedTuple

import numpy as np
from frameworks import WIDTH
from program_cells import cell
from program_rules import ruled
from program_types import narrow, weak

ROWS = 96  # With fewer, a lane's buffer is too small to be written in place.


class Scope(NamedTuple):
    """What a statement reads beside the state."""

    api: Any
    weights: dict  # The matrix "w", the rows of "table", three "experts", and maybe a "gain".
    controls: tuple  # Small integers, which decide every branch, trip and index.
    guard: Any = 1.0  # Negative in a branch that is not taken, and on a trip past the last.
    is_on_devices: bool = False


class Step(NamedTuple):
    kind: str
    control: int = 0
    strategy: str = "auto"
    variant: int = 0  # From 0 to 5, for the kinds that come in several forms.
    dtype: str = "float16"  # For "narrow" and "weak".


def changes(step, scope, state):
    api, np_, (w, table, experts) = scope.api, scope.api.np, (scope.weights[k] for k in ("w", "table", "experts"))
    x, y, buffer, count = (state[name] for name in ("x", "y", "buffer", "count"))
    c, options = scope.controls[step.control], {"strategy": step.strategy}
    match step.kind:
        case "layer":
            return {"x": np_.tanh(x @ w)}
        case "tied":
            return {"x": np_.sin(w @ x + y @ w) * w[0] + w.sum() / 4}
        case "shared":
            return {"y": np_.tanh(w @ w)[1]}
        case "constant":
            return {"y": np_.ones(WIDTH)}
        case "scale":
            return {"x": x * np_.cos(y)}
        case "swap":
            return {"x": y, "y": x}
        case "copy":
            return {"y": x}
        case "poison":
            return {"x": np_.sin(x * w[0] * np_.sqrt(scope.guard if api.skips_branches else 1.0))}
        case "count":
            return {"count": count + 1}
        case "leaves":
            return {"rest": {name: next_leaf(api, name, leaf) for name, leaf in state["rest"].items()}}
        case "rule":
            return {"x": api.tanh_by_rule(x @ api.tanh_by_rule(w))}
        case "scratch":
            return {"x": api.twice_in_scratch(np_.sin, x @ w)}
        case "solve":
            return {"x": api.solve_triangle(np_.tril(np_.tanh(w), -1) + 2 * np_.eye(WIDTH), x)}
        case "root":
            return {"x": api.square_root(1 + x * x + w[0] ** 2) - 1}
        case "embed":
            return {"x": np_.sin(x + table[c] * table[1])}
        case "embed_many":
            return {"x": np_.sin(x @ table[np_.stack([c, count, c])] + api.read_window(table, 30 * c, 2)[1])}
        case "dispatch":
            return {"x": api.dispatch(c - 1, lambda own, x: np_.tanh(x @ own + y @ w), experts, x, **options)}
        case "dispatch_write":
            write = lambda own, buffer: api.write("set", buffer, count, np_.sin(x @ own))
            return {"buffer": api.dispatch(c, write, experts, buffer, **options)}
        case "set_row":
            return {"buffer": api.write("set", buffer, c, x)}
        case "set_fixed":
            return {"buffer": api.write("set", buffer, np.s_[1:3, 1], x[:2])}
        case "set_or_drop":
            return {"buffer": api.write("set", buffer, c * (ROWS // 2), y)}
        case "add_rows":
            return {"buffer": api.write("add", buffer, np_.stack([c, count, -1 - c]), w * x[None])}
        case "set_window":
            return {"buffer": api.write_window(buffer, c * (ROWS // 2), np_.stack([x, y]))}
        case "exchange":
            return {"buffer": api.write("set", buffer, count, x), "x": buffer[c]}
        case "move_row":
            return {"buffer": api.write("set", buffer, c, np_.sin(buffer[c + 1]))}
        case "read_row":
            return {"x": np_.sin(x + buffer[c])}
        case "read_slices":
            return {"y": buffer[1:6:2, 0] * np_.cos(api.read_window(buffer, c * (ROWS // 2), 2)[1])}
        case "read_rows":
            return {"x": np_.sin(x @ buffer[np_.stack([c, count, -1 - c])])}
        case "read_all":
            return {"y": np_.sin((buffer * table).sum(0) / 4)}
        case "replace":
            return {"buffer": buffer / 2 + table * np_.cos(x)[None]}
        case "snapshot":
            return {"spare": buffer}
        case "keep_old":
            return {"spare": buffer, "buffer": api.write("add", buffer, c, x)}
        case "swap_buffers":
            return {"spare": api.write("set", buffer, c, y), "buffer": state["spare"]}
        case "use_spare":
            return {"spare": api.write("set", state["spare"], count, buffer[c]), "y": state["spare"][c]}
        case "reset":
            return api.reset_if(c % 2 == 1, {"x": x, "buffer": buffer}, 0.5, **options)
        case "reset_rows":
            return {"buffer": api.reset_if((c + np.arange(ROWS)) % 5 == 0, buffer, 0.25, axis=0, **options)}
        case "periodic":
            return api.periodic_reset(c, {"y": y, "count": count}, every=2, **options)
        case "stored":
            return dict.fromkeys("xy", np_.sin(x + y))
        case "masked":
            mask, layer = (c + np.arange(ROWS).reshape(4, -1)) % 5 < c, lambda rows: np_.tanh(rows @ w) * x[None, None]
            return {"buffer": api.when_each(mask, layer, buffer.reshape(4, -1, WIDTH), **options).reshape(ROWS, WIDTH)}
        case "top_k":
            choices, expert = (c * np.arange(2 * ROWS).reshape(-1, 2)) % 4, lambda own, rows: np_.tanh(rows @ own)
            return {"buffer": api.dispatch_each(choices, expert, experts, buffer[:, None], **options).mean(1)}
        case "gate" | "flip" | "shift" | "largest":
            return {"x": np_.sin(x + along_tensor_axis(step.kind, api, np_.concatenate([x @ w, y, w @ y, x * y])))}
        case "psum":
            return {"x": np_.sin(x + api.psum(y * x) / 4)}
        case "pmean":
            return {"y": api.like(api.pmean(np_.tanh(x @ w)), y)}  # Or a plain scan would refuse the new type.
        case "psum_in_rule":
            return {"x": np_.sin(api.identity_by_psum(x) @ w)}
        case _:
            return {"narrow": narrow, "weak": weak, "ruled": ruled, "cell": cell}[step.kind](step, scope, state)


def along_tensor_axis(kind, api, hidden):
    """Moves elements along a dimension that the mesh axis "t" splits, so that the compiler adds collectives."""
    hidden, np_ = api.split(hidden, 0, "t"), api.np
    if kind == "gate":
        moved = np_.multiply(*np_.split(hidden, 2))
    elif kind == "largest":
        moved = api.largest(hidden, WIDTH)
    else:
        moved = np_.flip(hidden) if kind == "flip" else hidden[1:] - hidden[:-1]
    return api.split(moved, None, "t")[:WIDTH]


def next_leaf(api, name, leaf):
    if name == "key":
        return api.fold_in(leaf, 1)
    if name == "float8":
        return api.np.where(leaf < 12, leaf + leaf, np.ones((), leaf.dtype))
    return ~leaf if name == "bool" else -leaf if name == "bfloat16" else leaf + np.ones((), leaf.dtype)


KINDS = (
    *("layer", "tied", "shared", "constant", "scale", "swap", "copy", "poison", "count", "leaves"),
    *("rule", "scratch", "solve", "root", "embed", "embed_many", "dispatch", "dispatch_write"),
    *("set_row", "set_fixed", "set_or_drop", "add_rows", "set_window", "exchange", "move_row"),
    *("read_row", "read_slices", "read_rows", "read_all", "replace", "reset", "reset_rows", "periodic"),
    *("snapshot", "keep_old", "swap_buffers", "use_spare", "stored", "masked", "top_k"),
)
TALLIED = ("narrow", "weak")  # A program that has one of these also has a "tally" and a "gain".
SELF_CONTAINED = (*TALLIED, "ruled", "cell")  # Each holds a conditional or a loop of its own.
ALONG_TENSOR_AXIS = ("gate", "flip", "shift", "largest")
COLLECTIVES = ("psum", "pmean", "psum_in_rule")
