"""From a stored file to UTF-8 bytes: decompression and encodings."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from oarlock.data.files import File
from oarlock.errors import DataError
from oarlock.log import logger

SAMPLE_BYTES = 128 << 10
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, UnicodeError)

_LEGACY = "oarlock.legacy"
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}


def _as_legacy(error: UnicodeError) -> tuple[str, int]:
    """Read a byte that is not UTF-8 as Windows-1252, which agrees with Latin-1 on every letter."""
    assert isinstance(error, UnicodeDecodeError)
    stray = error.object[error.start : error.start + 1]
    return stray.decode("cp1252", "ignore") or stray.decode("latin-1"), error.start + 1


codecs.register_error(_LEGACY, _as_legacy)


def decode(data: bytes) -> str:
    """Decode UTF-8, or Latin-1 where it is not that."""
    return data.decode(errors=_LEGACY)


def _is_another_encoding(head: bytes) -> bool:
    """Latin-1 has its accents by ones and twos, and GBK and the like have whole words of bytes that are not UTF-8."""
    return b"\0" not in head and bool(re.search("[\udc80-\udcff]{4}", head.decode(errors="surrogateescape")))


@functools.lru_cache(maxsize=1024)  # Each pass opens the file again.
def _warn_of_encoding(name: str) -> None:
    logger.warning(
        "%s is not UTF-8, so it is read as Latin-1, which it does not look like. Its ids will not match the same "
        "words in UTF-8 or in Python. Convert it first: for GBK, `iconv -f gb18030 -t utf-8`.",
        name,
    )


class Stream:
    """The text of one file. `sample` is its start, for guessing the layout; `readinto` gives all of it."""

    def __init__(self, file: File, stored: Any, content: Any, name: str) -> None:
        self.name = name
        self._size, self._stored, self._content = file.size, stored, content
        self._decoder: codecs.IncrementalDecoder | None = None
        self._old_mac = False
        head = self._read(SAMPLE_BYTES)
        encoding = next((name for mark, name in _BOMS.items() if head.startswith(mark)), None)
        if encoding is None and len(head) > 3 and head[:4].count(0) == 2 and head[0:3:2].count(0) != 1:
            encoding = "utf-16-le" if head[0] else "utf-16-be"
        self._ended = len(head) < SAMPLE_BYTES
        self.is_parquet = head.startswith(b"PAR1") and b"\0" in head
        if encoding or not (head.isascii() or self.is_parquet):
            self._decoder = codecs.getincrementaldecoder(encoding or "utf-8-sig")("strict" if encoding else _LEGACY)
            if not encoding and _is_another_encoding(head):
                _warn_of_encoding(name)
        head = self._convert(head)
        if b"\r" in head[:-1] and b"\n" not in head:
            self._old_mac, head = True, head.replace(b"\r", b"\n")
        self._head = head
        self._waiting = memoryview(head)

    def sample(self, size: int = SAMPLE_BYTES) -> str:
        """About `size` bytes of whole lines from the start, and more if lines are long. Call it before reading."""
        while not self._ended and len(self._head) < 32 << 20 and (len(self._head) < size or self._is_short()):
            self._head += self._next(max(len(self._head), SAMPLE_BYTES))
        self._waiting = memoryview(self._head)
        return decode(self._head if self._ended else self._head[: self._head.rfind(b"\n") + 1 or SAMPLE_BYTES])

    def recode(self) -> None:
        """Turn Latin-1 into UTF-8 even if the file began as ASCII. It costs a copy, which numbers do not need."""
        if self._decoder is None:
            self._decoder = codecs.getincrementaldecoder("utf-8")(_LEGACY)
            self._head = self._convert(self._head)
            self._waiting = memoryview(self._head)

    def readinto(self, buffer: memoryview) -> int:
        """Fill some of `buffer`, and return how much. 0 means the end."""
        while not self._waiting and not self._ended:
            if self._decoder is None and not self._old_mac:
                return int(self._content.readinto(buffer))
            self._waiting = memoryview(self._next(1 << 20))
        size = min(len(buffer), len(self._waiting))
        buffer[:size] = self._waiting[:size]
        self._waiting = self._waiting[size:]
        return size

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
        return self._convert(data)

    def _convert(self, data: bytes) -> bytes:
        if self._decoder is not None:
            data = self._decoder.decode(data, self._ended).encode()
        return data.replace(b"\r", b"\n") if self._old_mac else data


@contextlib.contextmanager
def open_stream(file: File) -> Iterator[Stream]:
    """Open a file's text."""
    with contextlib.ExitStack() as stack:
        try:
            stored = stack.enter_context(file.open())
            yield Stream(file, stored, decompressed(file, stored, stack), file.name)
        except READ_ERRORS as error:
            raise unreadable(file.name, error) from error


def unreadable(where: str, error: BaseException) -> DataError:
    """The error for a file whose bytes ran out or made no sense."""
    return DataError(f"{where}: expected more data, but the file is cut off or damaged ({error})")


def decompressed(file: File, stored: Any, stack: contextlib.ExitStack) -> Any:
    """A file's content. Compression is told by the first bytes, since part files rarely have a suffix."""
    magic = stored.read(10)
    stored.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return stack.enter_context(gzip.GzipFile(fileobj=stored, mode="rb"))
    if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
        return stack.enter_context(bz2.BZ2File(stored))
    if magic.startswith(b"\xfd7zXZ\0"):
        return stack.enter_context(lzma.LZMAFile(stored))
    if magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
        import pyarrow

        return stack.enter_context(pyarrow.CompressedInputStream(pyarrow.PythonFile(stored, "r"), "zstd"))
    if not magic.startswith(b"PK\x03\x04"):
        return stored
    archive = stack.enter_context(zipfile.ZipFile(stored))
    members = [name for name in archive.namelist() if not name.endswith(("/", ".DS_Store")) and "__MACOSX" not in name]
    if len(members) != 1:
        advice = "save the sheet as CSV" if "[Content_Types].xml" in members else "unpack it"
        raise DataError(f"{file.name}: expected a zip of one file, found {len(members)} in it; {advice}")
    try:
        return stack.enter_context(archive.open(members[0]))
    except (RuntimeError, io.UnsupportedOperation) as error:  # Encrypted, or packed by a rare method.
        raise DataError(f"{file.name}: {error}; unpack it") from error
