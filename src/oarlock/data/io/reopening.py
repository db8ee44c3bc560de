"""A local file that is opened again after a passing fault, as those of network file systems need."""

import contextlib
import os
from io import FileIO, RawIOBase
from typing import Any

from oarlock.errors import DataError
from oarlock.transport import storage


class ReopeningFile(RawIOBase):
    """Reading goes on where it failed, unless another file has taken the name by then."""

    def __init__(self, path: str, name: str) -> None:
        self._path = path
        self._name = name
        self._version: tuple[int, int] | None = None
        self._file: FileIO | None = None
        self._at = 0
        storage.retrying(self._opened, name)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._opened().fileno()

    def tell(self) -> int:
        # A filter that has the descriptor for its input moves it on.
        return self._at if self._file is None else self._file.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = storage.retrying(lambda: self._attempt("seek", offset, whence), self._name)
        return self._at

    def readinto(self, buffer: Any) -> int:
        size = storage.retrying(lambda: self._attempt("readinto", buffer), self._name)
        self._at += size
        return size

    def close(self) -> None:
        self._drop()
        super().close()

    def _attempt(self, method: str, *arguments: object) -> int:
        try:
            return int(getattr(self._opened(), method)(*arguments))
        except OSError:
            self._drop()
            raise

    def _opened(self) -> FileIO:
        if self._file is None:
            with contextlib.ExitStack() as on_error:
                file = on_error.enter_context(FileIO(self._path))
                status = os.fstat(file.fileno())
                version = (status.st_size, status.st_mtime_ns)
                if self._version not in (None, version):
                    raise replaced(self._name)
                self._version = version
                file.seek(self._at)
                on_error.pop_all()
            self._file = file
        return self._file

    def _drop(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
            self._file = None


def replaced(name: str) -> DataError:
    return DataError(f"{name}: was replaced while it was being read; leave a job's files alone until it ends")
