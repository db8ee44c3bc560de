"""Opening files through `pipe_command`, so that a look at a file's start costs no run of its own."""

import contextlib
import io
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from oarlock.data.files import File
from oarlock.data.pipe import Filter
from oarlock.data.streams import READ_ERRORS, Stream, decompressed, unreadable

_MOST_KEPT = 128 << 20


class Filters:
    """Runs a command on files. After a peek the command waits, and the next reader takes over with what it wrote."""

    def __init__(self, command: str, folder: str | None) -> None:
        self._command, self._folder = command, folder
        self._waiting: dict[str, _Output] = {}
        weakref.finalize(self, _close_all, self._waiting)

    @contextlib.contextmanager
    def open(self, file: File, stop: threading.Event | None, peek: bool) -> Iterator[Stream]:
        """The command's output for a file. Setting `stop` ends a wait for it."""
        output = self._waiting.pop(file.name, None)
        try:
            output = output or _Output(file, self._command, self._folder)
            room = _MOST_KEPT - sum(len(other.kept) for other in list(self._waiting.values()))
            output.rewind(stop or threading.Event(), room if peek else 0)
            yield Stream(file, output, output, f"{file.name} (output of pipe_command)")
        except Exception as error:
            peek = False
            if isinstance(error, READ_ERRORS):
                raise unreadable(file.name, error) from error
            raise
        finally:
            if output is not None and not (
                peek and output.whole and self._waiting.setdefault(file.name, output) is output
            ):
                output.close()


class _Output(io.RawIOBase):
    """One run of the command. It can be read from the start again for as long as `kept` is `whole`."""

    def __init__(self, file: File, command: str, folder: str | None) -> None:
        self.kept, self.whole = bytearray(), True
        self._at, self._room, self._size, self._ended = 0, 0, file.size, False
        self._stack = contextlib.ExitStack()
        with contextlib.ExitStack() as stack:
            self._stored = stack.enter_context(file.open())
            content = decompressed(file, self._stored, stack)
            direct = content is self._stored and file.filesystem is None
            self._filter = stack.enter_context(Filter(command, folder, file.name, content, direct))
            self._stack = stack.pop_all()

    def rewind(self, stop: threading.Event, room: int) -> None:
        self._at, self._room, self._filter.stop = 0, room, stop

    def readinto(self, buffer: Any) -> int:
        if size := min(len(buffer), len(self.kept) - self._at):
            buffer[:size] = self.kept[self._at : self._at + size]
            self._at += size
            return size
        size = 0 if self._ended else self._filter.readinto(buffer)
        if not size:
            self._ended = True
            self._stack.close()
        elif self.whole and self._at + size <= self._room:
            self.kept += memoryview(buffer)[:size]
        else:
            self.whole, self.kept = False, bytearray()
        self._at = len(self.kept)
        return size

    def tell(self) -> int:
        """How much of the stored file is behind what has been read."""
        consumed = self._size if self._ended else self._stored.tell()
        return consumed * self._at // len(self.kept) if self.kept else consumed

    def close(self) -> None:
        self._stack.close()
        super().close()


def _close_all(waiting: dict[str, _Output]) -> None:
    while waiting:
        waiting.popitem()[1].close()
