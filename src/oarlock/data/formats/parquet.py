"""Parquet, decoded by PyArrow."""

import contextlib
import functools
import threading
from collections.abc import Generator, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from oarlock.data.assemble import Plan
from oarlock.data.block import Block
from oarlock.data.faults import Faults
from oarlock.data.files import File
from oarlock.data.formats import Chunk
from oarlock.data.names import Header
from oarlock.data.readahead import ReadAhead
from oarlock.data.scan import Ints
from oarlock.data.schema import Schema
from oarlock.data.tables import needed_columns, parse_table
from oarlock.errors import DataError, OarlockError

CHUNK_ROWS = 12_000


@contextlib.contextmanager
def open_parquet(file: File) -> Iterator[Any]:
    """Open a file so that a large row group is not read all at once."""
    try:
        with file.open() if file.filesystem else pa.OSFile(file.path) as stored:
            yield pq.ParquetFile(stored, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True)
    except OarlockError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{file.name}: expected Parquet, but the file is cut off, damaged or not that ({error})"
        ) from error


def header_of(file: File) -> Header:
    """The names of a file's columns."""
    with open_parquet(file) as parquet:
        return Header(parquet.schema_arrow.names, file.name)


def chunks(file: File, schema: Schema, scoring: bool) -> Iterator[Chunk]:
    """Read a Parquet file."""
    if not file.size:
        return
    with open_parquet(file) as parquet:
        header = Header(parquet.schema_arrow.names, file.name)
        plan = Plan.for_header(schema, scoring, header)
        stored = {name: header.names[place] for name, place in needed_columns(plan, header).items()}
        done, total = 0, parquet.metadata.num_rows

        def decode(_: threading.Event) -> Generator[Any, None, None]:
            for group in range(parquet.num_row_groups):  # Given all groups at once, PyArrow keeps what it has read.
                yield from parquet.iter_batches(CHUNK_ROWS, [group], list(dict.fromkeys(stored.values())), False)

        # Decoding takes about as long as parsing, so each has a thread.
        with contextlib.closing(ReadAhead(decode)) as batches:
            for batch in filter(len, batches):
                parse = functools.partial(_parse, file.name, plan, batch, stored)
                where = functools.partial(_where, file.name, done)
                done += len(batch)
                yield Chunk(len(batch), done / total, parse, where)


def _where(name: str, first: int, row: int) -> str:
    return f"{name}, row {first + row + 1}"


def _parse(name: str, plan: Plan, batch: Any, stored: dict[str, str], rows: Ints) -> tuple[Block, Faults]:
    try:
        consecutive = len(rows) and rows[-1] - rows[0] == len(rows) - 1
        batch = batch.slice(rows[0], len(rows)) if consecutive else batch.take(rows)
        return parse_table(plan, {name: batch.column(column) for name, column in stored.items()}, len(rows), "parquet")
    except (DataError, pa.ArrowException) as error:
        raise DataError(f"{name}, {error}") from error
