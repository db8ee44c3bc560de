"""A dataset that parses its files once and keeps the rows, each worker its share."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from oarlock.data import names
from oarlock.data.batch import Batch
from oarlock.data.datasets.base import Dataset
from oarlock.data.datasets.batching import whole
from oarlock.data.datasets.loading import Loading, load
from oarlock.data.datasets.order import check_count, key_of, owners, permute
from oarlock.data.datasets.passes import Slice, deferring_errors, looking_ahead, telling_others
from oarlock.data.datasets.source import BadRows
from oarlock.data.datasets.store import Store
from oarlock.data.io.files import FilesOrTable
from oarlock.data.io.prefetch import Prefetcher
from oarlock.data.parsing.block import Block, offsets_of
from oarlock.data.parsing.scan import Ints
from oarlock.data.schema import HASHED, Schema
from oarlock.errors import ConfigError
from oarlock.runtime import comm, tuning

_GROUP_ROWS = 8192
_GROUP_STEPS = 256


@dataclasses.dataclass
class _Loaded:
    """The rows in memory. `places` numbers all rows, the bad ones too, and `rows` only the good ones."""

    store: Store
    places: int
    rows: int
    hash_version: int
    # The shuffle for which this worker has the right rows, their order in it, and their places.
    arranged: tuple[str, Ints, Ints] | None = None


class _Report(NamedTuple):
    """What a worker tells the others of its `Loading`."""

    counts: list[int]
    skipped: int
    absent: list[str]
    empty: list[int]

    @classmethod
    def of(cls, loading: Loading) -> "_Report":
        empty = np.flatnonzero(loading.empty).tolist()
        return cls(loading.counts, loading.skipped, sorted(loading.builder.absent), empty)


class InMemoryDataset(Dataset):
    """Parses its files once. Each worker keeps its share of the rows as packed arrays.

    It takes the arguments of `QueueDataset`, and loads by itself when first iterated. Every worker must
    call its methods in the same order. Global batches are the same at any number of workers, however
    the reading is split, unless `local_shuffle` is used.

    Args:
        shuffle: Shuffle across all workers, anew for each pass. A `shuffle_buffer` means the same.

    Examples:
        >>> schema = oarlock.Schema(label="clicked", sparse=["user", "item"])
        >>> data = oarlock.InMemoryDataset("ten_rows.csv", schema, batch_size=4, shuffle=True)
        >>> data.load_into_memory()
        >>> data.get_memory_data_size()
        10
    """

    def __init__(self, files: FilesOrTable, schema: Schema, *, shuffle: bool = False, **options: Any) -> None:
        super().__init__(files, schema, **options)
        self.shuffle = shuffle or self.shuffle_buffer > 0
        self._local_shuffle = False
        self._swapped: tuple[str, ...] = ()
        self._loaded: _Loaded | None = None
        self._preload: Prefetcher[tuple[list[Loading], BadRows]] | None = None
        # The sides of a split, which share this list until one reading of the files has served them all.
        self._family: list[InMemoryDataset] = []

    def load_into_memory(self) -> None:
        """Read the files, unless they are in memory already."""
        self.preload_into_memory()
        self.wait_preload_done()
        if self._loaded and self._loaded.hash_version != self._source.spelling.version and self.format in HASHED:
            self.release_memory()  # A model with another hash has been restored since.
            self.load_into_memory()

    def preload_into_memory(self) -> None:
        """Start reading the files on a thread, and return at once."""
        if self._loaded is None and self._preload is None:
            family = list(self._family) or [self]
            preload = Prefetcher(functools.partial(self._read, family, comm.index(), comm.size()))
            for dataset in family:
                dataset._preload = preload

    def wait_preload_done(self) -> None:
        """Wait for `preload_into_memory`, and raise any error that it met."""
        if self._preload is None:
            return
        family = list(self._family) or [self]
        try:
            with telling_others():
                [(loadings, bad_rows)] = self._preload
        finally:
            self._end_preload()
        mine = [list(map(_Report.of, loadings)), bad_rows.first, self._source.filter_outputs()]
        by_worker, examples, outputs = zip(*comm.all_gather_json(mine, "loading the data into memory"), strict=True)
        self._source.compare_filter_outputs(outputs)
        by_dataset = [[_Report(*worker[k]) for worker in by_worker] for k in range(len(family))]
        skipped = sum(report.skipped for reports in by_dataset for report in reports)
        self._count_skipped(skipped, next(filter(None, examples), ""))
        for dataset, loading, reports in zip(family, loadings, by_dataset, strict=True):
            dataset._finish_loading(loading, reports)
        tuning.return_freed_memory()

    def release_memory(self) -> None:
        """Drop the rows. Iterating again reads the files again."""
        self._end_preload()
        self._loaded = None
        tuning.return_freed_memory()

    def get_memory_data_size(self, *, local: bool = False) -> int:
        """How many rows are in memory: on all workers, or with `local` on this one."""
        if self._loaded is None:
            return 0
        return len(self._loaded.store.block) if local else self._loaded.rows

    def sample(self, rows: int) -> Batch:
        """One batch of up to `rows` random rows, chosen by their places and the seed, on every worker."""
        check_count("rows", rows, 0)
        self.load_into_memory()
        assert self._loaded is not None
        store = self._loaded.store
        places = self._loaded.places
        drawn = permute(np.arange(min(rows, places)), places, key_of("sample", self.seed))
        block = store.gather(np.flatnonzero(np.isin(store.numbers, drawn, kind="table")), self.schema)
        return whole(block, self.schema, self._source.weighted)

    def global_shuffle(self, seed: int | None = None) -> None:
        """Shuffle across all workers, now and for each later pass. The order depends on the seed and `epoch`."""
        self.shuffle = True
        self._reseed(seed)
        self._arrange()

    def local_shuffle(self, seed: int | None = None) -> None:
        """Shuffle each worker's own rows, for each pass from now on. No row moves between workers."""
        self._local_shuffle = True
        self._reseed(seed)

    def slots_shuffle(self, slots: Sequence[str]) -> None:
        """Give each row another row's values for these sparse or dense columns, to see what they are worth.

        Each call replaces the one before, so `slots_shuffle([])` restores the data.
        """
        chosen = names.expand("slots", slots)
        features = self.schema.feature_names
        if unknown := sorted(set(chosen) - set(features)):
            raise ConfigError(f"there is no feature {unknown[0]!r}; there are {names.listed(features)}")
        self._swapped = chosen

    def split(self, fraction: float, order_by: str | None = None) -> tuple[Self, Self]:
        """The rest, and a `fraction` of the rows held out, which is never shuffled."""
        rest, held_out = super().split(fraction, order_by)
        held_out.shuffle = False
        held_out._local_shuffle = False
        family: list[InMemoryDataset] = []
        if self._preload is None:
            family = self._family
            self._family = []
        family[:] = [*(member for member in family if member is not self), rest, held_out]
        for dataset in (rest, held_out):
            dataset._loaded = None
            dataset._preload = None
            dataset._family = family
        return rest, held_out

    def fingerprint(self) -> dict[str, Any]:
        """What decides the batches, as JSON, so that a run does not resume on other data."""
        found = super().fingerprint() | {"shuffle": self.shuffle}
        if self._local_shuffle or self._swapped:
            found["local_shuffle"] = self._local_shuffle
            found["slots_shuffle"] = list(self._swapped)
            found["workers"] = comm.size()
        return found

    def _finish_loading(self, loading: Loading, reports: list[_Report]) -> None:
        """Keep this worker's rows, now that every worker has reported on its own."""
        starts = offsets_of(np.max([report.counts for report in reports], axis=0))
        store = loading.finish(starts, frozenset(name for report in reports for name in report.absent))
        self.skipped = sum(report.skipped for report in reports)
        self._warn_of_empty([report.empty for report in reports])
        places = int(starts[-1])
        self._loaded = _Loaded(store, places, places - self.skipped, loading.hash_version)

    def _reseed(self, seed: int | None) -> None:
        if seed is not None:
            self.seed = check_count("seed", seed, 0)

    def _end_preload(self) -> None:
        if self._preload is not None:
            self._preload.close()
            for dataset in list(self._family) or [self]:
                dataset._preload = None
                dataset._family = []

    def _read(
        self, family: list["InMemoryDataset"], worker: int, workers: int, stop: threading.Event
    ) -> Generator[tuple[list[Loading], BadRows], None, None]:
        """Parse any fair share of the rows. `_arrange` moves them to where they belong."""
        files = list(range(len(self._source.files)))
        bad_rows = BadRows(self.max_bad_rows)
        loadings = [Loading(self._source, dataset._parts) for dataset in family]
        if self.split_by == "files":
            files = self._source.deal(worker, workers)
            worker = 0
            workers = 1
        with contextlib.closing(self._source.pieces(files, stop)) as pieces:
            load(pieces, loadings, bad_rows, worker, workers)
        yield loadings, bad_rows

    def _arrange(self) -> tuple[_Loaded, Ints, Ints]:
        """Get the rows that this worker needs in this epoch. Return them, their order, and their places."""
        self.load_into_memory()
        loaded = self._loaded
        assert loaded is not None
        shuffle = f"{self.seed} {self.epoch}" if self.shuffle else ""

        def places() -> Ints:
            numbers = loaded.store.numbers
            return permute(numbers, loaded.places, key_of("global", shuffle)) if shuffle else numbers

        if loaded.arranged is None or loaded.arranged[0] != f"{shuffle} {self.batch_size}":
            loaded.arranged = None
            if comm.size() > 1:
                takers = owners(places(), loaded.places, self.batch_size, comm.size())
                loaded.store = loaded.store.exchange(takers, self.schema)
            mine = places()
            order = np.argsort(mine)
            loaded.arranged = f"{shuffle} {self.batch_size}", order, mine[order]
        return loaded, *loaded.arranged[1:]

    def _steps(self, start: int) -> Generator[Slice, None, None]:
        loaded, order, places = self._arrange()
        block = loaded.store.block
        count = -(-loaded.places // self.batch_size)
        donors = None
        if self._local_shuffle:
            key = key_of("local", self.seed, self.epoch, comm.index())
            order = order[permute(np.arange(len(order)), len(order), key)]
        if swapped := self._swapped:
            donors = order[permute(np.arange(len(order)), len(order), key_of("slots", self.seed, comm.index()))]
        stride = min(max(_GROUP_ROWS * comm.size() // self.batch_size, 1), _GROUP_STEPS)

        def groups(stop: threading.Event) -> Generator[list[Slice], None, None]:
            for first in range(start, count, stride):
                end = min(first + stride, count)
                bounds = places.searchsorted(np.arange(first, end + 1) * self.batch_size)
                rows = block.take(order[bounds[0] : bounds[-1]])
                if donors is not None:
                    rows = _swap(rows, block.take(donors[bounds[0] : bounds[-1]]), self.schema, swapped)
                yield self._cut(rows, bounds - bounds[0], first / count, end / count, places[bounds[0] : bounds[-1]])

        with contextlib.closing(Prefetcher(groups)) as reader:
            yield from looking_ahead(deferring_errors(iter(reader)))


def _swap(block: Block, donor: Block, schema: Schema, swapped: Sequence[str]) -> Block:
    """`block`, with the named features taken from `donor`."""
    dense = np.flatnonzero([name in swapped for name, width in schema.dense_widths.items() for _ in range(width)])
    block.numbers[:, dense] = donor.numbers[:, dense]
    taken = np.broadcast_to(np.array([name in swapped for name in schema.slot_names], np.bool_), block.counts.shape)
    counts = np.where(taken, donor.counts, block.counts)
    into, out_of, replaced = (np.repeat(taken, each.ravel()) for each in (counts, donor.counts, block.counts))

    def merged(own: Any, other: Any) -> Any:
        values = np.empty(len(into), own.dtype)
        values[into] = other[out_of] if len(other) else other
        values[~into] = own[~replaced] if len(own) else own
        return values

    weights = merged(block.weights, donor.weights) if len(block.weights) or len(donor.weights) else block.weights
    return dataclasses.replace(block, counts=counts, ids=merged(block.ids, donor.ids), weights=weights)
