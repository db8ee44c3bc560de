"""`oarlock import-paddle`: a sparse table that Paddle saved as text, in Oarlock's format."""

import glob
import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.checkpoint import Reader, Writer, manifest, sorting
from oarlock.checkpoint.manifest import StoredTable
from oarlock.checkpoint.writer import Series
from oarlock.data.io.files import File, find_files
from oarlock.data.io.streams import open_stream
from oarlock.errors import ConfigError, DataError
from oarlock.paddle.lines import Layout
from oarlock.table.columns import PIECE_BYTES
from oarlock.table.options import ShowClickEntry
from oarlock.table.spec import TableSpec

_READ_BYTES = 8 << 20
# The ids of a whole table share a larger divisor by chance about once in 2 ** rows.
_ROWS_BEYOND_CHANCE = 20
# A sparse table's files: the server's number, and the shard's. A dense table's have only the first.
_SHARD = re.compile(r"(.*)/part-\d+-(\d+)(\.gz)?")


def convert(sources: Sequence[str], out: Path, layout: Layout, name: str) -> int:
    """Write the rows of `sources` to `out`, and count them. A later source's row replaces an earlier one's."""
    if (out / manifest.NAME).exists() and (kind := Reader(out).manifest.kind) != "tables":
        raise ConfigError(f"{out} holds a {kind}, which the table would replace whole; give --out a folder of its own")
    spec = TableSpec(name, layout.dim, entries=(ShowClickEntry(),))
    saves = [(source, _table_files(source)) for source in sources]
    with Writer.open(out, "tables", {"imported_from": "paddle"}) as writer:
        series = Series(writer, "table0", PIECE_BYTES)
        pieces = (piece for index, save in enumerate(saves) for piece in _read_save(*save, layout, index))
        for records in sorting.in_hash_order(pieces, writer.target.parent):
            ids = records["ids"]
            source = records["source"]
            again = ids[1:] == ids[:-1]
            if (twice := again & (source[1:] == source[:-1])).any():
                row = twice.argmax()
                raise DataError(
                    f"{sources[source[row]]}: id {ids[row]} occurs twice. Give each save as a source of its own"
                )
            newest = records[np.append(~again, True)]
            series.add({key: newest[key] for key in ("ids", "weight", "shows", "clicks")})
        parts, rows = series.close()
        if not rows:
            raise DataError(f"there are no rows in {', '.join(sources)}")
        writer.manifest.tables[name] = StoredTable(spec=spec.to_json(), step=0, rows=rows, parts=parts)
    return rows


def _table_files(source: str) -> list[File]:
    """In a folder that Paddle saved, the files of its one sparse table."""
    files = find_files(source)
    shards = [(file, match) for file in files if (match := _SHARD.fullmatch(file.path))]
    if not shards:
        return files
    if len(tables := sorted({match[1] for _, match in shards})) > 1:
        raise ConfigError(f"{source} holds {len(tables)} sparse tables; give one, such as {tables[0]}")
    numbers = {int(match[2]) for _, match in shards}
    if _is_whole(source) and (missing := set(range(max(numbers))) - numbers):
        raise DataError(f"{tables[0]} lacks shard {min(missing)}; copy every server's files into it")
    return [file for file, _ in shards]


def _is_whole(source: str) -> bool:
    """Whether a source stands for a whole table, and not for files that the user has picked."""
    return not _SHARD.fullmatch(f"/{source}") and (Path(source).is_dir() or not glob.has_magic(source))


def _read_save(source: str, files: list[File], layout: Layout, index: int) -> Iterator[NDArray[Any]]:
    """The records of one save, and then an error if its last shards are missing.

    A save does not say how many shards it has. But shard k of n holds the ids that leave k when divided by n.
    """
    divisor = 0
    rows = 0
    shards = 0
    for file in files:
        match = _SHARD.fullmatch(file.path)
        shard = int(match[2]) if match else 0
        shards = max(shards, shard + 1)
        for records in _read(file, layout, index):
            if match:
                ids = records["ids"][records["ids"] != shard]
                divisor = math.gcd(divisor, int(np.gcd.reduce(ids - np.uint64(shard), initial=0)))
                rows += len(ids)
            yield records
    if _is_whole(source) and divisor > shards and (divisor % shards or rows >= _ROWS_BEYOND_CHANCE):
        raise DataError(
            f"{source} has {shards} shards, but its ids are those of a table of {divisor}; copy every server's files "
            f"into it. If it is whole, give its files instead: '{posixpath.dirname(files[0].name)}/part-*'"
        )


def _read(file: File, layout: Layout, source: int) -> Iterator[NDArray[Any]]:
    with open_stream(file) as stream:
        buffer = memoryview(bytearray(_READ_BYTES))
        rest = b""
        line = 1
        while (size := stream.readinto(buffer)) or rest:
            text = rest + buffer[:size]
            end = text.rfind(b"\n") + 1 if size else len(text)
            if len(rest := text[end:]) > _READ_BYTES:
                raise DataError(f"{file.name}, line {line}: expected a line of text, found {len(rest):,} bytes or more")
            records = layout.parse(text[:end], file.name, line)
            records["source"] = source
            line += text.count(b"\n")
            yield records
