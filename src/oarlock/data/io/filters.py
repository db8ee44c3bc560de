"""Opening files through `pipe_command`, and holding it to the same output on every run."""

import contextlib
import io
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import xxhash

from oarlock.data.io.compression import decompressed
from oarlock.data.io.files import File, unreadable
from oarlock.data.io.pipe import Filter
from oarlock.data.io.streams import SAMPLE_BYTES, Stream
from oarlock.errors import DataError

_MOST_KEPT = 128 << 20


class Filters:
    """Runs a command on files.

    After a peek, which is a look at a file's first rows, the command is left running. The file's next reader takes it
    over, with what it has written so far.

    Attributes:
        outputs: A digest of all that it wrote, for each file that it has been through, by the file's number.
    """

    def __init__(self, command: str, folder: str | None, files: list[File], encoding: str | None) -> None:
        self._command = command
        self._folder = folder
        self._encoding = encoding
        self._files = files
        self._numbers = {file.name: number for number, file in enumerate(files)}
        self._starts: dict[str, str] = {}
        self.outputs: dict[str, str] = {}
        self._waiting: dict[str, _Output] = {}
        weakref.finalize(self, _close_all, self._waiting)

    @contextlib.contextmanager
    def open(self, file: File, stop: threading.Event | None, peek: bool) -> Iterator[Stream]:
        """The command's output for a file. Setting `stop` ends a wait for it."""
        if not self._starts:
            # A job may read each file only once, so an extra run on the first is what shows a command that varies.
            self.start_digest(file, stop)
        with self._run(file, stop, peek) as output:
            start = output.start_digest()
            if self._starts.setdefault(file.name, start) != start:
                raise _varies(file)
            yield Stream(file, output, output, f"{file.name} (output of pipe_command)", self._encoding)
            if output.ended:
                self.compare([{str(self._numbers[file.name]): output.digest.hexdigest()}])

    def start_digest(self, file: File, stop: threading.Event | None = None) -> str:
        """A digest of the first rows that the command writes for a file."""
        if file.name not in self._starts:
            with self._run(file, stop, peek=False) as output:
                self._starts[file.name] = output.start_digest()
        return self._starts[file.name]

    def compare(self, runs: Iterable[Mapping[str, str]]) -> None:
        """Take in the `outputs` of other runs, and refuse one that differs."""
        for outputs in runs:
            for number, digest in outputs.items():
                if self.outputs.setdefault(number, digest) != digest:
                    raise _varies(self._files[int(number)])

    @contextlib.contextmanager
    def _run(self, file: File, stop: threading.Event | None, peek: bool) -> Iterator["_Output"]:
        output = self._waiting.pop(file.name, None)
        try:
            output = output or _Output(file, self._command, self._folder)
            room = _MOST_KEPT - sum(len(other.kept) for other in list(self._waiting.values()))
            output.rewind(stop or threading.Event(), room if peek else 0)
            yield output
        except Exception as error:
            peek = False
            if isinstance(error, OSError):
                raise unreadable(file.name, error) from error
            raise
        finally:
            waits = output is not None and peek and output.whole
            if output is not None and not (waits and self._waiting.setdefault(file.name, output) is output):
                output.close()


class _Output(io.RawIOBase):
    """One run of the command. It can be read from the start again for as long as `kept` is `whole`."""

    def __init__(self, file: File, command: str, folder: str | None) -> None:
        self.kept = bytearray()
        self.whole = True
        self.ended = False
        self.digest = xxhash.xxh3_64()
        self._at = 0
        self._room = 0
        self._size = file.size
        self._stack = contextlib.ExitStack()
        with contextlib.ExitStack() as stack:
            self._stored = stack.enter_context(file.open())
            content = decompressed(file, self._stored, stack)
            direct = content is self._stored and file.is_local
            self._filter = stack.enter_context(Filter(command, folder, file.name, content, direct))
            self._stack = stack.pop_all()

    def rewind(self, stop: threading.Event, room: int) -> None:
        """Start again. Up to `room` bytes are kept for the reader after this one."""
        self._at = 0
        self._room = room
        self._filter.stop = stop

    def start_digest(self) -> str:
        """A digest of the start of the output. Call it before reading."""
        buffer = memoryview(bytearray(SAMPLE_BYTES))
        while len(self.kept) < SAMPLE_BYTES and (size := self._read_new(buffer)):
            self.kept += buffer[:size]
        return xxhash.xxh3_64_hexdigest(self.kept[:SAMPLE_BYTES])

    def readinto(self, buffer: Any) -> int:
        if size := min(len(buffer), len(self.kept) - self._at):
            buffer[:size] = self.kept[self._at : self._at + size]
            self._at += size
            return size
        size = self._read_new(buffer)
        if self.whole and self._at + size <= self._room:
            self.kept += memoryview(buffer)[:size]
        elif size:
            self.whole = False
            self.kept = bytearray()
        self._at = len(self.kept)
        return size

    def tell(self) -> int:
        """How much of the stored file is behind what has been read."""
        consumed = self._size if self.ended else self._stored.tell()
        return consumed * self._at // len(self.kept) if self.kept else consumed

    def close(self) -> None:
        self._stack.close()
        super().close()

    def _read_new(self, buffer: Any) -> int:
        size = 0 if self.ended else self._filter.readinto(buffer)
        self.digest.update(memoryview(buffer)[:size])
        if not size:
            self.ended = True
            self._stack.close()
        return size


def _varies(file: File) -> DataError:
    return DataError(
        f"pipe_command wrote different rows in two runs on {file.name}, so workers, passes and later scoring would "
        "not see the same data. Seed its random numbers, and keep the time and salted hashes out of its output"
    )


def _close_all(waiting: dict[str, _Output]) -> None:
    while waiting:
        waiting.popitem()[1].close()
