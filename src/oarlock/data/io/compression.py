"""Unpacking a compressed file."""

import contextlib
import io
import re
import zipfile
from typing import Any

from oarlock.data.io.files import File, unreadable
from oarlock.errors import DataError, OarlockError

_COMPRESSIONS = {
    rb"\x1f\x8b": "gz",
    rb"BZh.(1AY&SY|\x17rE8P\x90)": "bz2",  # A block, or the end of an empty part.
    rb"\xfd7zXZ\0": "xz",
    rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18": "zstd",  # A frame, or one that is skipped.
    rb"\x04\x22\x4d\x18": "lz4",
    rb"PK\x03\x04": "zip",
}
_UNREAD_COMPRESSIONS = {
    b"\xff\x06\0\0sNaPpY": "Snappy",
    b"\x82SNAPPY\0": "Snappy",
    b"\x89LZO": "LZO",
    b"7z\xbc\xaf\x27\x1c": "7-Zip",
    b"Rar!\x1a\x07": "RAR",
    b"\x1f\x9d": "Unix compress (.Z)",
    b"LZIP\x01": "lzip",
    b"\x5d\0\0": "LZMA",
}
# These have no mark of their own in Hadoop's files.
_UNREAD_SUFFIXES = {".snappy": "Snappy", ".lz4": "Hadoop's LZ4", ".deflate": "zlib", ".br": "Brotli", ".lzo": "LZO"}


class _Unpacked(io.RawIOBase):
    """Each decompressor has errors of its own. Readers see them all as `OSError`."""

    def __init__(self, content: Any) -> None:
        self._content = content

    def readinto(self, buffer: Any) -> int:
        try:
            # A failed read loses what it had unpacked. Short ones keep an error's line number near the damage.
            return int(self._content.readinto(memoryview(buffer)[: 1 << 16]))
        except Exception as error:
            raise error if isinstance(error, OSError | OarlockError) else OSError(error) from None


def decompressed(file: File, stored: Any, stack: contextlib.ExitStack) -> Any:
    """A file's content. Compression is told by the first bytes, since part files rarely have a suffix."""
    magic = stored.read(10)
    stored.seek(0)
    method = next((method for mark, method in _COMPRESSIONS.items() if re.match(mark, magic, re.DOTALL)), None)
    if method in ("gz", "bz2", "xz"):
        import xopen

        return _Unpacked(stack.enter_context(xopen.xopen(stored, "rb", threads=0, format=method)))
    if method in ("zstd", "lz4"):
        import pyarrow

        return _Unpacked(stack.enter_context(pyarrow.CompressedInputStream(pyarrow.PythonFile(stored, "r"), method)))
    if method == "zip":
        return _Unpacked(stack.enter_context(_only_member(file, stored)))
    methods = [method for mark, method in _UNREAD_COMPRESSIONS.items() if magic.startswith(mark)]
    if magic and not magic.startswith(b"PAR1"):
        methods += [method for suffix, method in _UNREAD_SUFFIXES.items() if file.path.endswith(suffix)]
    if methods:
        raise DataError(
            f"{file.name}: is compressed with {methods[0]}, which is not read; unpack it, or use gzip or zstd"
        )
    return stored


def _only_member(file: File, stored: Any) -> Any:
    try:
        archive = zipfile.ZipFile(stored)
        members = [name for name in archive.namelist() if not re.search(r"/$|\.DS_Store$|__MACOSX", name)]
        if len(members) != 1:
            advice = "save the sheet as CSV" if "[Content_Types].xml" in members else "unpack it"
            raise DataError(f"{file.name}: expected a zip of one file, found {len(members)} in it; {advice}")
        return archive.open(members[0])
    except zipfile.BadZipFile as error:
        raise unreadable(file.name, error) from error
    except RuntimeError as error:  # Encrypted, or packed by a rare method.
        raise DataError(f"{file.name}: {error}; unpack it") from error
