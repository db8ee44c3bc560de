"""Parquet, decoded by PyArrow."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from oarlock.data.formats import Chunk
from oarlock.data.io.excerpts import ENOUGH_PLACES, Share
from oarlock.data.io.files import File
from oarlock.data.io.prefetch import Prefetcher
from oarlock.data.names import Header
from oarlock.data.parsing.block import Block
from oarlock.data.parsing.faults import Faults
from oarlock.data.parsing.plan import ParsePlan
from oarlock.data.parsing.scan import Ints
from oarlock.data.parsing.spelling import Spelling
from oarlock.data.parsing.tables import needed_columns, parse_table
from oarlock.data.schema import Schema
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


def batches(parquet: Any, columns: list[str] | None, share: Share | None = None) -> Generator[Any, None, None]:
    """Decode some columns of all rows, or with a `share`, of rows from all through the file."""
    groups = range(parquet.num_row_groups)
    most = None
    if share is not None and sum(parquet.metadata.row_group(k).total_byte_size for k in groups) > share.size:
        groups = groups[:: -(-len(groups) // share.stretches)]
        most = 1 if share.hurry or len(groups) >= ENOUGH_PLACES else None
    for group in groups:  # Given all groups at once, PyArrow keeps what it has read.
        yield from itertools.islice(parquet.iter_batches(CHUNK_ROWS, [group], columns, use_threads=False), most)


def chunks(file: File, schema: Schema, scoring: bool, spelling: Spelling, share: Share | None) -> Iterator[Chunk]:
    """Read a Parquet file, or a `share` of it."""
    if not file.size:
        return
    with open_parquet(file) as parquet:
        header = Header(parquet.schema_arrow.names, file.name)
        plan = ParsePlan.for_header(schema, scoring, header)
        stored = {name: header.names[place] for name, place in needed_columns(plan, header).items()}
        done = 0
        total = parquet.metadata.num_rows

        columns = list(dict.fromkeys(stored.values()))
        # Decoding takes about as long as parsing, so each has a thread.
        with contextlib.closing(Prefetcher(lambda _: batches(parquet, columns, share))) as decoded:
            for batch in filter(len, decoded):
                parse = functools.partial(_parse, file.name, plan, spelling, batch, stored)
                where = functools.partial(_where, file.name, done)
                done += len(batch)
                yield Chunk(len(batch), done / total, parse, where)


def _where(name: str, first: int, row: int) -> str:
    return f"{name}, row {first + row + 1}"


def _parse(
    name: str, plan: ParsePlan, spelling: Spelling, batch: Any, stored: dict[str, str], rows: Ints
) -> tuple[Block, Faults]:
    try:
        consecutive = len(rows) and rows[-1] - rows[0] == len(rows) - 1
        batch = batch.slice(rows[0], len(rows)) if consecutive else batch.take(rows)
        columns = {name: batch.column(column) for name, column in stored.items()}
        return parse_table(plan, columns, len(rows), "parquet", spelling)
    except (DataError, pa.ArrowException) as error:
        raise DataError(f"{name}, {error}") from error
