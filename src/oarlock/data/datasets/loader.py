"""Global batches from any map-style torch dataset."""

import copy
import dataclasses
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from oarlock.data.datasets.order import check_count, key_of, permute, share
from oarlock.data.datasets.passes import Passes, Slice
from oarlock.errors import ConfigError
from oarlock.runtime import comm


class DistributedBatchSampler(Sampler[list[int]]):
    """Yields this worker's slice of each global batch of indices. No index is padded, dropped or repeated.

    A slice may be `[]`, which torch's default collation refuses; `fleet.distributed_loader` deals with that.

    Args:
        dataset: Anything with a length, or the length itself.
        batch_size: The rows in a global batch.
        shuffle: Shuffle, by `seed` and `epoch`. Each full pass adds 1 to `epoch`.

    Examples:
        >>> list(oarlock.DistributedBatchSampler(10, batch_size=4))  # on a lone worker
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    """

    def __init__(self, dataset: Sized | int, batch_size: int = 1024, *, shuffle: bool = False, seed: int = 0) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized | int):
            raise ConfigError(f"expected a map-style dataset, with a length; found a {type(dataset).__name__}")
        self._dataset = check_count("the length of the dataset", dataset, 0) if isinstance(dataset, int) else dataset
        self.batch_size = check_count("batch_size", batch_size, 1)
        self.shuffle = shuffle
        self.seed = check_count("seed", seed, 0)
        self.epoch = 0

    @property
    def rows(self) -> int:
        """The length of the dataset."""
        return self._dataset if isinstance(self._dataset, int) else len(self._dataset)

    def __len__(self) -> int:
        """The number of batches, which is the same on every worker."""
        return -(-self.rows // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        comm.note_pass(self)
        yield from map(self._indices, range(len(self)))
        self.epoch += 1

    def fingerprint(self) -> dict[str, Any]:
        """Everything that decides the batches, as JSON."""
        return {"rows": self.rows, "batch_size": self.batch_size, "shuffle": self.shuffle, "seed": self.seed}

    def _share(self, batch: int) -> range:
        first = batch * self.batch_size
        mine = share(min(self.batch_size, self.rows - first), comm.index(), comm.size())
        return range(first + mine.start, first + mine.stop)

    def _indices(self, batch: int) -> list[int]:
        mine = self._share(batch)
        if not self.shuffle:
            return list(mine)
        key = key_of("global", self.seed, self.epoch)
        return list(permute(np.arange(mine.start, mine.stop), self.rows, key).tolist())


class Loader(Passes[Any]):
    """What `distributed_loader` returns."""

    def __init__(self, dataset: Any, batch_size: int, shuffle: bool, seed: int, options: dict[str, Any]) -> None:
        super().__init__(batch_size, seed)
        if ours := options.keys() & {"sampler", "batch_sampler", "drop_last", "generator", "in_order"}:
            raise ConfigError(f"distributed_loader decides which rows make a batch, so it takes no {min(ours)}")
        self.dataset = dataset
        self._sampler = DistributedBatchSampler(dataset, batch_size, shuffle=shuffle, seed=seed)
        self._start = 0
        # With a generator of its own, starting a pass draws nothing from the model's random numbers.
        self._generator = torch.Generator()
        options["worker_init_fn"] = functools.partial(_init_process, options.get("worker_init_fn"))
        if options.get("num_workers") and multiprocessing.get_start_method(allow_none=True) != "spawn":
            # Python 3.14's default, a fork server, runs the script again and dies of a scheduler's SIGTERM.
            options.setdefault("multiprocessing_context", "fork")
        self._loader = DataLoader(dataset, batch_sampler=_NonEmptySlices(self), generator=self._generator, **options)

    def __len__(self) -> int:
        """The number of batches in a pass."""
        return len(self._sampler)

    def fingerprint(self) -> dict[str, Any]:
        return self._sampler.fingerprint()

    def _steps(self, start: int) -> Generator[Slice, None, None]:
        self._start = start
        self._sampler.epoch = self.epoch
        self._generator.manual_seed(int(key_of("loader", self.seed, self.epoch, comm.index())))
        loaded = iter(self._loader)
        for batch in range(start, len(self)):
            rows = len(self._sampler._share(batch))
            yield Slice(next(loaded) if rows else self._empty(), rows, (batch + 1) / len(self))

    def _empty(self) -> Any:
        with torch.random.fork_rng(devices=[]):
            row = self.dataset[0]
            return _without_rows(self._loader.collate_fn([row]), self._loader.collate_fn([row, row]))


@dataclasses.dataclass
class _NonEmptySlices:
    """The slices of a loader's current pass that have rows."""

    loader: Loader

    def __iter__(self) -> Iterator[list[int]]:
        return filter(None, map(self.loader._sampler._indices, range(self.loader._start, len(self.loader))))


def distributed_loader(
    dataset: Any, batch_size: int = 1024, *, shuffle: bool = False, seed: int = 0, **options: Any
) -> Loader:
    """Iterate over this worker's slices of the global batches of a map-style dataset.

    The batches are the same at any number of workers, and each pass has its own shuffle. An empty slice has
    the structure of any other, with no rows. `options`, such as `collate_fn` and `num_workers`, go to torch's
    `DataLoader`. Its processes are forked, unless you have chosen "spawn" or give a `multiprocessing_context`.

    Examples:
        >>> dataset = torch.utils.data.TensorDataset(torch.randn(10, 3), torch.arange(10))
        >>> loader = fleet.distributed_loader(dataset, batch_size=4, shuffle=True, seed=0)
        >>> [len(y) for x, y in loader]  # on a lone worker
        [4, 4, 2]
    """
    return Loader(dataset, batch_size, shuffle, seed, options)


def _init_process(worker_init_fn: Callable[[int], None] | None, index: int) -> None:
    """Make a loader's process obey only its parent's SIGTERM.

    A scheduler signals all of a job's processes, and the worker still needs batches to reach its checkpoint.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None

    def obey_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=obey_parent, daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(index)


def _without_rows(one: Any, two: Any) -> Any:
    """A batch of no rows. What differs in size between a batch of one and a batch of two counts the rows."""
    if isinstance(one, torch.Tensor | np.ndarray):
        axes = [axis for axis, (a, b) in enumerate(zip(one.shape, two.shape, strict=False)) if a != b]
        return one[(slice(None),) * axes[0] + (slice(0),)] if axes else one
    if isinstance(one, Mapping):
        result = copy.copy(one) if isinstance(one, MutableMapping) else {}
        result.update({key: _without_rows(one[key], two[key]) for key in one})
        return result
    if isinstance(one, list | tuple):
        if len(one) != len(two):
            return one[:0]
        fields = list(map(_without_rows, one, two))
        return type(one)(*fields) if hasattr(one, "_fields") else type(one)(fields)
    if dataclasses.is_dataclass(one) and not isinstance(one, type):
        names = [field.name for field in dataclasses.fields(one) if field.init]
        return dataclasses.replace(
            one, **{name: _without_rows(getattr(one, name), getattr(two, name)) for name in names}
        )
    return one
