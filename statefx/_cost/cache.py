"""Keeps a device's constants in memory and on disk, and the same in every process of a run."""

import dataclasses
import json
import logging
import math
import os
import pathlib
import re
import tempfile
import threading
from typing import Any

import jax
import platformdirs

from statefx._cost import calibration
from statefx._cost.calibration import Constants
from statefx._jaxpr import compat_lowering

FORMAT = 1

_log = logging.getLogger("statefx")
_lock = threading.Lock()
_known: dict[pathlib.Path, Constants] = {}


def device_kind(device: Any) -> str:
    return f"{device.platform}/{device.device_kind}"


def constants_for(device: Any) -> Constants:
    header = {"format": FORMAT, "device": device_kind(device), "jax": jax.__version__}
    folder = os.environ.get("STATEFX_CACHE_DIR") or platformdirs.user_cache_dir("statefx")
    path = pathlib.Path(folder, re.sub(r"[^\w.]+", "-", "{device}-jax{jax}.json".format(**header)))
    with _lock:
        if path not in _known:
            constants = _read(path, header)
            if constants is None:
                constants = calibration.measure(device)
                _log.info("measured %s: %s", header["device"], constants)
                write_atomically(path, json.dumps(header | dataclasses.asdict(constants), indent=2), quiet=True)
            key = f"statefx/constants/{device.platform}"
            agreed = compat_lowering.first_published(key, json.dumps(dataclasses.asdict(constants)))
            _known[path] = Constants(**json.loads(agreed))
        return _known[path]


def _read(path: pathlib.Path, header: dict[str, Any]) -> Constants | None:
    try:
        stored = json.loads(path.read_bytes())
        values = [float(stored[field.name]) for field in dataclasses.fields(Constants)]
        if all(stored[key] == header[key] for key in header) and all(0 < v < math.inf for v in values):
            return Constants(*values)
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    return None


def write_atomically(path: pathlib.Path, text: str, *, quiet: bool = False) -> None:
    """Readers see the old file or the new one, never a part."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".statefx-") as folder:
            draft = pathlib.Path(folder, path.name)
            draft.write_text(text + "\n", encoding="utf-8")
            os.replace(draft, path)
    except OSError as error:
        if not quiet:
            raise
        _log.info("could not write %s: %s", path, error)
