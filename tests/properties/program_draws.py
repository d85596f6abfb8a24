"""A random program, and how a seed becomes one."""

import os
import random
from typing import NamedTuple

import jax
import program_models
import program_steps
from frameworks import FRAMEWORKS
from program_apis import POLICIES
from program_blocks import Nest, statements
from program_sizes import DEVICES
from program_steps import ALONG_TENSOR_AXIS, COLLECTIVES, SELF_CONTAINED, Step
from program_transforms import FLOATS, Derivative, Devices, Vmap, Wrap
from program_types import DTYPES


class Program(NamedTuple):
    block: list
    transforms: list  # The innermost first.
    lowering: str | None = None  # For every "auto" that can take it. "eager" runs outside `jit`.
    device: str = "cpu"
    is_large: bool = False
    leaves: tuple = ()  # More state, of other types.
    framework: str | None = None
    mesh: tuple = ()  # The name, size and kind of each axis.


# Here and below, what is listed twice is drawn twice as often.
KINDS = program_steps.KINDS + SELF_CONTAINED
NESTS = ("when", "cond", "switch", "while", "while", "scan", "call", "rewrite")
STRATEGIES = ("auto", "auto", "gather", "select", "loop", "cond")
LOWERINGS = (None, "gather", "gather", "select", "loop", "cond")
AGREEMENTS = (None, None, None, "pmax", "psum", "constant")
WEIGHTS = ("w", "table", "experts")
LEAVES = ("bool", "bfloat16", "float8", "uint8", "weak", "key", "empty")
FRAMEWORK_NAMES = tuple(framework.__name__ for framework in FRAMEWORKS)


def subset(rng, items, least=0):
    return tuple(sorted(rng.sample(items, rng.randint(least, len(items)))))


def step(rng, kinds):
    drawn = Step(rng.choice(kinds), rng.randrange(3), rng.choice(STRATEGIES))
    return drawn._replace(variant=rng.randrange(6), dtype=rng.choice(DTYPES)) if drawn.kind in SELF_CONTAINED else drawn


def steps(rng, kinds, least, most):
    return [step(rng, kinds) for _ in range(rng.randint(least, most))]


def nest(rng, kind, draw_block):
    blocks = [draw_block() for _ in range({"cond": 2, "switch": rng.randint(1, 3)}.get(kind, 1))]
    return Nest(kind, blocks, rng.randrange(3), rng.choice(STRATEGIES), rng.randrange(4))


def among(rng, block, statement):
    place = rng.randint(0, len(block))
    return [*block[:place], statement, *block[place:]]


def block(rng, depth, kinds, is_outermost=False):
    """Some steps, with at most one nest among them, since time to compile grows with each."""
    if not depth or not (is_outermost or rng.random() < 0.5):
        return steps(rng, kinds, 0 if depth and rng.random() < 0.3 else 1, 3)
    kind = rng.choice(NESTS)
    is_pure = kind in ("scan", "call", "rewrite")
    inner = tuple(each for each in kinds if not (is_pure and each in program_models.KINDS))
    needs_nest = kind == "rewrite" or (kind == "call" and is_outermost)  # Neither is control flow itself.
    drawn = nest(rng, kind, lambda: block(rng, max(depth - 1, needs_nest), inner, needs_nest))
    return among(rng, steps(rng, kinds, 0, 1 if is_outermost else 2), drawn)


def block_on_devices(rng, depth, kinds):
    """As `block`, with a step in the innermost nest, and predicates that devices may agree on."""
    if not depth:
        return steps(rng, kinds, 1, 2)
    kind = rng.choice(["when", "cond", "switch", "while", "while"] + ["scan", "call"] * ("module" not in kinds))
    drawn = nest(rng, kind, lambda: block_on_devices(rng, depth - 1, kinds))
    agreed = None if kind in ("scan", "call") else rng.choice(AGREEMENTS)
    return among(rng, steps(rng, kinds, 0, 1), drawn._replace(agreed=agreed))


def vmap(rng):
    controls = rng.choice([(0, 1, 2)] * 4 + [(0, 1), (0, 2), (1, 2), (0,), (1,), (2,), ()])
    state = (*FLOATS, "count", "rest")
    mapped = rng.choice([state, subset(rng, (*state, *WEIGHTS, "gain"))])
    return Vmap(rng.choice([3, 8, 17, 3, 8, 17, 1]), controls, mapped, rng.randrange(2))


def derivative(rng):
    of, reads = (rng.choice([names, subset(rng, names, 1)]) for names in ((*WEIGHTS, *FLOATS), FLOATS))
    return Derivative(rng.choice(["grad", "grad", "jvp"]), of, reads)


def wrap(rng):
    return Wrap(rng.choice(["jit", "scan", *POLICIES]))


def shuffled(rng, items):
    return rng.sample(items, len(items))


def transforms(rng):
    """At most two derivatives, since central differences lose digits with each."""
    counts = {vmap: [0, 1, 1, 1, 1, 2], derivative: [0, 0, 1, 1, 1, 1, 2], wrap: [0, 0, 1]}
    return shuffled(rng, [kind(rng) for kind in counts for _ in range(rng.choice(counts[kind]))])


def compiled_somehow(rng, block, transforms, may_be_eager=True, **options):
    lowering = "eager" if may_be_eager and rng.random() < 0.04 else rng.choice(LOWERINGS)
    return Program(block, transforms, lowering, rng.choice(list(DEVICES)), rng.random() < 0.5, **options)


def pure(rng):
    drawn = block(rng, rng.choice([1, 2, 2, 3]), KINDS, is_outermost=True)
    return compiled_somehow(rng, drawn, transforms(rng), leaves=subset(rng, LEAVES))


def in_a_model(rng):
    drawn = block(rng, 2, program_models.KINDS * 5 + KINDS, is_outermost=True)
    return compiled_somehow(rng, drawn, transforms(rng), leaves=("bfloat16",), framework=rng.choice(FRAMEWORK_NAMES))


def self_contained(rng):
    """A short program under `vmap` and a derivative, which is where most self-contained steps can go wrong."""
    drawn = among(rng, steps(rng, KINDS, 0, 1), step(rng, (*SELF_CONTAINED, "narrow", "ruled")))
    stack = [vmap(rng), *[wrap(rng)] * rng.randrange(2), derivative(rng)]
    return compiled_somehow(rng, drawn, rng.choice([stack, shuffled(rng, stack)]))


def on_devices(rng):
    framework = rng.choice(FRAMEWORK_NAMES) if rng.random() < 0.3 else None
    kinds = COLLECTIVES * rng.choice([0, 4, 12]) + program_steps.KINDS + ("module",) * (3 if framework else 0)
    drawn = block_on_devices(rng, rng.choice([1, 1, 2]), kinds)
    devices = Devices(
        rng.choice(["shard_map", "shard_map", "unchecked", "pmap"]),
        rng.choice([2, 4]),
        rng.choice([(0, 1, 2), (), (0,), (1,), (2,)]),
        rng.choice([(), subset(rng, WEIGHTS)]),
    )
    stack = shuffled(rng, [devices, *(kind(rng) for kind in (vmap, derivative) if rng.random() < 0.5)])
    return compiled_somehow(rng, drawn, stack, may_be_eager=False, leaves=("bfloat16",), framework=framework)


def on_a_mesh(rng):
    """All steps lie in one nest with lanes: with an explicit axis, JAX refuses many of them under a plain `vmap`."""
    kinds = [rng.choice(["auto", "explicit"]) for _ in range(2)]
    mesh = rng.choice([(("d", 4, kinds[0]),), (("d", 2, kinds[0]), ("t", 2, kinds[1]))])
    drawn = nest(rng, rng.choice(["when", "cond", "switch", "while"]), lambda: block(rng, 1, program_steps.KINDS))
    drawn = drawn._replace(
        blocks=(drawn.blocks * 2)[:2] if len(drawn.blocks) == 1 and drawn.kind == "switch" else drawn.blocks
    )
    # JAX looks up no row in a table that an explicit axis splits.
    automatic = [name for name, _, kind in mesh if kind == "auto"]
    split = (("table", rng.choice(automatic)),) if automatic and rng.random() < 0.7 else ()
    lanes = Vmap(rng.choice([8, 24]), (0, 1, 2), (*FLOATS, "count", "rest"), rng.randrange(2), split)
    stack = [*[wrap(rng)] * (rng.random() < 0.3), lanes, *[derivative(rng)] * rng.randrange(2)]
    return compiled_somehow(rng, [drawn], stack, may_be_eager=False, leaves=subset(rng, LEAVES), mesh=mesh)


def beside_a_tensor_axis(rng):
    """As `on_a_mesh`, with steps that make the compiler add collectives, and often with all the work on one device."""
    mesh = (("d", 2, rng.choice(["auto", "explicit"])), ("t", 2, rng.choice(["auto", "auto", "explicit"])))
    # JAX refuses the other steps along an explicit axis.
    moves = ALONG_TENSOR_AXIS if mesh[1][2] == "auto" else ("gate",)
    inner = lambda: among(rng, block(rng, 1, program_steps.KINDS + moves * 8), step(rng, moves))
    drawn = nest(rng, rng.choice(["when", "cond", "while"]), inner)
    lanes = Vmap(rng.choice([8, 24]), (0, 1, 2), (*FLOATS, "count", "rest"), rng.randrange(2), (), rng.random() < 0.6)
    stack = [*[wrap(rng)] * (rng.random() < 0.3), lanes, *[derivative(rng)] * rng.randrange(2)]
    return compiled_somehow(rng, [drawn], stack, may_be_eager=False, mesh=mesh)


def is_beyond_jax(program):
    """With or without statefx, JAX 0.10 raises for a Ref under a second derivative, or in a recomputed scan."""
    kinds = {statement.kind for statement in statements([program.block])}
    kinds |= {each.kind for each in program.transforms if isinstance(each, Wrap)}
    order = sum(isinstance(each, Derivative) for each in program.transforms)
    is_recomputed = order and "scan" in kinds and not kinds.isdisjoint(POLICIES)
    return jax.__version_info__ < (0, 11) and "scratch" in kinds and (order > 1 or is_recomputed)


# Seeds take turns, so that a short run has every family.
FAMILIES = (pure, in_a_model, self_contained, on_devices, pure, on_a_mesh)


def seeds(share=1):
    """STATEFX_PROGRAMS says how many programs to try, and STATEFX_SEED where to start."""
    first = int(os.environ.get("STATEFX_SEED", "0"))
    return range(first, first + round(share * int(os.environ.get("STATEFX_PROGRAMS", "25"))))


def draw(seed, family=None):
    rng = random.Random(seed)
    while is_beyond_jax(program := (family or FAMILIES[seed % len(FAMILIES)])(rng)):
        pass
    return program
