"""Optimizer wrappers that do their rare work only on the steps that need it."""

from statefx._api.extras import require

require("optax", extra="optax", adapter="optax")

from statefx.optax._multi_steps import multi_steps  # noqa: E402
from statefx.optax._periodic_reset import PeriodicResetState, periodic_reset  # noqa: E402
from statefx.optax._skip_spikes import SkipSpikesState, skip_spikes  # noqa: E402

__all__ = ["PeriodicResetState", "SkipSpikesState", "multi_steps", "periodic_reset", "skip_spikes"]
