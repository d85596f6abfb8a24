"""Compares a random program with the oracle."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import program_models
from frameworks import FRAMEWORKS, WIDTH
from helpers import assert_close
from mesh.device_paths import stranded
from program_apis import Oracle, Ours
from program_blocks import run_pure, statements
from program_collectives import may_be_refused
from program_sizes import on_device, preferring, taken_for_large
from program_steps import ROWS, TALLIED, Scope
from program_transforms import FLOATS, Devices, Vmap, pattern, transformed
from program_types import GAIN

COMPILER_OPTIONS = {"xla_cpu_parallel_codegen_split_count": 1, "xla_cpu_prefer_vector_width": 128}

# Each program is compiled once and run on all of these. Their sums cover each share of lanes that `Vmap` varies.
CONTROLS = [(1, 1, 3), (0, 0, 0), (2, 3, 1), (3, 2, 2), (4, 0, 1), (1, 3, 0)]


def inputs(program):
    weights = {
        "w": pattern(10, WIDTH, WIDTH),
        "table": pattern(11, ROWS, WIDTH),
        "experts": pattern(12, 3, WIDTH, WIDTH),
    }
    rest = {
        "bool": np.array([True, False]),
        "bfloat16": np.ones((), jnp.bfloat16),
        "float8": np.array([1, 3], jnp.float8_e4m3fn),
        "uint8": np.uint8([1, 255]),
        "weak": np.float32(1),
        "key": np.uint32([0, 7]),
        "empty": np.ones((0, 2), np.float32),
    }
    floats = dict(zip(FLOATS, [*pattern(13, 2, WIDTH), *pattern(14, 2, ROWS, WIDTH)]))
    if any(statement.kind in TALLIED for statement in statements([program.block])):
        weights["gain"], floats["tally"] = GAIN, np.float32(0)
    return weights, floats | {"count": np.int32(0), "rest": {name: rest[name] for name in program.leaves}}


def as_function(program):
    fun = functools.partial(run_pure, program.block)
    if program.framework:
        (framework,) = (each for each in FRAMEWORKS if each.__name__ == program.framework)
        # Linen, and a stream that lanes share, draw other keys than a Python `if`.
        has_draws = program.framework != "Linen" and not {Vmap, Devices} & set(map(type, program.transforms))
        fun = program_models.as_function(framework, program.block, has_draws)
    return functools.reduce(transformed, program.transforms, fun)


def as_ours(state):
    """Gives the leaves the types that NumPy lacks."""
    special = {"key": jax.random.wrap_key_data, "weak": lambda x: jnp.asarray(float(x))}
    rest = {name: special.get(name, jax.device_put)(leaf) for name, leaf in state["rest"].items()}
    return jax.device_put(state) | {"rest": rest}


def on_mesh(axes):
    if not axes:
        return contextlib.nullcontext()
    names, sizes, kinds = zip(*axes)
    return jax.set_mesh(jax.make_mesh(sizes, names, axis_types=tuple(jax.sharding.AxisType[k.title()] for k in kinds)))


def check(program):
    """Raises unless statefx agrees with the oracle, or refuses with good reason. Returns whether the program ran."""
    fun, (weights, state) = as_function(program), inputs(program)
    api = Ours(has_forward_mode=any(getattr(each, "mode", None) == "jvp" for each in program.transforms))
    ours = lambda weights, controls, state: fun(Scope(api, weights, controls), state)
    our_weights, our_state = jax.device_put(weights), as_ours(state)

    def oracle(controls):
        """It computes in float64. No statement changes a dtype of the state, so the inputs have the right ones."""
        wide = jax.tree.map(np.float64, {name: state[name] for name in (*FLOATS, "tally") if name in state})
        out = fun(Scope(Oracle(), jax.tree.map(np.float64, weights), controls), state | wide)
        return as_ours(jax.tree.map(lambda new, old: np.asarray(new, old.dtype), out, state))

    all_controls = [tuple(map(np.int32, each)) for each in (CONTROLS[2:3] if program.lowering == "eager" else CONTROLS)]
    with preferring(program.lowering), on_device(program.device), taken_for_large(program.is_large):
        try:
            if program.lowering != "eager":
                with on_mesh(program.mesh):
                    args = our_weights, all_controls[0], our_state
                    ours = jax.jit(ours, keep_unused=bool(program.mesh)).lower(*args).compile(COMPILER_OPTIONS)
                    assert not (program.mesh and stranded(ours, args)), "it might hang"
        except ValueError as error:
            if "wait for devices that never come" in str(error) and may_be_refused(program):
                return False
            raise
        for controls in all_controls:
            want = oracle(controls)  # First, since it raises where devices part ways, and JAX would hang.
            with on_mesh(program.mesh):
                got = ours(our_weights, jax.device_put(controls), our_state)
            assert_close(got, want, 3e-4)
    return True
