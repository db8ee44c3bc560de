"""Remote files, fetched once for all the processes of a host.

Every worker reads every file, and so do inference, the fingerprint and each pass. They share the blocks that any of
them has fetched, in a private temporary folder. The last process to leave empties it.
"""

import atexit
import contextlib
import fcntl
import functools
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from oarlock.transport import deadlines, storage

BLOCK = 256 << 10
_MOST_FETCHED = 32  # Blocks in one request.
_MOST_KEPT = 8 << 30
_TRIM_EVERY = 128 << 20


def open_file(filesystem: Any, path: str, size: int, version: str) -> BinaryIO:
    """Open a file whose `version` changes when its content does."""
    if not size:  # Some web servers do not give one.
        return storage.retrying(lambda: filesystem.open(path, "rb"), path)  # type: ignore[no-any-return]
    return io.BufferedReader(_RemoteFile(filesystem, path, size, version))


class _Cache:
    """Blocks as files. Whoever uses the folder holds a shared lock on it, which a kill releases too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written = _TRIM_EVERY
        self._lock = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
        status = os.fstat(self._lock)
        if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o077:
            os.close(self._lock)
            raise PermissionError(f"{folder} is not private")
        self._empty_if_unused()
        _lock(self._lock, fcntl.LOCK_SH)
        atexit.register(self._empty_if_unused)

    def get(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):
            return (self._folder / name).read_bytes()
        return None

    def has(self, name: str) -> bool:
        return (self._folder / name).exists()

    def put(self, name: str, data: bytes) -> None:
        """A full disk costs another fetch, and no more."""
        with contextlib.suppress(OSError):
            self._written += len(data)
            if self._written > _TRIM_EVERY:
                self._trim()
            (self._folder / name).write_bytes(data)

    @contextlib.contextmanager
    def fetching(self, key: str) -> Iterator[None]:
        """Make others wait for what this process fetches of a file, so that they need not."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                _lock(stack.enter_context((self._folder / f"lock-{key[:2]}").open("a")), fcntl.LOCK_EX)
            yield

    def _trim(self) -> None:
        """Drop the oldest blocks beyond the limit, or beyond a quarter of the room that the disk has."""
        self._written = 0
        ages = {}
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                if not entry.name.startswith("lock-"):
                    ages[entry.path] = entry.stat().st_mtime_ns
        room = min(_MOST_KEPT, (shutil.disk_usage(self._folder).free + len(ages) * BLOCK) // 4)
        for path in sorted(ages, key=ages.__getitem__, reverse=True)[room // BLOCK :]:
            Path(path).unlink(missing_ok=True)

    def _empty_if_unused(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in self._folder.iterdir():
                path.unlink()


def _lock(file: Any, how: int) -> None:
    """A frozen holder must not hang us, so after a while we go on without the lock."""
    for _ in deadlines.polls(min(deadlines.timeout() / 4, 30), 0.005):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, how | fcntl.LOCK_NB)
            return


@functools.cache
def _cache() -> _Cache | None:
    with contextlib.suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"oarlock-remote-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        return _Cache(folder)
    return None


class _RemoteFile(io.RawIOBase):
    """Fetches the blocks that are asked for, and more of them at a time the longer reading goes on in order."""

    def __init__(self, filesystem: Any, path: str, size: int, version: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self._size = size
        # Without a version, blocks of what was there before could pass for this file's.
        self._cache = _cache() if version else None
        identity = (
            f"{filesystem.protocol} {filesystem.storage_args} {filesystem.storage_options} {path} {size} {version}"
        )
        self._key = xxhash.xxh3_128_hexdigest(identity.encode(errors="surrogateescape"))
        self._remote: Any = None
        self._at = 0
        self._run_start = 0
        self._blocks: dict[int, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        at = offset + (0, self._at, self._size)[whence]
        if at < 0:
            raise OSError("cannot seek to before the start of the file")
        if at != self._at:
            self._run_start = at
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._at)
        if size <= 0:
            return 0
        number, offset = divmod(self._at, BLOCK)
        if number not in self._blocks:
            ahead = max(size, self._at - self._run_start)
            self._blocks = self._load(number, (self._at + ahead - 1) // BLOCK + 1)
        part = memoryview(self._blocks[number])[offset : offset + size]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)

    def close(self) -> None:
        if self._remote is not None:
            self._remote.close()
        super().close()

    def _load(self, first: int, end: int) -> dict[int, bytes]:
        """Block number `first`, and those before `end` that come in the same request."""
        blocks = -(-self._size // BLOCK)
        end = min(end, first + _MOST_FETCHED, blocks)
        cache = self._cache
        if cache is None:
            return self._fetch(first, end)
        if found := self._cached(cache, first):
            return found
        with cache.fetching(self._key):
            if found := self._cached(cache, first):
                return found
            if first == 0 and blocks <= _MOST_FETCHED:  # A small file comes whole, so its server needs no ranges.
                end = blocks
            end = next((number for number in range(first + 1, end) if cache.has(f"{self._key}-{number}")), end)
            fetched = self._fetch(first, end)
            for number, data in fetched.items():
                cache.put(f"{self._key}-{number}", data)
            return fetched

    def _cached(self, cache: _Cache, number: int) -> dict[int, bytes]:
        """A block that is too short is being written, or its writer was killed."""
        data = cache.get(f"{self._key}-{number}")
        return {number: data} if data and len(data) == min(BLOCK, self._size - number * BLOCK) else {}

    def _fetch(self, first: int, end: int) -> dict[int, bytes]:
        wanted = min(end * BLOCK, self._size) - first * BLOCK
        data = storage.retrying(lambda: self._request(first * BLOCK, wanted), self._path)
        if len(data) != wanted:
            raise OSError(f"it had {self._size:,} bytes when it was listed, and now has fewer")
        return {first + k: data[k * BLOCK : (k + 1) * BLOCK] for k in range(end - first)}

    def _request(self, start: int, size: int) -> bytes:
        # By default fsspec reads far ahead after every seek.
        remote = self._remote or self._filesystem.open(self._path, "rb", cache_type="none")
        self._remote = None  # One that fails is not used again.
        remote.seek(start)
        data: bytes = remote.read(size)
        self._remote = remote
        return data
