"""Putting things on disk so that a crash leaves either the old or the new."""

import contextlib
import ctypes
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from oarlock.errors import ConfigError, StoreError
from oarlock.transport import storage

# Linux's constants for renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# The lock file of each folder that this process has claimed, and the descriptor that holds it open.
_claims: dict[Path, int] = {}


@contextlib.contextmanager
def claim(lock: Path, descriptor: int) -> Iterator[None]:
    """Within this, nothing is published in the folder of `lock` unless `lock` is still the file that is open."""
    _claims[lock] = descriptor
    try:
        yield
    finally:
        del _claims[lock]


def check_claim(path: Path) -> None:
    """Refuse a path in a claimed folder that has been deleted or moved, since another job may have its name now.

    Writers check again once their draft exists. If the folder goes after that, so does the draft.
    """
    for lock, descriptor in list(_claims.items()):
        if not path.resolve().is_relative_to(lock.parent):
            continue
        with contextlib.suppress(OSError):
            named = storage.retrying(lock.stat, lock)
            if os.path.samestat(named, os.fstat(descriptor)):
                continue
        raise StoreError(
            f"{lock.parent} was deleted or moved while this job was running, so the job has stopped and writes "
            "nothing more there. Start it again"
        )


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


def replace_file(path: Path, text: str, *, sync: bool = True, private: bool = False) -> None:
    """Write a text file atomically. Only its owner can read a `private` one."""
    check_claim(path)
    draft = sibling(path, f"new-{secrets.token_hex(4)}")
    try:
        draft.touch(0o600 if private else 0o666)
        if sync:
            write_synced(draft, text.encode())
        else:
            draft.write_bytes(text.encode())
        check_claim(path)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_local(path: Path) -> None:
    """Data may be read from `s3://bucket`, but to write there would make a local folder named `s3:`."""
    if re.match(r"[\w+.-]{2,}:/", path.as_posix()):
        raise ConfigError(f"{path} looks like a URL; write to a local or mounted folder, and copy from there")


def replace_folder(draft: Path, path: Path) -> None:
    """Put the folder `draft` in the place of `path`, and delete what was there."""
    check_claim(path)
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


def check_renames(parent: Path) -> None:
    """Raise `OSError` where publishing would, as on an object store that is mounted as a folder."""
    draft = parent / f".probe.draft-{secrets.token_hex(4)}"
    try:
        draft.mkdir()
        for _ in range(2):  # The second rename replaces a file, which such a store may refuse too.
            replace_file(draft / "file", "")
        remove_folder(draft)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def set_aside(path: Path, reason: str) -> None:
    """Rename something so that it is kept, but no longer found under its name."""
    path.rename(path.with_name(f"{path.name}.{reason}-{secrets.token_hex(2)}"))


def remove_folder(path: Path) -> None:
    """Delete a folder without ever leaving half of it under its name."""
    check_claim(path)
    shutil.rmtree(path.rename(sibling(path, f"draft-{secrets.token_hex(4)}")), ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
