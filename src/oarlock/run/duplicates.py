"""Refuses an iterable that gives two workers the same rows, each of which would then be trained twice."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, WeightedRandomSampler

from oarlock.data import Batch
from oarlock.errors import ConfigError
from oarlock.kernels.jit import jit
from oarlock.parallel import nested
from oarlock.runtime import comm

T = TypeVar("T")


def check_loader(data: object) -> None:
    """Compare the rows that the workers' loaders draw on. Each may draw them in its own order."""
    digest = None
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        sampler = data.sampler if data.batch_sampler is None else getattr(data.batch_sampler, "sampler", None)
        if (drawn := _digest_sampler(sampler, data.dataset)) is not None and (rows := _digest_dataset(data.dataset)):
            digest = [drawn, *rows]
    _refuse_equal(digest, data)


def check_first(batches: list[Any], data: object) -> int | None:
    """Compare the workers' first batches. Return a digest of all their rows, however those are shared out."""
    digests = _refuse_equal(_digest_rows(batches[0]) if batches else None, data)
    return sum(filter(None, digests)) % 2**64 or None


def check_all(batches: Iterable[T], data: object) -> Iterator[T]:
    """Pass the batches on, and then compare the workers' rows, in whatever order they came."""
    total = None
    for batch in batches:
        if (digest := _digest_rows(batch)) is not None:
            total = ((total or 0) + digest) % 2**64
        yield batch
    _refuse_equal(total, data)


def _refuse_equal(digest: object, data: object) -> list[Any]:
    digests = comm.all_gather_json(digest, "comparing the workers' rows")
    for worker, theirs in enumerate(digests):
        if theirs is not None and (twin := digests.index(theirs)) < worker:
            raise ConfigError(
                f"run.batches was given a {type(data).__name__} that gives workers {twin} and {worker} the same rows, "
                "so each row would be trained more than once. Use fleet.distributed_loader(dataset, batch_size), "
                "or yield only this worker's rows"
            )
    return digests


def _digest_sampler(sampler: object, dataset: Any) -> int | None:
    """Which rows a sampler draws on. None if it may draw only one worker's share of them."""
    if isinstance(sampler, SubsetRandomSampler):
        return xxhash.xxh3_64_intdigest(np.sort(np.asarray(sampler.indices)).tobytes())
    if not isinstance(sampler, Sized) or len(sampler) < len(dataset):
        return None
    return xxhash.xxh3_64_intdigest(
        sampler.weights.numpy().tobytes() if isinstance(sampler, WeightedRandomSampler) else b""
    )


def _digest_dataset(dataset: Any) -> list[int] | None:
    """The length, and a few rows from all through it."""
    digests = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # So that a random augmentation is the same on every worker.
        for index in np.linspace(0, len(dataset) - 1, min(len(dataset), 8), dtype=int).tolist():
            if (parts := _arrays(dataset[index])) is None:
                return None
            digests.append(xxhash.xxh3_64_intdigest(b"".join(part.tobytes() for part in parts)))
    return [len(dataset), *digests] if digests else None


def _digest_rows(batch: object) -> int | None:
    """The sum of the rows' hashes. None if the batch holds no rows, as a step's number does not."""
    parts = [part for part in _arrays(batch) or () if part.ndim and part.size]
    if not parts:
        return None
    hashes = np.zeros(max(map(len, parts)), np.uint64)
    for part in parts:
        _hash_rows(np.frombuffer(part.tobytes(), np.uint8).reshape(len(part), -1), hashes)
    return int(hashes.sum())


def _arrays(value: object) -> list[NDArray[Any]] | None:
    """All that a batch or a row holds. None if some of it cannot be compared."""
    arrays = []
    texts = []
    for leaf in nested.leaves(value):
        if isinstance(leaf, Batch):
            arrays += _arrays([leaf.label, leaf.dense, leaf.sparse.ids]) or []
        elif isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            arrays.append((leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True))
        elif isinstance(leaf, np.ndarray | np.generic | int | float):
            arrays.append(np.asarray(leaf))
        elif isinstance(leaf, str):
            texts.append(xxhash.xxh3_64_intdigest(leaf.encode(errors="replace")))
        elif leaf is not None:
            return None
    # Text alone may be the name of a file, of which each worker reads its own part.
    return [*arrays, np.array(texts, np.uint64)] if arrays else None


@jit
def _hash_rows(rows: NDArray[np.uint8], hashes: NDArray[np.uint64]) -> None:
    """Mix each row's bytes into its hash."""
    for row in range(len(rows)):
        state = hashes[row]
        for byte in rows[row]:
            state = (state + np.uint64(byte) + np.uint64(1)) * np.uint64(0x9E3779B185EBCA87)
            state ^= state >> np.uint64(29)
        hashes[row] = state
