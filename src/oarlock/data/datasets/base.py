"""What the streaming and the in-memory dataset share."""

import copy
import dataclasses
import logging
import os
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.data.batch import Batch
from oarlock.data.datasets.batching import cut, whole
from oarlock.data.datasets.latest import Latest, find_latest
from oarlock.data.datasets.order import Part, check_count, draw, key_of
from oarlock.data.datasets.passes import Passes, Slice
from oarlock.data.datasets.source import Source
from oarlock.data.io.files import FilesOrTable, find_files
from oarlock.data.names import listed
from oarlock.data.parsing.block import Block
from oarlock.data.parsing.scan import Ints
from oarlock.data.parsing.spelling import Origin, Spelling
from oarlock.data.schema import Schema
from oarlock.errors import ConfigError, DataError
from oarlock.runtime import comm

D = TypeVar("D", bound="Dataset")

_log = logging.getLogger("oarlock")


class Dataset(Passes[Batch]):
    """Rows from files, cut into global batches.

    Attributes:
        skipped: How many bad rows the last pass skipped.
    """

    def __init__(
        self,
        files: FilesOrTable,
        schema: Schema,
        *,
        format: str | None = None,
        batch_size: int = 1024,
        pipe_command: str | None = None,
        pipe_folder: str | os.PathLike[str] | None = None,
        max_bad_rows: int = 0,
        shuffle_buffer: int = 0,
        seed: int = 0,
        split_by: Literal["rows", "files"] = "rows",
        labels: Literal["required", "optional"] = "required",
        file_order: Literal["sorted", "given"] = "sorted",
        hash_version: int | None = None,
    ) -> None:
        super().__init__(batch_size, seed)
        if split_by not in ("rows", "files"):
            raise ConfigError(f'split_by must be "rows" or "files", not {split_by!r}')
        if labels not in ("required", "optional"):
            raise ConfigError(f'labels must be "required" or "optional", not {labels!r}')
        if file_order not in ("sorted", "given"):
            raise ConfigError(f'file_order must be "sorted" or "given", not {file_order!r}')
        if pipe_folder is not None and not Path(pipe_folder).is_dir():
            raise ConfigError(f"pipe_folder is {pipe_folder}, and there is no such folder")
        self.schema = schema
        self.split_by = split_by
        self.max_bad_rows = check_count("max_bad_rows", max_bad_rows, 0)
        self.shuffle_buffer = check_count("shuffle_buffer", shuffle_buffer, 0)
        self.skipped = 0
        found = find_files(files, file_order == "given")
        folder = os.fspath(pipe_folder) if pipe_folder else None
        self._source = Source(found, schema, format, pipe_command, folder, labels == "optional", hash_version)
        self._warned_of_empty = False
        self._parts: tuple[Part, ...] = ()
        self._negative_rate = 1.0

    @property
    def format(self) -> str:
        """The format that was given, or else the one that the first file has."""
        return self._source.reader.format

    @property
    def columns(self) -> list[str] | None:
        """The first file's header, as the `columns` with which a schema reads files that lack it. None without one."""
        return self._source.reader.columns()

    @property
    def partial_columns(self) -> list[str]:
        """The columns that some of the files read so far have, and others lack."""
        return self._source.reader.partial_columns

    def count_rows(self, most: int) -> int:
        """How many rows the files have, up to `most`, bad and held-out ones included. It parses none."""
        return self._source.count(check_count("most", most, 1))

    def head(self, rows: int) -> Batch:
        """The first good rows of all the data, unshuffled. Every worker reads them for itself."""
        block = self._source.head(check_count("rows", rows, 0), self._parts, self.max_bad_rows)
        return whole(block, self.schema, self._source.weighted)

    def sample(self, rows: int) -> Batch:
        """One batch of up to `rows` random rows from all through the data. Every worker gets the same."""
        block = self._source.sample(check_count("rows", rows, 0), self._parts, key_of("sample", self.seed))
        return whole(block, self.schema, self._source.weighted)

    def constant_labels(self) -> dict[str, float]:
        """The labels that have one value in all rows, with that value. It reads until it has seen both of each."""
        return self._source.constant_labels(self._parts)

    def split(self, fraction: float, order_by: str | None = None) -> tuple[Self, Self]:
        """The rest, and a random `fraction` of the rows held out, which is never shuffled.

        A row's side depends only on the seed and on its place in the files. With `order_by`, a column of numbers
        or of dates, the latest rows are held out. Finding them takes a pass over the files.
        """
        if not 0 < fraction < 1:
            raise ConfigError(f"the fraction to hold out must be between 0 and 1, not {fraction!r}")
        rest = copy.copy(self)
        held_out = copy.copy(self)
        part = Part(fraction, False, key_of("split", self.seed, len(self._parts)))
        if order_by is not None:
            late = find_latest(self._source.keeping(order_by), self._parts, order_by, fraction)
            part = Latest(fraction, False, part.key, order_by, late)
        rest._parts = (*self._parts, part)
        held_out._parts = (*self._parts, dataclasses.replace(part, held_out=True))
        held_out._negative_rate = 1.0
        held_out.shuffle_buffer = 0
        held_out._warned_of_empty = True  # A small part may well lack a rare slot.
        return rest, held_out

    def same_rows(self, other: D) -> D:
        """Put another dataset of the same files on this one's sides of its splits, and return it."""
        other._parts = self._parts
        return other

    def drop_negatives(self, rate: float) -> None:
        """In each pass, keep another random share `rate` of the rows that have no binary label of 1.

        They weigh `1 / rate` in `batch.weight`, so a weighted loss is unbiased. Batches shrink by the rows dropped.
        """
        if not 0 < rate <= 1:
            raise ConfigError(f"the share of negatives to keep must be above 0 and at most 1, not {rate!r}")
        if not set(self.schema.label_names) - self.schema.continuous_names:
            raise ConfigError("negatives are the rows whose binary labels are 0, and there is no binary label")
        self._negative_rate = rate

    def follow(self, trained: Spelling) -> None:
        """Give ids as the data did that a model was trained on."""
        self._source.spelling.follow(trained)

    def estimated_bytes(self) -> int:
        """Roughly how much memory the rows of all the files take, over all workers."""
        return self._source.estimated_bytes()

    def fingerprint(self) -> dict[str, Any]:
        return self._source.fingerprint() | {
            "batch_size": self.batch_size,
            "seed": self.seed,
            "split": list(map(str, self._parts)),
            **({} if self._negative_rate == 1 else {"negative_rate": self._negative_rate}),
        }

    def _cut(self, block: Block, bounds: Ints, start: float, end: float, places: Ints) -> list[Slice]:
        """The steps of a stretch of the pass over which progress goes from `start` to `end`.

        `places` has each row's place in the pass.
        """
        rate = self._negative_rate
        if rate < 1:
            is_positive = has_positive(self.schema, block.numbers)
            kept = np.flatnonzero(is_positive | (draw(0, places, key_of("negatives", self.seed, self.epoch)) < rate))
            block = block.take(kept)
            bounds = kept.searchsorted(bounds)
        batches = cut(block, bounds, self.schema, self._source.weighted)
        if rate < 1:
            factors = np.where(is_positive[kept], 1, 1 / rate).astype(np.float32)
            for batch, own in zip(batches, np.split(factors, bounds[1:-1]), strict=True):
                batch.weight = torch.from_numpy(own) * (1 if batch.weight is None else batch.weight)
        for batch in batches:
            batch.sparse._origin = Origin(self.schema, self.format, self._source.spelling)
        stride = (end - start) / max(len(batches), 1)
        return [Slice(batch, len(batch.sparse), start + stride * k) for k, batch in enumerate(batches, 1)]

    def _warn_of_empty(self, empties: list[list[int]]) -> None:
        """Name, once, the features that no worker has seen a value of. A misspelt slot shows in no other way.

        `empties` has, for each worker, the places of those flags of `all_empty` that are still set.
        """
        features = (*self.schema.dense_names, *self.schema.slot_names)
        flags = set(empties[0]).intersection(*empties)
        if self.schema.dense and self.format == "libsvm":  # The slot is for features that `dense` does not list.
            flags.discard(self.schema.dense_width)
        has_no_rows = len(features) in flags
        never = [] if has_no_rows else [features[k] for k in sorted(flags)]
        never = [name for name in never if name not in self.schema.optional_names or not self._source.scoring]
        if never and not self._warned_of_empty and comm.index() == 0:
            files = listed((file.name for file in self._source.files), 1)
            _log.warning(
                "No row read from %s has a value for %s; if some should, check the spelling.", files, listed(never)
            )
        self._warned_of_empty = True

    def _count_skipped(self, total: int, example: str) -> None:
        """Record the bad rows of all workers, and hold them to the allowance."""
        self.skipped = total
        if total > self.max_bad_rows:
            raise DataError(
                f"{example}. That is one of {total} bad rows, more than max_bad_rows = {self.max_bad_rows}."
            )
        if total and (comm.index() == 0 or not comm.lockstep()):
            _log.warning("Skipped %d bad row(s) (max_bad_rows = %d)", total, self.max_bad_rows)


def all_empty(schema: Schema) -> NDArray[np.bool_]:
    """A flag for each dense number, each slot, and last the data as a whole."""
    return np.ones(schema.dense_width + len(schema.slot_names) + 1, np.bool_)


def note_values(empty: NDArray[np.bool_], block: Block) -> None:
    """Clear those flags of `all_empty` for which the block has a value."""
    if empty.any():
        width = len(empty) - block.counts.shape[1] - 1
        empty[:width] &= np.isnan(block.numbers[:, :width]).all(axis=0)
        empty[width:-1] &= ~block.counts.any(axis=0)
        empty[-1] &= not len(block)


def has_positive(schema: Schema, numbers: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Which rows have a binary label of 1. The labels are the last columns of `numbers`."""
    labels = schema.label_names
    binary = [k - len(labels) for k, name in enumerate(labels) if name not in schema.continuous_names]
    return np.asarray((numbers[:, binary] == 1).any(1))
