"""Parquet, decoded by PyArrow."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from oarlock.data.formats import Chunk
from oarlock.data.io.excerpts import ENOUGH_PLACES, Share, spread
from oarlock.data.io.files import File
from oarlock.data.io.frames import categories, leaves
from oarlock.data.io.prefetch import Prefetcher
from oarlock.data.io.reopening import replaced
from oarlock.data.names import Header
from oarlock.data.parsing.block import Block
from oarlock.data.parsing.faults import Faults
from oarlock.data.parsing.plan import ParsePlan
from oarlock.data.parsing.scan import Ints
from oarlock.data.parsing.spelling import Spelling
from oarlock.data.parsing.tables import needed_columns, parse_table
from oarlock.data.schema import Schema
from oarlock.errors import DataError, OarlockError
from oarlock.transport import storage

CHUNK_ROWS = 22_000  # No power of two, with which all the columns would compete for the same lines of the cache.


class ParquetFile:
    """An open file, whose columns are the fields of its structs, under the names that its table gives them."""

    def __init__(self, file: File, stored: Any) -> None:
        self._file = file
        self._parquet = _reader(file, stored)
        metadata = self._parquet.metadata
        self._groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        self.rows = metadata.num_rows
        found = [leaf for field in self._parquet.schema_arrow for leaf in leaves(field.name, pa.nulls(0, field.type))]
        self._shown = {leaf.name: leaf.name for leaf in found} if file.renamed is None else file.renamed
        found = [leaf for leaf in found if leaf.name in self._shown]
        self._paths = {self._shown[leaf.name]: leaf.path for leaf in found}
        self.header = Header([self._shown[leaf.name] for leaf in found], file.name)

    def categories(self) -> set[str]:
        return categories(self._parquet.schema_arrow).intersection(self.header.names)

    def batches(
        self, names: list[str], places: Mapping[int, int | None]
    ) -> Generator[tuple[Ints, dict[str, Any]], None, None]:
        """The numbers and some columns of the rows in some `places`."""
        paths = list(dict.fromkeys(self._paths[name] for name in names))
        firsts = list(itertools.accumulate((group.num_rows for group in self._groups), initial=0))
        for group, most in places.items():  # Given all groups at once, PyArrow keeps what it has read.
            first = firsts[group]
            for batch in itertools.islice(self._read_group(group, paths), most):
                rows = np.arange(first, first + len(batch))
                first += len(batch)
                if (kept := self._file.kept_rows) is not None:
                    chosen = np.append(kept[rows[0] : first], np.ones(len(rows), np.bool_))[: len(rows)]
                    rows = rows[chosen]
                    batch = batch.filter(chosen)
                found = (leaf for pair in zip(batch.schema.names, batch.columns, strict=True) for leaf in leaves(*pair))
                if len(rows):
                    yield rows, {self._shown.get(leaf.name, ""): leaf.array for leaf in found}

    def sample(self, share: Share, rows: int) -> Iterator[dict[str, Any]]:
        """About this many rows of every column, in several parts."""
        places = self.places(share)
        if places and share.file == 0:
            places[0] = None  # Writers sort within each file, nulls first, so the starts of groups can be all alike.
        sizes = {group: most * CHUNK_ROWS if most else self.rows for group, most in places.items()}
        total = sum(min(self._groups[group].num_rows, size) for group, size in sizes.items())
        for numbers, columns in self.batches(self.header.names, places):
            chosen = pa.array(spread(len(numbers), -(-len(numbers) * rows // total)))
            yield {name: _without_views(columns[name]).take(chosen) for name in self.header.names}

    def places(self, share: Share | None) -> dict[int, int | None]:
        """Which row groups to read for all rows or for a `share` of them, and how many batches of each if not all."""
        count = len(self._groups)
        if share is None or sum(group.total_byte_size for group in self._groups) <= share.size:
            return dict.fromkeys(range(count))
        groups = spread(count, min(share.stretches, count))
        return dict.fromkeys(groups, 1 if share.hurry or len(groups) >= ENOUGH_PLACES else None)

    def _read_group(self, group: int, paths: list[str]) -> Iterator[pa.RecordBatch]:
        given = 0
        try:
            for batch in self._parquet.iter_batches(CHUNK_ROWS, [group], paths, False):
                yield batch
                given += 1
        except OSError as error:
            if not storage.is_transient(error):
                raise
            # PyArrow's own file is faster, but ours outlasts such faults.
            with self._file.open() as stored:
                again = _reader(self._file, stored)
                if not again.metadata.equals(self._parquet.metadata):
                    raise replaced(self._file.name) from None
                yield from itertools.islice(again.iter_batches(CHUNK_ROWS, [group], paths, False), given, None)


def _reader(file: File, stored: Any) -> pq.ParquetFile:
    # A large row group is not read all at once. Each request to remote storage takes a while, so those are larger.
    buffer = 4 << 20 if file.filesystem else 1 << 18
    return pq.ParquetFile(stored, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True)


@contextlib.contextmanager
def open_parquet(file: File) -> Iterator[ParquetFile]:
    """Open a file. What goes wrong while it is open is an error that names it."""

    def attempt() -> ParquetFile:
        return ParquetFile(file, stack.enter_context(pa.OSFile(file.path) if file.is_local else file.open()))

    try:
        with contextlib.ExitStack() as stack:
            yield storage.retrying(attempt, file.name)
    except OarlockError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{file.name}: expected Parquet, but the file is cut off, damaged or not that ({error})"
        ) from error


def chunks(
    file: File,
    schema: Schema,
    scoring: bool,
    spelling: Spelling,
    complete: Callable[[File, Header], Header],
    share: Share | None,
) -> Iterator[Chunk]:
    """Read a Parquet file, or a `share` of it. `complete` adds the columns that it does not hold to its header."""
    if not file.size:
        return
    with open_parquet(file) as parquet:
        if not parquet.rows:
            return
        header = complete(file, parquet.header)
        plan = ParsePlan.for_header(schema, scoring, header)
        sources = {name: header.names[place] for name, place in needed_columns(plan, header).items()}
        stored = [name for name in sources.values() if name not in header.constants]
        # Decoding takes about as long as parsing, so each has a thread.
        with contextlib.closing(Prefetcher(lambda _: parquet.batches(stored, parquet.places(share)))) as decoded:
            for rows, found in decoded:
                found |= {name: pa.repeat(text or None, len(rows)) for name, text in header.constants.items()}
                columns = {name: found[source] for name, source in sources.items()}
                parse = functools.partial(_parse, file.name, plan, spelling, columns)
                yield Chunk(len(rows), (rows[-1] + 1) / parquet.rows, parse, functools.partial(_where, file.name, rows))


def _where(name: str, numbers: Ints, row: int) -> str:
    return f"{name}, row {numbers[row] + 1}"


def _without_views(array: Any) -> Any:
    """PyArrow cannot `take` from a view."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    is_view = pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type)
    return array.cast(plain[array.type]) if is_view else array


def _parse(
    name: str, plan: ParsePlan, spelling: Spelling, columns: Mapping[str, Any], rows: Ints
) -> tuple[Block, Faults]:
    try:
        if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
            chosen = {key: array.slice(rows[0], len(rows)) for key, array in columns.items()}
        else:
            indices = pa.array(rows)
            chosen = {key: _without_views(array).take(indices) for key, array in columns.items()}
        return parse_table(plan, chosen, len(rows), "parquet", spelling)
    except (DataError, pa.ArrowException) as error:
        raise DataError(f"{name}, {error}") from error
