"""Keeps a device's constants in memory and on disk, and the same in every process of a run."""

import dataclasses
import json
import logging
import os
import pathlib
import re
import threading
import warnings

import jax
import platformdirs

from statefx._compat import jax_devices, jax_lowering
from statefx._cost import calibration, platforms
from statefx._cost.files import write_atomically
from statefx._cost.platforms import Constants

FORMAT = 1

_log = logging.getLogger("statefx")
_lock = threading.Lock()
_known: dict[pathlib.Path, Constants] = {}


def device_kind(device: jax.Device) -> str:
    return f"{device.platform}/{device.device_kind}"


def calibrate(*, device: jax.Device | None = None) -> Constants:
    """Measures the device again, stores its constants and returns them.

    >>> import statefx
    >>> statefx.calibrate().flops_per_second > 1e6
    True

    `strategy="auto"` prices a conditional with these constants. statefx measures them by itself the first time that
    it needs them, so call this only after the machine has changed, or to have them ready. It takes about a second.

    Functions that are already compiled keep their lowerings. So does a distributed run whose processes have agreed
    on constants; the next run uses the new ones. The call is ordinary Python, and does the same under `vmap` or `grad`.

    Args:
        device: The device to measure. The default is JAX's default device.

    Returns:
        A record of `branch_seconds`, to take one branch, which on a GPU is a wait for the host;
        `lane_seconds`, to sort, fetch and put back one lane;
        `bytes_per_second`; `flops_per_second` and `half_flops_per_second`, of float32 and bfloat16 products; and on a
        GPU `launch_seconds`, to start a kernel. Each is rounded by up to a factor of two.

    Raises:
        TypeError: If `device` is not a `jax.Device`.
        OSError: If the file cannot be written. `STATEFX_CACHE_DIR` names another folder.

    Warns:
        UserWarning: If the machine was busy. Then this process uses the constants, but they are not stored.
    """
    device = jax_devices.default() if device is None else device
    if not isinstance(device, jax.Device) or not jax_lowering.is_present(device):
        raise TypeError(f"device must be one of jax.local_devices(), but is {device!r}.")
    with _lock:
        constants, was_busy = _measure(device)
        _known[_path(device)] = _agreed(device, constants)
        if not was_busy:
            _write(device, constants)
    if was_busy:
        warnings.warn(
            "The machine was busy, so the constants hold for this process only and were not stored. "
            "Call statefx.calibrate() again when it is idle.",
            stacklevel=2,
        )
    return constants


def platform_of(hardware: jax_devices.Hardware) -> platforms.Platform:
    """A device that is present is measured. Any other has its public figures."""
    backend, kind, device, is_export = hardware
    is_present = device is not None and jax_lowering.is_present(device)
    platform = platforms.of(backend, kind, constants_for(device) if is_present else platforms.public(backend, kind))
    # A GPU's own code pins layouts, which JAX refuses to export. So an export has a GPU's prices, and portable code.
    return dataclasses.replace(platform, kind="other") if is_export and platform.is_gpu else platform


def _public(device: jax.Device) -> Constants:
    return platforms.public(jax_devices.of_device(device).backend, device.device_kind)


def constants_for(device: jax.Device) -> Constants:
    path = _path(device)
    with _lock:
        if path not in _known:
            _known[path] = _agreed(device, _read(device) or _measure_and_store(device))
        return _known[path]


def _measure_and_store(device: jax.Device) -> Constants:
    try:
        constants, was_busy = _measure(device)
    except calibration.FAILURES as error:  # The user's step may well run all the same.
        _log.info("could not measure %s, so it has its public figures: %s", device_kind(device), error)
        return _public(device)
    if not was_busy:
        try:
            _write(device, constants)
        except OSError as error:
            _log.info("could not write %s: %s", _path(device), error)
    return constants


def _measure(device: jax.Device) -> tuple[Constants, bool]:
    """The constants, and whether the machine was busy. Then they are probably right, but must not last for good."""
    was_busy = calibration.is_machine_busy()
    constants = calibration.measure(device)
    was_busy = was_busy or calibration.is_machine_busy()
    _log.info("measured %s%s: %s", device_kind(device), " on a busy machine" if was_busy else "", constants)
    return constants, was_busy


def _agreed(device: jax.Device, constants: Constants) -> Constants:
    """Processes that chose different lowerings would run different programs, and wait for each other for ever."""
    if not jax_lowering.can_publish():
        return _public(device)
    own = json.dumps(dataclasses.asdict(constants))
    return Constants(**json.loads(jax_lowering.first_published(f"statefx/constants/{device.platform}", own)))


def _header(device: jax.Device) -> dict[str, int | str]:
    return {"format": FORMAT, "device": device_kind(device), "jax": jax.__version__}


def _path(device: jax.Device) -> pathlib.Path:
    folder = os.environ.get("STATEFX_CACHE_DIR") or platformdirs.user_cache_dir("statefx")
    return pathlib.Path(folder, re.sub(r"[^\w.]+", "-", f"{device_kind(device)}-jax{jax.__version__}.json"))


def _write(device: jax.Device, constants: Constants) -> None:
    write_atomically(_path(device), json.dumps(_header(device) | dataclasses.asdict(constants), indent=2))


def _read(device: jax.Device) -> Constants | None:
    """None if the file is missing, damaged, absurd, or for another device or version."""
    try:
        stored = json.loads(_path(device).read_bytes())
        given = {field.name: stored.get(field.name) for field in dataclasses.fields(Constants)}
        constants = Constants(**{name: float(value) for name, value in given.items() if value is not None})
        is_current = all(stored[key] == value for key, value in _header(device).items())
    except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return None
    return constants if is_current and constants.is_plausible() else None
