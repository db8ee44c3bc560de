"""The files of a dataset, read as chunks of rows whatever their format."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash

from oarlock.data.block import Block
from oarlock.data.files import File, Paths, find_files
from oarlock.data.formats import Chunk, delimited, multislot, pairs
from oarlock.data.formats.guess import WEIGHTED, check_format, guess_format
from oarlock.data.order import Part
from oarlock.data.pipe import Stopped
from oarlock.data.scan import Ints
from oarlock.data.schema import Schema
from oarlock.data.streams import Stream, open_stream
from oarlock.errors import ConfigError, DataError

_log = logging.getLogger("oarlock")

_REPORTED = 10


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

    def parse(self, rows: Ints) -> tuple[Block, dict[int, Callable[[], str]]]:
        """Parse some rows. Also return the bad ones, by their place in the block, and a way to describe each."""
        block, faults = self.chunk.parse(rows)

        def describe(place: int) -> str:
            reason = faults.explain(place)
            return f"{self.chunk.where(rows[place])}{',' if reason.startswith('column') else ':'} {reason}"

        return block, {place: functools.partial(describe, place) for place in np.flatnonzero(faults.bad).tolist()}


class BadRows:
    """Counts the bad rows that one worker meets in one pass, against the allowance."""

    def __init__(self, allowed: int) -> None:
        self.allowed, self.count, self.first = allowed, 0, ""

    def add(self, describe: Callable[[], str]) -> None:
        """Skip a row, or raise if that is one too many."""
        self.count += 1
        if self.count > self.allowed:
            more = f". That is more bad rows than max_bad_rows = {self.allowed}." if self.allowed else ""
            raise DataError(describe() + more)
        if self.count <= _REPORTED:
            self.first = self.first or describe()
            _log.warning("Skipping %s", describe())


class Source:
    """Files, and how to read them."""

    def __init__(self, files: Paths, schema: Schema, format: str | None, command: str | None, scoring: bool) -> None:
        if not isinstance(schema, Schema):
            raise ConfigError(f"expected an oarlock.Schema, not {schema!r}")
        self.schema, self.command, self.scoring = schema, command, scoring
        self._given = self._format = check_format(format)
        self.files = find_files(files)

    @property
    def format(self) -> str:
        """The format that was given, or else that of the first file with anything in it."""
        for file in self.files:
            if self._format is None:
                with open_stream(file, self.command) as stream:
                    self._resolve(file, stream)
        return self._format or "csv"

    @property
    def weighted(self) -> bool:
        """Whether ids have weights."""
        return self.format in WEIGHTED

    def pieces(self, numbers: Sequence[int], stop: threading.Event | None = None) -> Generator[Piece, None, None]:
        """Read the files with these numbers. Setting `stop` makes it raise `Stopped` soon."""
        total, done = max(sum(self.files[number].size for number in numbers), 1), 0
        for number in numbers:
            file, first, end = self.files[number], 0, done / total
            with (
                open_stream(file, self.command, stop) as stream,
                contextlib.closing(self._read(file, stream)) as chunks,
            ):
                for chunk in chunks:
                    if stop is not None and stop.is_set():
                        raise Stopped
                    start, end = end, (done + chunk.fraction * file.size) / total
                    yield Piece(chunk, number, first, (start, end))
                    first += chunk.rows
            done += file.size

    def deal(self, worker: int, workers: int) -> list[int]:
        """A worker's files when each has its own: the largest go first, each to whoever has least."""
        loads, mine = [0] * workers, []
        for number in sorted(range(len(self.files)), key=lambda number: -self.files[number].size):
            taker = loads.index(min(loads))
            loads[taker] += self.files[number].size + 1
            if taker == worker:
                mine.append(number)
        return sorted(mine)

    def head(self, rows: int, parts: Sequence[Part], allowed: int) -> Block:
        """The first good rows."""
        blocks: list[Block] = []
        with contextlib.closing(self.pieces(range(len(self.files)))) as pieces:
            for piece in pieces:
                waiting = piece.rows(parts)
                while rows and len(waiting):
                    chosen, waiting = np.split(waiting, [max(rows, 256)])
                    block, bad = piece.parse(chosen)
                    if not blocks and len(bad) == len(chosen) > allowed:  # The schema is wrong, not a row.
                        raise DataError(bad[0]())
                    blocks.append(block.take(np.delete(np.arange(len(block)), list(bad))[:rows]))
                    rows -= len(blocks[-1])
                if not rows:
                    break
        return Block.join(blocks or [Block.empty(self.schema)])

    def estimated_bytes(self) -> int:
        """Roughly what all rows take in memory. Every worker gets the same answer."""
        if self.command:  # How far a filter has read when its first rows arrive differs from run to run.
            return sum(file.size * (1 if _is_plain(file) else 5) for file in self.files)
        with contextlib.closing(self.pieces(range(len(self.files)))) as pieces:
            for piece in pieces:
                block, _ = piece.chunk.parse(np.arange(min(piece.chunk.rows, 1000)))
                return int(
                    (block.nbytes / len(block) + 32) * piece.chunk.rows / max(piece.span[1] - piece.span[0], 1e-12)
                )
        return 0

    def fingerprint(self) -> dict[str, Any]:
        """What decides the rows. Folders may move, so only base names count."""
        sampled = self.files[:: -(-len(self.files) // 32)]
        return {
            "files": [PurePath(file.path).name for file in self.files],
            "sizes": [file.size for file in self.files],
            "content": xxhash.xxh64_hexdigest("".join(file.sample_digest() for file in sampled).encode()),
            "schema": self.schema.to_dict(),
            "format": self._given if self.command else self.format,
            "pipe_command": self.command,
        }

    def _resolve(self, file: File, stream: Stream) -> str | None:
        if self._format is None and stream.is_parquet:
            self._format = "parquet"
        elif self._format is None and (sample := stream.sample()).strip():
            known = {*self.schema.label_names, *self.schema.feature_names}
            self._format = guess_format("" if self.command else file.name, sample, known)
        return self._format

    def _read(self, file: File, stream: Stream) -> Generator[Chunk, None, None]:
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
            chunks = parquet.chunks(file, self.schema, self.scoring)
        elif format == "csv":
            chunks = delimited.chunks(stream, self.schema, self.scoring)
        elif format == "multislot":
            chunks = multislot.chunks(stream, self.schema, self.scoring)
        else:
            chunks = pairs.chunks(stream, self.schema, self.scoring, format)
        yield from chunks


def _is_plain(file: File) -> bool:
    with file.open() as stored:
        return b"\0" not in stored.read(4096)
