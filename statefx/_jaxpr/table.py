"""All that statefx knows about each primitive. Only `_rows/rules.py` adds to it.

Running a branch on lanes that did not take it, computing it a second time, and moving a sum over lanes
through it are each right only for some primitives. A row here is the proof. A primitive with no row is
`UNKNOWN`, which allows none of them: a new JAX, or a user's own primitive, can cost speed but never a
right answer. Only a loop must still recompute it for a gradient.

To add a primitive, put its name beside those that behave like it. A row of a primitive that holds
jaxprs speaks only of the primitive itself; `analysis` asks about the equations inside.
"""

import dataclasses
import enum

from statefx._compat import jax_attention, jax_hijax
from statefx._compat.jax_core import Eqn


class Kind(enum.Enum):
    """What an equation does, as far as some part of statefx treats it in its own way."""

    ARITHMETIC = enum.auto()  # Pointwise, and cheap enough to fold on one number.
    POINTWISE = enum.auto()
    MULTIPLY = enum.auto()
    ADD = enum.auto()
    NOT = enum.auto()
    SELECT = enum.auto()
    BROADCAST = enum.auto()
    CONVERT = enum.auto()
    REARRANGE = enum.auto()  # Moves or relabels the elements of its first operand.
    ASSEMBLE = enum.auto()  # Joins, splits or makes arrays, with no arithmetic.
    PAD = enum.auto()
    REDUCE = enum.auto()
    SLICE = enum.auto()
    DYNAMIC_SLICE = enum.auto()
    GATHER = enum.auto()
    UPDATE_SLICE = enum.auto()
    SCATTER = enum.auto()
    SCATTER_ADD = enum.auto()
    DOT = enum.auto()
    CONVOLUTION = enum.auto()
    ATTENTION = enum.auto()  # cuDNN's.
    RANDOM = enum.auto()  # Makes bits from a key.
    BATCH_RANDOM = enum.auto()  # Under `vmap`, makes the bits of all lanes from the first lane's key.
    STATEFUL_RANDOM = enum.auto()  # Makes other numbers each time it runs.
    BARRIER = enum.auto()  # Each result is the operand in its place.
    RETYPE = enum.auto()  # statefx's cast between the types of a `shard_map`.
    ORDER = enum.auto()  # Waits for the reads of its operand, and reads nothing itself.
    VARY = enum.auto()
    SUM_DEVICES = enum.auto()
    ALL_DEVICES = enum.auto()  # A collective that gives one result to all devices along its axes.
    PERMUTE = enum.auto()  # A collective that waits for every device of the program, and not only for its axes.
    AXIS_INDEX = enum.auto()
    ALL_LANES = enum.auto()  # Reduces over the lanes of every `vmap` around it, so its result is never batched.
    CALL = enum.auto()
    CHECKPOINT = enum.auto()
    CUSTOM_JVP = enum.auto()
    CUSTOM_VJP = enum.auto()
    SHARD_MAP = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()
    COND = enum.auto()
    BRANCH = enum.auto()  # statefx's conditional, or its `dispatch`.
    LOOP = enum.auto()  # statefx's loop.
    CROSS_LANE = enum.auto()  # statefx's own work on all the lanes of a pass at once.
    OTHER = enum.auto()
    UNKNOWN = enum.auto()


class Linear(enum.Enum):
    """In which floating-point operands a primitive is linear, while the others stay fixed."""

    NO = enum.auto()
    FIRST = enum.auto()
    EACH = enum.auto()  # In any one at a time, as a product is.
    ALL = enum.auto()  # In all of them together, as a sum is.


@dataclasses.dataclass(frozen=True)
class Row:
    kind: Kind
    linear: Linear = Linear.NO
    # Why it must not run on inputs that it was not meant for. None if it always ends and never faults.
    hazard: str | None = None
    # Whether the world can tell how often it ran, even where JAX records no effect.
    calls_out: bool = False
    # Whether a second run gives the same results, however the lanes are batched.
    repeatable: bool = True
    # Whether its batching rule covers every case, and gives each lane its own results. If not, the rule is checked.
    batches: bool = True
    # The time for one element, in additions. None leaves the price to XLA's cost analysis.
    effort: float | None = 1


UNKNOWN = Row(
    Kind.UNKNOWN, hazard="a primitive that statefx does not know", repeatable=False, batches=False, effort=None
)
_ATTENTION = Row(Kind.ATTENTION, batches=False, effort=None)
_OTHER_ATTENTION = dataclasses.replace(_ATTENTION, hazard="attention with lengths or dropout", repeatable=False)

READS = frozenset({Kind.SLICE, Kind.DYNAMIC_SLICE, Kind.GATHER})
# These change part of their first operand, in place if nothing else needs it.
WRITES = frozenset({Kind.UPDATE_SLICE, Kind.SCATTER, Kind.SCATTER_ADD})
# An operand that is filled with one value gives a result that is.
REARRANGES = frozenset({Kind.BROADCAST, Kind.CONVERT, Kind.REARRANGE, Kind.RETYPE, Kind.VARY})
ARITHMETIC = frozenset({Kind.ARITHMETIC, Kind.ADD, Kind.MULTIPLY})
PRODUCTS = frozenset({Kind.DOT, Kind.CONVOLUTION})
# These only call their one jaxpr on their operands, and keep its derivative.
CALLS = frozenset({Kind.CALL, Kind.CHECKPOINT})
# XLA makes one kernel of any number of these.
FUSED = ARITHMETIC | REARRANGES | CALLS | {Kind.POINTWISE, Kind.NOT, Kind.SELECT, Kind.ASSEMBLE}
CUSTOM_RULES = frozenset({Kind.CUSTOM_JVP, Kind.CUSTOM_VJP})
CONDITIONALS = frozenset({Kind.COND, Kind.BRANCH})
LOOPS = frozenset({Kind.WHILE, Kind.LOOP})
CONTROL_FLOW = CONDITIONALS | LOOPS | {Kind.SCAN}

# The parameters by which a cast, a product or a multiplication names the dtype of its result.
RESULT_DTYPE = ("new_dtype", "preferred_element_type", "out_dtype")
# What saved plans call these primitives in the digest of a site. None leaves out one that only wraps or tags another.
NAMES_IN_DIGESTS = {"statefx_dispatch": "statefx_branch", "statefx_stacked": None, "statefx_custom_jvp": None}
DEVICE_PUT, RESHAPE, RESHARD, TRANSPOSE = "device_put", "reshape", "reshard", "transpose"
CONSTRAINT = "sharding_constraint"
RELABELS = frozenset({"broadcast_in_dim", RESHAPE, "squeeze", TRANSPOSE})
# What JAX adds two cotangents with. Code that people write uses "add".
ADD_COTANGENTS = "add_any"

# Equinox ties the lanes of its loops together with these. `rewrite` looks for them.
LINEAX_SOLVE = "linear_solve"
LINEAR_SOLVE = "custom_linear_solve"
EQUINOX_ANY_LANE = "unvmap_any"
EQUINOX_SAME_IN_ALL_LANES = "nonbatchable"
EQUINOX_MASK_LANES = "select_if_vmap"
EQUINOX_MASKED_WRITE = "maybe_set"

_ITERATES = "an iteration that need not end on bad input"

_ROWS: list[tuple[Row, str]] = [
    # Pointwise.
    (Row(Kind.ADD, Linear.ALL), f"add {ADD_COTANGENTS}"),
    (Row(Kind.MULTIPLY, Linear.EACH), "mul"),
    (Row(Kind.ARITHMETIC, Linear.ALL), "sub neg"),
    (Row(Kind.ARITHMETIC, Linear.FIRST, effort=2), "div"),
    (Row(Kind.ARITHMETIC), "integer_pow"),
    (Row(Kind.ARITHMETIC, effort=4), "exp log sqrt"),
    (Row(Kind.ARITHMETIC, effort=32), "pow"),
    (Row(Kind.NOT), "not"),
    (Row(Kind.SELECT, Linear.ALL), "select_n"),
    (Row(Kind.POINTWISE, Linear.ALL), "conj real imag complex"),
    (
        Row(Kind.POINTWISE),
        """abs and ceil clamp clz eq eq_to floor fma fmuladd ge gt is_finite le le_to lt lt_to max min mulhi ne
        nextafter one_minus_square or population_count reduce_precision rem round shift_left
        shift_right_arithmetic shift_right_logical sign square xor""",
    ),
    (Row(Kind.POINTWISE, effort=6), "cos sin"),
    (Row(Kind.POINTWISE, effort=4), "erf exp2 exp2m1 expm1 log1p log2 log2p1 logistic polynomial rsqrt tanh"),
    (
        Row(Kind.POINTWISE, effort=32),
        """acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt cosh
        cospi digamma erf_inv erfc lgamma polygamma sinh sinpi tan tanpi zeta""",
    ),
    (
        Row(Kind.POINTWISE, hazard=_ITERATES, effort=512),
        "igamma igamma_grad_a igammac random_gamma_grad regularized_incomplete_beta",
    ),
    # Moving elements.
    (Row(Kind.BROADCAST, Linear.FIRST, effort=0), "broadcast_in_dim"),
    (Row(Kind.CONVERT, Linear.FIRST, effort=0), "convert_element_type"),
    (Row(Kind.REARRANGE, Linear.FIRST, effort=0), "copy name reshape reshard sharding_constraint squeeze transpose"),
    (Row(Kind.ASSEMBLE, Linear.ALL, effort=0), "broadcast_to concatenate rev split stack tile unstack"),
    (
        Row(Kind.ASSEMBLE, effort=0),
        """bitcast_convert_type device_put dim_as_value dimension_size from_edtype iota iota_2x32_shape
        layout_constraint platform_index random_clone random_unwrap random_wrap relayout stage stop_gradient
        to_edtype with_memory_space_constraint xla_metadata_value zeros_like""",
    ),
    (Row(Kind.ASSEMBLE, effort=0, repeatable=False), "empty empty2"),
    (Row(Kind.PAD, Linear.ALL, effort=0), "pad"),
    (Row(Kind.BARRIER, effort=0), "optimization_barrier"),
    # XLA clamps or drops an index that is out of bounds, so any index is safe.
    (Row(Kind.SLICE, Linear.FIRST), "slice"),
    (Row(Kind.DYNAMIC_SLICE, Linear.FIRST), "dynamic_slice"),
    (Row(Kind.GATHER), "gather"),
    (Row(Kind.UPDATE_SLICE, Linear.ALL), "dynamic_update_slice"),
    (Row(Kind.SCATTER_ADD, Linear.ALL), "scatter-add"),
    (Row(Kind.SCATTER), "scatter scatter-max scatter-min scatter-mul scatter-sub"),
    # Reductions and products.
    (Row(Kind.REDUCE, Linear.FIRST), "reduce_sum"),
    (Row(Kind.REDUCE), "argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_xor"),
    (Row(Kind.REDUCE, Linear.FIRST, effort=8), "cumsum reduce_window_sum"),
    (
        Row(Kind.REDUCE, effort=8),
        """cumlogsumexp cummax cummin cumprod reduce_window reduce_window_max reduce_window_min
        select_and_gather_add select_and_scatter select_and_scatter_add""",
    ),
    (Row(Kind.OTHER, effort=256), "sort"),
    (Row(Kind.OTHER, effort=32), "approx_top_k fft top_k"),
    (Row(Kind.DOT, Linear.EACH), "dot_general"),
    (Row(Kind.CONVOLUTION, Linear.EACH), "conv_general_dilated"),
    (
        Row(Kind.OTHER, hazard="a ragged product, whose group sizes must fit", batches=False, effort=None),
        "ragged_dot_general",
    ),
    (_ATTENTION, "dot_product_attention_bwd_wrapper dot_product_attention_fwd_wrapper"),
    # Linear algebra. Direct methods take a fixed number of steps; LAPACK's iterations can hang on an infinity.
    (
        Row(Kind.OTHER, effort=None),
        """cholesky cholesky_update geqp3 geqrf hessenberg householder_product lu lu_pivots_to_permutation ormqr qr
        symmetric_product triangular_solve tridiagonal tridiagonal_solve""",
    ),
    (Row(Kind.OTHER, hazard=_ITERATES, effort=None), "eig eigh schur svd"),
    # Random numbers. Whether those from a key can be repeated also depends on the kind of key.
    (Row(Kind.RANDOM, effort=32), "random_bits random_fold_in random_seed random_split"),
    (Row(Kind.RANDOM, hazard=_ITERATES, effort=512), "random_gamma random_poisson"),
    (Row(Kind.POINTWISE, effort=32), "philox2x32 philox4x32 threefry2x32 threefry4x32"),
    (Row(Kind.BATCH_RANDOM, repeatable=False, effort=16), "rng_bit_generator"),
    (Row(Kind.STATEFUL_RANDOM, repeatable=False, effort=16), "rng_uniform"),
    # Between devices, or between the lanes of a named vmap.
    (Row(Kind.VARY, effort=0), "pvary"),
    (Row(Kind.SUM_DEVICES), "psum_invariant"),
    (Row(Kind.AXIS_INDEX), "axis_index"),
    (Row(Kind.ALL_DEVICES), "all_gather all_gather_invariant pmax pmin psum"),
    (Row(Kind.PERMUTE), "pbroadcast ppermute"),
    (Row(Kind.OTHER), "all_gather_reduced all_to_all preduced reduce_scatter unreduced_psum unreduced_reduce_scatter"),
    # Refs. JAX records the use of one from outside as an effect; one made inside is only a way to compute.
    (Row(Kind.OTHER, repeatable=False), "addupdate empty_ref free_ref freeze get new_ref swap"),
    (
        Row(Kind.OTHER, hazard="a callback", calls_out=True, repeatable=False),
        "debug_callback debug_print io_callback pure_callback",
    ),
    # Primitives that hold jaxprs.
    (Row(Kind.CALL), "call closed_call core_call eval_jaxpr jit"),
    (Row(Kind.CHECKPOINT), "checkpoint remat2"),
    (Row(Kind.CUSTOM_JVP), "custom_jvp_call"),
    (Row(Kind.CUSTOM_VJP), "custom_vjp_call"),
    (Row(Kind.SHARD_MAP), "shard_map"),
    (Row(Kind.SCAN), "scan"),
    (Row(Kind.COND), "cond"),
    # Rounding can change the number of trips, and a loop is expensive, so its results are saved.
    (Row(Kind.WHILE, hazard="a while loop", repeatable=False), "while"),
    (Row(Kind.OTHER), "composite custom_linear_solve program_order run_state statefx_custom_jvp xla_metadata_call"),
    # Equinox's, which Diffrax, Lineax and Optimistix are built from.
    (
        Row(Kind.ALL_LANES, hazard="a reduction over all lanes", repeatable=False),
        f"{EQUINOX_ANY_LANE} unvmap_all unvmap_max",
    ),
    (Row(Kind.OTHER, effort=0), f"{EQUINOX_SAME_IN_ALL_LANES} nondifferentiable nondifferentiable_backward"),
    # statefx's own.
    (Row(Kind.BRANCH), "statefx_branch statefx_dispatch"),
    (Row(Kind.LOOP, hazard="a while loop", repeatable=False), "statefx_loop"),
    (Row(Kind.RETYPE, Linear.FIRST, effort=0), "statefx_retype"),
    (Row(Kind.REARRANGE, Linear.FIRST, effort=0), "statefx_stacked"),
    (Row(Kind.OTHER, effort=0), "statefx_batched_like statefx_stream statefx_weights"),
    (Row(Kind.OTHER), "statefx_each_lane"),
    (Row(Kind.CROSS_LANE), "statefx_collective"),
    (Row(Kind.ORDER, effort=0), "statefx_once_read"),
]

_TABLE = {name: row for row, names in _ROWS for name in names.split()}


def of(eqn: Eqn) -> Row:
    if jax_hijax.is_numpy_function(eqn):
        return Row(Kind.OTHER)
    row = named(jax_hijax.replaced(eqn) or eqn.primitive.name)
    return _OTHER_ATTENTION if row is _ATTENTION and not jax_attention.is_plain(eqn) else row


def named(name: str) -> Row:
    return _TABLE.get(name, UNKNOWN)


def kind(eqn: Eqn) -> Kind:
    return of(eqn).kind
