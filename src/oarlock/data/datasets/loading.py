"""Parsing a worker's share of some files into memory, on a few threads."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.data.datasets.base import all_empty, note_values
from oarlock.data.datasets.order import FILE_SHIFT, Part
from oarlock.data.datasets.source import BadRows, Piece, Source
from oarlock.data.datasets.store import Builder, Store
from oarlock.data.parsing.block import Block
from oarlock.data.parsing.scan import Ints
from oarlock.overlap import overlapped


class Loading:
    """One dataset's rows as they are read. Until all files are counted, a row's number is its file and its row.

    Attributes:
        parts: The sides of splits that the rows are on.
        counts: How many such rows each file has, those of other workers too.
        empty: The features that have had no value.
    """

    def __init__(self, source: Source, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.counts = [0] * len(source.files)
        self.skipped = 0
        self.hash_version = source.spelling.version
        self.builder = Builder(source.schema)
        self.empty = all_empty(source.schema)

    def add(self, block: Block, numbers: Ints, bad: list[int], progress: float) -> None:
        """Keep the rows that are not `bad`."""
        if bad:
            good = np.delete(np.arange(len(block)), bad)
            block = block.take(good)
            numbers = numbers[good]
        self.skipped += len(bad)
        note_values(self.empty, block)
        self.builder.add(block, numbers, progress)

    def finish(self, starts: Ints, absent: frozenset[str]) -> Store:
        """The rows, numbered through all files. `starts` has the number of each file's first, and the total."""
        store = self.builder.finish(absent)
        firsts = np.arange(len(starts)) << FILE_SHIFT
        for file, (first, end) in enumerate(itertools.pairwise(store.numbers.searchsorted(firsts))):
            store.numbers[first:end] += starts[file] - firsts[file]
        return store


class _Work(NamedTuple):
    """A piece for a thread to parse, and to store in its `turn`, so that the thread that reads need not.

    `shares` has this worker's rows of the piece for each dataset, and their numbers.
    """

    piece: Piece
    shares: list[tuple[Loading, Ints, Ints]]
    turn: threading.Event
    next_turn: threading.Event


def load(pieces: Iterator[Piece], loadings: Sequence[Loading], bad_rows: BadRows, worker: int, workers: int) -> None:
    """Give each loading one in `workers` of its rows. The pieces must come in the order of the files."""

    def deal() -> Iterator[_Work]:
        turn = threading.Event()
        turn.set()
        for piece in pieces:
            work = _Work(piece, [], turn, threading.Event())
            for loading in loadings:
                rows = piece.rows(loading.parts)
                before = loading.counts[piece.file]
                loading.counts[piece.file] += len(rows)
                mine = np.arange((worker - before - piece.file) % workers, len(rows), workers)
                work.shares.append((loading, rows[mine], mine + (before + (piece.file << FILE_SHIFT))))
            turn = work.next_turn
            yield work

    def keep(work: _Work) -> None:
        # These waits need no deadline: another thread has begun the piece before, which needs nothing but the CPU.
        try:
            parsed = [work.piece.parse(rows) for _, rows, _ in work.shares]
            work.turn.wait()
            for (loading, _, numbers), (block, bad) in zip(work.shares, parsed, strict=True):
                for describe in bad.values():
                    bad_rows.add(describe)
                loading.add(block, numbers, list(bad), work.piece.span[1])
        finally:
            work.turn.wait()
            work.next_turn.set()

    for _ in overlapped(keep, deal()):
        pass
