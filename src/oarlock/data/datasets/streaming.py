"""A dataset that reads its files anew on each pass, in constant memory."""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data.datasets.base import Dataset, all_empty, note_values
from oarlock.data.datasets.order import key_of, own_places, permute, share
from oarlock.data.datasets.passes import Slice, deferring_errors, looking_ahead
from oarlock.data.datasets.source import Bad, BadRows, Piece
from oarlock.data.io.prefetch import Prefetcher
from oarlock.data.parsing.block import Block
from oarlock.data.parsing.scan import Ints
from oarlock.errors import DataError
from oarlock.runtime import comm

_AGREED_STEPS = 16
_GROUP_STEPS = 256

_Window = list[tuple[Piece, Ints]]
"""Consecutive rows that are parsed and shuffled together: some pieces, and the rows taken from each."""


class _Reading(NamedTuple):
    """What one worker reads: the slices of `worker`, when these files are cut into batches of `batch_size`.

    `shuffle` is text that seeds the shuffle, if there is one.
    """

    files: list[int]
    batch_size: int
    worker: int
    workers: int
    shuffle: str | None


class QueueDataset(Dataset):
    """Streams files in constant memory. A thread reads and parses ahead.

    Args:
        files: A file, folder, glob or fsspec URL, or a list of them. Each file is read once, in sorted order.
            A pandas, Polars or Arrow table is read as its Parquet file would be.
        schema: What the columns mean.
        format: csv, parquet, jsonl, multislot, slot, slot_reversed, libsvm or libffm. Left out, it is guessed.
        batch_size: The rows in a global batch, of which each worker gets a slice.
        pipe_command: A shell command that gets each file on stdin and writes the text to read.
        pipe_folder: Where that command runs. Left out, in the current folder.
        max_bad_rows: How many bad rows a pass may skip.
        shuffle_buffer: Shuffle the order of the files, and the rows within windows of this many.
        seed: Decides shuffles and splits.
        split_by: With "rows" the global batches are the same at any number of workers. With "files" they
            are not, but each file is decompressed and filtered by one worker only.
        labels: "optional" is for scoring: the label, weight and group may be absent, and are not checked.
        file_order: With "given", a list of `files` keeps its order and its repeats.
        hash_version: That of the id hash: 2, or 1 for a model that has it. `Run.batches` takes the model's.

    Examples:
        >>> schema = oarlock.Schema(label="clicked", dense=["price"], sparse=["user", "tags"], list_separator="|")
        >>> data = oarlock.QueueDataset("ten_rows.csv", schema, batch_size=4)
        >>> [len(batch) for batch in data]
        [4, 4, 2]
        >>> batch = data.head(3)
        >>> batch.label  # float32 [rows]
        tensor([1., 1., 0.])
        >>> batch.dense.T  # float32, as read; NaN where missing
        tensor([[3.5000,    nan, 8.0000]])
        >>> batch.sparse["tags"].lengths  # also .ids, .offsets and .weights
        tensor([2, 0, 1])
    """

    _bad_rows: BadRows
    _empty: NDArray[np.bool_] | None

    def fingerprint(self) -> dict[str, Any]:
        """What decides the batches, as JSON, so that a run does not resume on other data."""
        by_file = {"workers": comm.size()} if self.split_by == "files" else {}
        return super().fingerprint() | {"shuffle_buffer": self.shuffle_buffer, "split_by": self.split_by} | by_file

    def _steps(self, start: int) -> Generator[Slice, None, None]:
        reading = self._reading()
        self._bad_rows = BadRows(self.max_bad_rows)
        self._empty = None if start else all_empty(self.schema)
        by_file = self.split_by == "files" and comm.size() > 1
        length = self._longest_share(reading) if by_file and not comm.lockstep() else None
        reader = Prefetcher(functools.partial(self._read, reading, start, self._bad_rows))
        with contextlib.closing(reader):
            steps = deferring_errors(iter(reader))
            if length is not None:
                steps = itertools.islice(itertools.chain(steps, self._empties()), max(length - start, 0))
            elif by_file:
                steps = self._until_all_end(steps)
            yield from looking_ahead(steps)

    def _finish(self) -> None:
        empty = [] if self._empty is None else np.flatnonzero(self._empty).tolist()
        reports: list[Any] = [[self._bad_rows.count, self._bad_rows.first, empty, self._source.filter_outputs()]]
        if comm.lockstep():
            reports = comm.all_gather_json(reports[0], "the end of a pass over the data")
        counts, firsts, empties, outputs = zip(*reports, strict=True)
        self._source.compare_filter_outputs(outputs)
        self._count_skipped(sum(counts), next(filter(None, firsts), ""))
        self._warn_of_empty(list(empties))

    def _reading(self) -> _Reading:
        worker = comm.index()
        workers = comm.size()
        reading = _Reading(list(range(len(self._source.files))), self.batch_size, worker, workers, None)
        if self.split_by == "files":
            # A worker whose slice of a batch has no rows must get no files.
            files = self._source.deal(worker, min(workers, self.batch_size))
            reading = _Reading(files, max(len(share(self.batch_size, worker, workers)), 1), 0, 1, None)
        if not self.shuffle_buffer:
            return reading
        shuffle = f"{self.seed} {self.epoch} {reading.files[:1]}"
        order = permute(np.arange(len(reading.files)), len(reading.files), key_of("files", shuffle))
        return reading._replace(files=[reading.files[k] for k in order], shuffle=shuffle)

    def _empties(self) -> Iterator[Slice]:
        while True:
            yield from self._cut(Block.empty(self.schema), np.zeros(2, np.int64), 1.0, 1.0, np.empty(0, np.int64))

    def _until_all_end(self, steps: Iterator[Slice | Exception]) -> Iterator[Slice | Exception]:
        """Follow this worker's steps with empty ones for as long as another has rows, asking every few steps."""
        while True:
            ready = list(itertools.islice(steps, _AGREED_STEPS))
            length = max(comm.all_gather_json(len(ready), "the rows left in each worker's files"))
            yield from itertools.islice(itertools.chain(ready, self._empties()), length)
            if length < _AGREED_STEPS:
                return

    def _longest_share(self, reading: _Reading) -> int:
        """Workers that may not wait for each other during a pass count their rows before it."""
        with contextlib.closing(self._source.pieces(reading.files)) as pieces:
            rows = sum(len(piece.rows(self._parts)) for piece in pieces)
        return int(max(comm.all_gather_json(-(-rows // reading.batch_size), "the rows in each worker's files")))

    def _read(
        self, reading: _Reading, start: int, bad_rows: BadRows, stop: threading.Event
    ) -> Generator[list[Slice], None, None]:
        """The reader thread's work: this worker's steps from number `start` on, a group at a time."""
        size = reading.batch_size
        done = 0
        progress = 0.0
        aligned = 1 if self._parts else size
        with contextlib.closing(self._source.pieces(reading.files, stop, batch_size=aligned)) as pieces:
            for window in self._windows(pieces, reading):
                rows = sum(len(chosen) for _, chosen in window)
                count = -(-rows // size)
                skip = max(start - done, 0)  # How many of the window's `count` batches come before `start`.
                last, chosen = window[-1]
                before = progress
                progress = last.progress_at(int(chosen[-1]) + 1)
                # Batches before `start` are parsed only if their bad rows count against an allowance.
                places = own_places(rows, size, reading.worker, reading.workers)
                if skip and not self.max_bad_rows:
                    places = places[places.searchsorted(skip * size) :]
                if len(places) or skip < count:
                    if reading.shuffle:
                        shuffled = permute(places, rows, key_of("rows", reading.shuffle, done))
                        block, bad = _parse_shuffled(window, shuffled)
                    else:
                        block, bad = _parse(window, places)
                    # The batches before the one with a bad row too many are still good to train on.
                    failed_row, failure = _count_bad(bad, bad_rows)
                    good = int(places[failed_row]) // size if failure else count
                    if bad or skip:
                        wanted = (places >= skip * size) & (places < good * size)
                        wanted[list(bad)] = False
                        block = block.take(np.flatnonzero(wanted))
                        places = places[wanted]
                    if self._empty is not None:
                        note_values(self._empty, block)
                    if skip < good:
                        bounds = places.searchsorted(np.arange(skip, good + 1) * size)
                        stride = (progress - before) / count
                        span = before + stride * skip, before + stride * good
                        yield self._cut(block, bounds, *span, done * size + places)
                    if failure:
                        raise failure
                done += count

    def _windows(self, pieces: Iterator[Piece], reading: _Reading) -> Iterator[_Window]:
        """Runs of rows that make whole batches, and at last the rest. A slice depends on its batch's size."""
        size = reading.batch_size
        least = -(-self.shuffle_buffer // size) * size if reading.shuffle else size
        waiting: collections.deque[tuple[Piece, Ints]] = collections.deque()
        held = 0
        for piece in pieces:
            if len(rows := piece.rows(self._parts)):
                waiting.append((piece, rows))
                held += len(rows)
            while held >= least:
                window = []
                wanted = least if reading.shuffle else min(held // size, _GROUP_STEPS) * size
                held -= wanted
                while wanted:
                    first, rows = waiting.popleft()
                    if len(rows) > wanted:
                        waiting.appendleft((first, rows[wanted:]))
                    window.append((first, rows[:wanted]))
                    wanted -= len(window[-1][1])
                yield window
        if held:
            yield list(waiting)


def _count_bad(bad: Bad, bad_rows: BadRows) -> tuple[int, DataError | None]:
    """Count a block's bad rows in order. If one is beyond the allowance, return its place and its error."""
    for place in sorted(bad):
        try:
            bad_rows.add(bad[place])
        except DataError as error:
            return place, error
    return 0, None


def _parse(window: _Window, wanted: Ints) -> tuple[Block, Bad]:
    """Parse the rows of a window that have these ascending numbers."""
    blocks = []
    first = 0
    done = 0
    bad: Bad = {}
    for piece, rows in window:
        end = int(wanted.searchsorted(first + len(rows)))
        block, found = piece.parse(rows if end - done == len(rows) else rows[wanted[done:end] - first])
        blocks.append(block)
        bad |= {done + place: describe for place, describe in found.items()}
        first += len(rows)
        done = end
    return Block.join(blocks), bad


def _parse_shuffled(window: _Window, wanted: Ints) -> tuple[Block, Bad]:
    """Parse the rows of a window that have these numbers, in this order."""
    order = np.argsort(wanted)
    block, bad = _parse(window, wanted[order])
    return block.take(np.argsort(order)), {int(order[place]): describe for place, describe in bad.items()}
