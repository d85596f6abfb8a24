"""Replaces a file whole, and keeps who may read it."""

import contextlib
import os
import pathlib
import shutil
import tempfile


def write_atomically(path: pathlib.Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    path = path.resolve()  # Or a link would be replaced, and not its file.
    path.parent.mkdir(parents=True, exist_ok=True)
    # Only its owner can enter this folder, so nobody else sees the draft before it has its permissions.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".statefx-") as folder:
        draft = pathlib.Path(folder, path.name)
        draft.write_text(text + "\n", encoding="utf-8")
        if path.exists():
            shutil.copymode(path, draft)
            with contextlib.suppress(OSError, AttributeError):  # Not every user and system can.
                os.chown(draft, -1, path.stat().st_gid)
        os.replace(draft, path)
