"""Putting things on disk so that a crash leaves either the old or the new."""

import contextlib
import ctypes
import os
import secrets
import shutil
from pathlib import Path

_AT_CWD, _EXCHANGE = -100, 2


def sibling(path: Path, role: str) -> Path:
    """A hidden name beside `path`, on the same file system, so that a rename is atomic."""
    return path.with_name(f".{path.name}.{role}")


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, text: str, *, sync: bool = True) -> None:
    """Write a text file atomically."""
    draft = sibling(path, "new")
    try:
        (write_synced if sync else Path.write_bytes)(draft, text.encode())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_folder(draft: Path, path: Path) -> None:
    """Put the folder `draft` in the place of `path`, and delete what was there."""
    sync_folder(draft)
    old = sibling(path, "old")
    if not path.exists():
        draft.rename(path)
    elif not _exchange(draft, path):
        # Between these two renames only `old` exists, and `surviving` finds it.
        shutil.rmtree(old, ignore_errors=True)
        path.rename(old)
        draft.rename(path)
    sync_folder(path.parent)
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)


def surviving(path: Path) -> Path:
    """`path`, or its last contents if a crash interrupted `replace_folder`."""
    return old if path.name and not path.exists() and (old := sibling(path, "old")).exists() else path


def recover(parent: Path) -> None:
    """Tidy up after a crash in a folder that nobody else writes to."""
    for old in parent.glob(".*.old"):
        if not (path := old.with_name(old.name[1:].removesuffix(".old"))).exists():
            old.rename(path)
    for leftover in [*parent.glob(".*.old"), *parent.glob(".*.draft-*")]:
        shutil.rmtree(leftover, ignore_errors=True)


def set_aside(path: Path, reason: str) -> None:
    path.rename(path.with_name(f"{path.name}.{reason}-{secrets.token_hex(2)}"))


def remove_folder(path: Path) -> None:
    """Delete a folder without ever leaving half of it under its name."""
    shutil.rmtree(path.rename(sibling(path, f"draft-{secrets.token_hex(4)}")), ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_CWD, bytes(first), _AT_CWD, bytes(second), _EXCHANGE) == 0
