"""Replaces a file whole, and keeps who may read it."""

import contextlib
import os
import pathlib
import shutil
import stat
import tempfile


def write_atomically(path: pathlib.Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
        path.write_text(text + "\n", encoding="utf-8")
        return
    path = pathlib.Path(os.path.realpath(path))  # Or a link would be replaced, and not its file.
    path.parent.mkdir(parents=True, exist_ok=True)
    # Only its owner can enter this folder, so nobody else sees the draft before it has its permissions.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".statefx-") as folder:
        draft = pathlib.Path(folder, path.name)
        draft.write_text(text + "\n", encoding="utf-8")
        with contextlib.suppress(FileNotFoundError):
            _copy_permissions(path, draft)
        os.replace(draft, path)


def _copy_permissions(old: pathlib.Path, new: pathlib.Path) -> None:
    before = old.stat()
    if hasattr(os, "chown"):
        for owner, group in (-1, before.st_gid), (before.st_uid, -1):  # Apart, since only root may do the second.
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
    if hasattr(os, "removexattr"):
        with contextlib.suppress(OSError):
            os.removexattr(new, "system.posix_acl_access")  # Inherited from the folder; the old file may have none.
    shutil.copystat(old, new)  # The mode and the access list, but also the times.
    os.utime(new)
    if new.stat().st_gid != before.st_gid:  # The group's rights would go to other people.
        others = before.st_mode & (before.st_mode >> 3) & stat.S_IRWXO
        new.chmod(before.st_mode & stat.S_IRWXU | others << 3 | others)
