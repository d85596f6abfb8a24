"""All that reads or changes StableHLO or compiled text."""

import os


def edits_allowed() -> bool:
    """Whether statefx may change StableHLO that JAX has already emitted. The edits affect cost, never values."""
    setting = os.environ.get("STATEFX_EDIT_HLO") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"STATEFX_EDIT_HLO is {setting!r}. Set it to 0 to turn the edits off, or to 1, or unset it.")
    return setting == "1"
