"""The files of a dataset, read as chunks of rows whatever their format."""

import contextlib
import dataclasses
import functools
import io
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from oarlock.data.datasets.order import Part, draw
from oarlock.data.formats import Chunk, delimited, headers, lines, multislot, pairs
from oarlock.data.formats.dialect import Preview
from oarlock.data.formats.guess import guess_format
from oarlock.data.io.excerpts import Share, excerpt, shares
from oarlock.data.io.files import File
from oarlock.data.io.filters import Filters
from oarlock.data.io.fingerprint import CHECKS, fingerprint, scripts_of
from oarlock.data.io.pipe import Stopped
from oarlock.data.io.streams import Stream, open_stream
from oarlock.data.names import Header
from oarlock.data.parsing.block import Block
from oarlock.data.parsing.scan import Ints
from oarlock.data.parsing.spelling import ColumnError, Spelling
from oarlock.data.schema import WEIGHTED, Schema, check_format
from oarlock.errors import ConfigError, DataError

_log = logging.getLogger("oarlock")

_REPORTED = 10
_SAMPLED_BYTES = 32 << 20

Bad = dict[int, Callable[[], str]]
"""The bad rows of a block, by their places in it, and a way to describe each."""


@dataclasses.dataclass(frozen=True)
class Piece:
    """A chunk, and its place in the data.

    Attributes:
        file: The number of its file.
        first: How many rows of that file come before it.
        span: How much of all that is being read lies before its start, and before its end.
    """

    chunk: Chunk
    file: int
    first: int
    span: tuple[float, float]

    def progress_at(self, row: int) -> float:
        """How much of all that is being read lies before a row."""
        return self.span[0] + (self.span[1] - self.span[0]) * row / self.chunk.rows

    def rows(self, parts: Sequence[Part]) -> Ints:
        """The chunk's rows that are in every one of `parts`."""
        rows = np.arange(self.chunk.rows)
        for part in parts:
            rows = part.select(self.file, self.first, rows)
        return rows

    def parse(self, rows: Ints) -> tuple[Block, Bad]:
        """Parse some rows. The block includes the bad ones."""
        try:
            block, faults = self.chunk.parse(rows)
        except ColumnError as error:
            raise DataError(f"{self.chunk.where(0).rpartition(', ')[0]}, {error}") from None

        def describe(place: int) -> str:
            reason = faults.explain(place)
            return f"{self.chunk.where(rows[place])}{',' if reason.startswith('column') else ':'} {reason}"

        return block, {place: functools.partial(describe, place) for place in np.flatnonzero(faults.bad).tolist()}


class BadRows:
    """Counts the bad rows that one worker meets in one pass, against the allowance."""

    def __init__(self, allowed: int, quiet: bool = False) -> None:
        self.allowed = allowed
        self.count = 0
        self.first = ""
        self._quiet = quiet

    def add(self, describe: Callable[[], str]) -> None:
        """Skip a row, or raise if that is one too many."""
        self.count += 1
        if self.count > self.allowed:
            more = f". That is more bad rows than max_bad_rows = {self.allowed}." if self.allowed else ""
            raise DataError(describe() + more)
        if self.count <= _REPORTED and not self._quiet:
            self.first = self.first or describe()
            _log.warning("Skipping %s", describe())


class Source:
    """Files, and how to read them."""

    def __init__(
        self,
        files: list[File],
        schema: Schema,
        format: str | None,
        command: str | None,
        folder: str | None,
        scoring: bool,
        hash_version: int | None,
    ) -> None:
        if not isinstance(schema, Schema):
            raise ConfigError(f"expected an oarlock.Schema, not {schema!r}")
        self.schema = schema
        self.command = command
        self.scoring = scoring
        self._format = check_format(format)
        self.files = files
        self.spelling = Spelling.of(schema, hash_version)
        self._folder = folder
        self._filters = Filters(command, folder, files, schema.encoding) if command else None
        # Of CSV files: those without rows, the header of the first other, and an order that was taken on trust.
        self._blank: set[str] = set()
        self._headers: dict[str, Header | None] = {}
        self._assumed: Header | None = None

    @property
    def format(self) -> str:
        """The format that was given, or else that of the first file with anything in it."""
        for file in self.files:
            if self._format is None:
                with self._open(file, peek=True) as stream:
                    self._resolve(file, stream)
        return self._format or "csv"

    @property
    def weighted(self) -> bool:
        """Whether ids have weights."""
        return self.format in WEIGHTED

    def columns(self) -> list[str] | None:
        """The order in which the first file names its columns, as `Schema` takes it. None if it names none."""
        header = None
        if self.format == "csv":
            header = self._first_header()
        elif self.format == "parquet" and not self.command:
            from oarlock.data.formats import parquet

            header = next((parquet.header_of(file) for file in self.files if file.size), None)
        return headers.as_columns(header, self.schema) if header else None

    def pieces(
        self, numbers: Sequence[int], stop: threading.Event | None = None, peek: bool = False, batch_size: int = 1
    ) -> Generator[Piece, None, None]:
        """Read the files with these numbers. Setting `stop` makes it raise `Stopped` soon. A `peek` is no pass.

        Pieces tend to end where batches of `batch_size` do.
        """
        reader = lines.LineReader(batch_size)
        total = max(sum(self.files[number].size for number in numbers), 1)
        done = 0
        for number in numbers:
            file = self.files[number]
            first = 0
            end = done / total
            with (
                self._open(file, stop, peek) as stream,
                contextlib.closing(self._read(reader, file, stream)) as chunks,
            ):
                for chunk in chunks:
                    if stop is not None and stop.is_set():
                        raise Stopped
                    start = end
                    end = (done + chunk.fraction * file.size) / total
                    yield Piece(chunk, number, first, (start, end))
                    first += chunk.rows
            done += file.size

    def deal(self, worker: int, workers: int) -> list[int]:
        """A worker's files when each has its own: the largest go first, each to whoever has least."""
        loads = [0] * workers
        mine = []
        for number in sorted(range(len(self.files)), key=lambda number: -self.files[number].size):
            taker = loads.index(min(loads))
            loads[taker] += self.files[number].size + 1
            if taker == worker:
                mine.append(number)
        return sorted(mine)

    def head(self, rows: int, parts: Sequence[Part], allowed: int) -> Block:
        """The first good rows. Bad ones before the last of them count against `allowed`, as in a pass."""
        blocks = [Block.empty(self.schema)]
        bad_rows = BadRows(allowed, quiet=True)
        with self._peek() as pieces:
            for piece in pieces:
                waiting = piece.rows(parts)
                while rows and len(waiting):
                    chosen, waiting = np.split(waiting, [max(rows, 256)])
                    block, bad = piece.parse(chosen)
                    good = np.delete(np.arange(len(block)), list(bad))[:rows]
                    rows -= len(good)
                    for place, describe in bad.items():
                        if rows or place < good[-1]:
                            bad_rows.add(describe)
                    blocks.append(block.take(good))
                if not rows:
                    break
        return Block.join(blocks)

    def sample(self, rows: int, parts: Sequence[Part], key: np.uint64) -> Block:
        """Random good rows from all through the files: those with the lowest draws."""
        block = Block.empty(self.schema)
        draws = np.empty(0)
        for piece in self._spread_pieces():
            chosen = piece.rows(parts)
            drawn = draw(piece.file, piece.first + chosen, key)
            wanted = drawn < (draws.max(initial=0) if len(draws) == rows else 1)
            found, bad = piece.parse(chosen[wanted])
            good = np.delete(np.arange(len(found)), list(bad))
            draws = np.concatenate([draws, drawn[wanted][good]])
            lowest = np.sort(np.argsort(draws)[:rows])
            block = Block.join([block, found.take(good)]).take(lowest)
            draws = draws[lowest]
        return block

    def filter_outputs(self) -> dict[str, str]:
        """What `compare_filter_outputs` takes from each worker."""
        return dict(self._filters.outputs) if self._filters else {}

    def compare_filter_outputs(self, outputs: Sequence[dict[str, str]]) -> None:
        """Refuse a filter that has given the workers different rows."""
        if self._filters:
            self._filters.compare(outputs)

    def count(self, most: int) -> int:
        """How many rows there are, good or bad, up to `most`. None is parsed."""
        rows = 0
        with self._peek() as pieces:
            for piece in pieces:
                if (rows := rows + piece.chunk.rows) >= most:
                    break
        return min(rows, most)

    def estimated_bytes(self) -> int:
        """Roughly what all rows take in memory. Every worker gets the same answer."""
        if self.command:  # How far a filter has read when its first rows arrive differs from run to run.
            return sum(file.size * (1 if _is_plain(file) else 5) for file in self.files)
        with self._peek() as pieces:
            for piece in pieces:
                block, _ = piece.chunk.parse(np.arange(min(piece.chunk.rows, 1000)))
                return int(
                    (block.nbytes / len(block) + 32) * piece.chunk.rows / max(piece.span[1] - piece.span[0], 1e-12)
                )
        return 0

    def fingerprint(self) -> dict[str, Any]:
        """What decides the rows. It is the same whether the format and the columns were given or found."""
        return self._files_fingerprint | {
            "schema": self.schema.replace(encoding=None).to_dict()
            | {"columns": list(self.schema.column_names) or self.columns()},
            "format": self.format,
            "pipe_command": self.command,
        }

    @functools.cached_property
    def _files_fingerprint(self) -> dict[str, Any]:
        found = fingerprint(self.files, scripts_of(self.command, self._folder))
        found[CHECKS]["encoding"] = self.schema.encoding
        if self._filters:
            found[CHECKS]["output"] = self._filters.start_digest(self.files[0])
        return found

    def _spread_pieces(self) -> Iterator[Piece]:
        """Pieces from all through the files. Those of a large file are numbered as if they were all of it."""
        reader = lines.LineReader()
        for share in shares(self.files, _SAMPLED_BYTES):
            file = self.files[share.file]
            with self._open(file, peek=True) as stream:
                if not stream.is_parquet:
                    text = io.BytesIO(excerpt(stream, file.size, share))
                    stream = Stream(file, text, text, stream.name, None)
                first = 0
                with contextlib.closing(self._read(reader, file, stream, share)) as chunks:
                    for chunk in chunks:
                        yield Piece(chunk, share.file, first, (0, 1))
                        first += chunk.rows

    def _open(
        self, file: File, stop: threading.Event | None = None, peek: bool = False
    ) -> contextlib.AbstractContextManager[Stream]:
        return self._filters.open(file, stop, peek) if self._filters else open_stream(file, self.schema.encoding)

    def _peek(self) -> contextlib.closing[Generator[Piece, None, None]]:
        return contextlib.closing(self.pieces(range(len(self.files)), peek=True))

    def _resolve(self, file: File, stream: Stream) -> str | None:
        if self._format is None and stream.is_parquet:
            self._format = "parquet"
        elif self._format is None and self.schema.separator:
            self._format = "csv"
        elif self._format is None and (sample := stream.sample()).strip():
            known = {*self.schema.label_names, *self.schema.feature_names}
            self._format = guess_format("" if self.command else file.name, sample, known)
        return self._format

    def _read(
        self, reader: lines.LineReader, file: File, stream: Stream, share: Share | None = None
    ) -> Generator[Chunk, None, None]:
        format = self._resolve(file, stream) or "multislot"  # A blank file has no rows in any format.
        if self._format not in (None, "libsvm") and not (self.schema.dense or self.schema.sparse):
            raise ConfigError(f"the schema names no features; list the columns of {file.name} in `dense` and `sparse`")
        if stream.is_parquet and format != "parquet":
            raise DataError(f"{file.name}: expected {format}, found Parquet; all files of a dataset need one format")
        chunks: Iterator[Chunk]
        if format == "parquet":
            from oarlock.data.formats import parquet

            if self.command:
                raise ConfigError("pipe_command must write text, not Parquet")
            chunks = parquet.chunks(file, self.schema, self.scoring, self.spelling, share)
        elif format == "csv":
            chunks = self._read_csv(reader, file, stream)
        elif format == "multislot":
            chunks = multislot.chunks(reader, stream, self.schema, self.scoring)
        else:
            chunks = pairs.chunks(reader, stream, self.schema, self.scoring, format)
        yield from chunks

    def _read_csv(self, reader: lines.LineReader, file: File, stream: Stream) -> Iterator[Chunk]:
        table = delimited.sniff(stream, self.schema, self.scoring)
        top = self._note_header(file, stream, table)
        if top is None and table.rows:
            first = self._first_header()
            top = headers.find_unnamed(stream.name, table, self.schema, self.scoring, first)
            if not (first or self.schema.columns):
                self._assumed = top.header
        elif top and self._assumed:
            headers.check_same_order(self._assumed, top.header, self.schema)
        return delimited.chunks(reader, stream, table, top, self.schema, self.scoring, self.spelling)

    def _note_header(self, file: File, stream: Stream, table: Preview) -> headers.Layout | None:
        top = headers.find_named(stream.name, table, self.schema) if table.rows else None
        if not table.rows:
            self._blank.add(file.name)
        elif file == self._first_file():
            self._headers[file.name] = top.header if top else None
        return top

    def _first_file(self) -> File | None:
        return next((file for file in self.files if file.name not in self._blank), None)

    def _first_header(self) -> Header | None:
        """The header of the first CSV file that has rows. It stands for those without, as `split` leaves them."""
        while (file := self._first_file()) and file.name not in self._headers:
            with self._open(file, peek=True) as stream:
                self._note_header(file, stream, delimited.sniff(stream, self.schema, self.scoring))
        return self._headers[file.name] if file else None


def _is_plain(file: File) -> bool:
    with file.open() as stored:
        return b"\0" not in stored.read(4096)
