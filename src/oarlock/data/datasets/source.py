"""The files of a dataset, read as chunks of rows whatever their format."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from oarlock.data.datasets.order import Part, draw
from oarlock.data.formats import Chunk, lines
from oarlock.data.formats.reader import FileReader
from oarlock.data.io.excerpts import shares
from oarlock.data.io.files import File
from oarlock.data.io.filters import Filters
from oarlock.data.io.fingerprint import CHECKS, fingerprint, scripts_of, table_digest
from oarlock.data.io.pipe import Stopped
from oarlock.data.names import MAX_COLUMNS, Header
from oarlock.data.parsing.block import Block
from oarlock.data.parsing.scan import Ints
from oarlock.data.parsing.spelling import ColumnError, Spelling
from oarlock.data.schema import WEIGHTED, Schema
from oarlock.errors import ConfigError, DataError

_log = logging.getLogger("oarlock")

_REPORTED = 10
_SAMPLED_BYTES = 32 << 20
_INDEX_BYTES = 32  # For each row in memory: its number, its place, its order and where its ids start.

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
        self.files = files
        self.spelling = Spelling.of(schema, hash_version)
        self._folder = folder
        self._filters = Filters(command, folder, files, schema.encoding) if command else None
        self.reader = FileReader(files, schema, format, scoring, self.spelling, self._filters)

    @property
    def weighted(self) -> bool:
        """Whether ids have weights."""
        return self.reader.format in WEIGHTED

    def keeping(self, column: str) -> "Source":
        """The same files, with one more kept column."""
        schema = self.schema.replace(keep=[*self.schema.keep, column])
        return Source(self.files, schema, self.reader.format, self.command, self._folder, self.scoring, None)

    def pieces(
        self, numbers: Sequence[int], stop: threading.Event | None = None, peek: bool = False, batch_size: int = 1
    ) -> Generator[Piece, None, None]:
        """Read the files with these numbers. Setting `stop` makes it raise `Stopped` soon.

        After a `peek`, a filter is left running for the next reader. Pieces tend to end where batches of
        `batch_size` do.
        """
        line_reader = lines.LineReader(batch_size)
        total = max(sum(self.files[number].size for number in numbers), 1)
        done = 0
        for number in numbers:
            file = self.files[number]
            first = 0
            end = done / total
            with contextlib.closing(self.reader.chunks(line_reader, file, stop, peek)) as chunks:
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

    def constant_labels(self, parts: Sequence[Part]) -> dict[str, float]:
        """The labels that have one value in all good rows that have any. It is NaN if none has."""
        seen: dict[str, set[float]] = {name: set() for name in self.schema.label_names}
        if not seen:
            return {}
        with self._peek() as pieces:
            for piece in pieces:
                block, bad = piece.parse(piece.rows(parts))
                labels = np.delete(block.numbers[:, -len(seen) :], list(bad), axis=0)
                for values, column in zip(seen.values(), labels.T, strict=True):
                    values.update(np.unique(column[~np.isnan(column)]).tolist())
                if all(len(values) > 1 for values in seen.values()):
                    break
        return {name: values.pop() if values else np.nan for name, values in seen.items() if len(values) < 2}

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
            return sum(file.size * (1 if _looks_like_text(file) else 5) for file in self.files)
        with self._peek() as pieces:
            for piece in pieces:
                block, _ = piece.chunk.parse(np.arange(min(piece.chunk.rows, 1000)))
                row_bytes = block.nbytes / len(block) + _INDEX_BYTES
                return int(row_bytes * piece.chunk.rows / max(piece.span[1] - piece.span[0], 1e-12))
        return 0

    def fingerprint(self) -> dict[str, Any]:
        """What decides the rows. It is the same whether the format and the columns were given or found."""
        return self._files_fingerprint | {
            "schema": self.schema.replace(encoding=None, nullable=()).to_dict()
            | {"columns": list(self.schema.column_names) or self.reader.columns()},
            "format": self.reader.format,
            "pipe_command": self.command,
        }

    @functools.cached_property
    def _files_fingerprint(self) -> dict[str, Any]:
        found = fingerprint(self.files, scripts_of(self.command, self._folder))
        found[CHECKS]["encoding"] = self.schema.encoding
        if digest := table_digest(self.files, Header(self.schema.read_names[:MAX_COLUMNS], "the schema")):
            found[CHECKS]["table"] = digest
        if self._filters:
            found[CHECKS]["output"] = self._filters.start_digest(self.files[0])
        return found

    def _spread_pieces(self) -> Iterator[Piece]:
        """Pieces from all through the files. Those of a large file are numbered as if they were all of it."""
        line_reader = lines.LineReader()
        for share in shares(self.files, _SAMPLED_BYTES):
            first = 0
            chunks = self.reader.chunks(line_reader, self.files[share.file], stop=None, peek=True, share=share)
            with contextlib.closing(chunks):
                for chunk in chunks:
                    yield Piece(chunk, share.file, first, (0, 1))
                    first += chunk.rows

    def _peek(self) -> contextlib.closing[Generator[Piece, None, None]]:
        return contextlib.closing(self.pieces(range(len(self.files)), peek=True))


def _looks_like_text(file: File) -> bool:
    with file.open() as stored:
        return b"\0" not in stored.read(4096)
