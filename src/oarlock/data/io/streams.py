"""From a stored file to UTF-8 bytes, whatever its encoding and its line ends."""

import codecs
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from oarlock.data.io.compression import decompressed
from oarlock.data.io.files import File, unreadable
from oarlock.errors import DataError

SAMPLE_BYTES = 128 << 10

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ENCODINGS = (
    "Give its encoding with --encoding or the key `encoding`, such as gbk (Chinese), big5, cp932 (Japanese), "
    "cp949 (Korean), cp1252 (Western European) or utf-16-le"
)
_UNREAD_FORMATS = {
    b"ORC": "ORC",
    b"Obj\x01": "Avro",
    b"ARROW1": "Arrow IPC (Feather)",
    b"SEQ\x06": "a Hadoop sequence file",
    b"SQLite format 3": "an SQLite database",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x93NUMPY": "a NumPy array",
    b"\x80\x04\x95": "a Python pickle",
    b"\x80\x05\x95": "a Python pickle",
    b"\x89HDF": "HDF5",
}


class Undecodable(Exception):
    """Bytes that are not text. `lines` is how many line ends come before them, since the last read."""

    def __init__(self, error: UnicodeError, encoding: str) -> None:
        self.lines = 0
        found = str(error)
        if isinstance(error, UnicodeDecodeError):
            self.lines = error.object[: error.start].count(b"\n")
            found = f"the byte 0x{error.object[error.start]:02X}"
        super().__init__(f"expected {encoding.removesuffix('-sig').upper()} text, found {found}. {_ENCODINGS}")


class Stream:
    """The text of one file, as UTF-8. `sample` is its start, for guessing the layout; `readinto` gives all of it.

    Attributes:
        name: What to call it in a message.
        is_parquet: Whether the file is Parquet, and so no text.
    """

    def __init__(self, file: File, stored: Any, content: Any, name: str, encoding: str | None) -> None:
        self.name = name
        self._size = file.size
        self._stored = stored
        self._content = content
        head = self._read(SAMPLE_BYTES)
        self._ended = len(head) < SAMPLE_BYTES
        self.is_parquet = head.startswith(b"PAR1") and b"\0" in head
        marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark))
        self._encoding = codecs.lookup(next(marked, encoding or "utf-8")).name
        self._is_utf8 = self._encoding in ("utf-8", "utf-8-sig")
        self._decoder = codecs.getincrementaldecoder(self._encoding)()
        self._lines_end_in_cr = False
        self._head = b""
        if not self.is_parquet:
            _refuse_other_formats(name, head)
            self._add_to_head(head)
        if b"\r" in self._head[:-1] and b"\n" not in self._head:
            self._lines_end_in_cr = True
            self._head = self._head.replace(b"\r", b"\n")
        self._head = self._head.removeprefix(codecs.BOM_UTF8)
        if b"\0" in self._head[:4]:
            raise DataError(f"{name}, line 1: expected text, found a zero byte. {_ENCODINGS}")
        self._waiting = memoryview(self._head)

    @property
    def can_seek(self) -> bool:
        """Whether the stored bytes are the text, so that any stretch of it can be read alone."""
        is_as_stored = self._content is self._stored and self._is_utf8 and not self._lines_end_in_cr
        return is_as_stored and self._stored.seekable()

    def expect_text(self, format: str) -> None:
        """Refuse a Parquet file among those of a text format."""
        if self.is_parquet:
            raise DataError(f"{self.name}: expected {format}, found Parquet; all files of a dataset need one format")

    def sample(self, size: int = SAMPLE_BYTES) -> str:
        """About `size` bytes of whole lines from the start, and more if lines are long. Call it before reading."""
        while not self._ended and len(self._head) < 32 << 20 and (len(self._head) < size or self._is_short()):
            self._add_to_head(self._next(max(len(self._head), SAMPLE_BYTES)))
        self._waiting = memoryview(self._head)
        whole_lines = self._head if self._ended else self._head[: self._head.rfind(b"\n") + 1 or SAMPLE_BYTES]
        return whole_lines.decode(errors="backslashreplace")

    def readinto(self, buffer: memoryview) -> int:
        """Fill some of `buffer`, and return how much. 0 means the end. It may raise `Undecodable`."""
        while not self._waiting and not self._ended:
            if self._is_utf8 and not self._lines_end_in_cr:
                size = int(self._content.readinto(buffer))
                self._ended = not size
                self._convert(buffer[:size])
                return size
            self._waiting = memoryview(self._convert(self._next(1 << 20)))
        size = min(len(buffer), len(self._waiting))
        buffer[:size] = self._waiting[:size]
        self._waiting = self._waiting[size:]
        return size

    def read_at(self, start: int, size: int) -> bytes:
        """Stored bytes, of a stream that `can_seek`. Nothing else can be read afterwards."""
        self._stored.seek(start)
        return self._read(size)

    def fraction(self) -> float:
        """How much of the stored file has been read."""
        return min(int(self._stored.tell()) / max(self._size, 1), 1.0)

    def _is_short(self) -> bool:
        return self._head.count(b"\n") < 4

    def _read(self, size: int) -> bytes:
        parts = []
        while size and (part := self._content.read(size)):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def _next(self, size: int) -> bytes:
        data = self._read(size)
        self._ended = len(data) < size
        return data

    def _add_to_head(self, data: bytes) -> None:
        try:
            self._head += self._convert(data)
        except Undecodable as error:
            line = self._head.count(b"\n") + error.lines + 1
            raise DataError(f"{self.name}, line {line}: {error}") from None

    def _convert(self, data: Any) -> Any:
        """The bytes as UTF-8. If they are that already they are only checked, which for ASCII takes no decoding."""
        is_ascii = self._is_utf8 and not self._decoder.getstate()[0] and _is_ascii(data)
        try:
            text = "" if is_ascii else self._decoder.decode(data, self._ended)
        except UnicodeError as error:
            raise Undecodable(error, self._encoding) from None
        data = data if self._is_utf8 else text.encode()
        return data.replace(b"\r", b"\n") if self._lines_end_in_cr else data


@contextlib.contextmanager
def open_stream(file: File, encoding: str | None = None) -> Iterator[Stream]:
    """Open a file's text."""
    with contextlib.ExitStack() as stack:
        try:
            stored = stack.enter_context(file.open())
            yield Stream(file, stored, decompressed(file, stored, stack), file.name, encoding)
        except OSError as error:
            raise unreadable(file.name, error) from error
        except Undecodable as error:
            raise DataError(f"{file.name}, line {_undecodable_line(file, encoding)}: {error}") from None


def _undecodable_line(file: File, encoding: str | None) -> int:
    """Read the file again, for a reader that has not counted its lines."""
    line = 1
    buffer = bytearray(1 << 20)
    with open_stream(file, encoding) as stream:
        try:
            while size := stream.readinto(memoryview(buffer)):
                line += buffer.count(b"\n", 0, size)
        except Undecodable as error:
            line += error.lines
    return line


def _refuse_other_formats(name: str, head: bytes) -> None:
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        raise DataError(f"{name}: expected text or Parquet, found a tar archive; unpack it")
    for mark, format in _UNREAD_FORMATS.items():
        if head.startswith(mark) and b"\0" in head:
            raise DataError(f"{name}: expected text or Parquet, found {format}; convert it to Parquet or CSV")


def _is_ascii(data: Any) -> bool:
    return bool(np.frombuffer(data, np.uint8).max(initial=0) < 128)
