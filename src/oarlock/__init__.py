"""Distributed training for PyTorch, with embedding tables that grow without bound."""

from typing import TYPE_CHECKING

from oarlock import _lazy
from oarlock.errors import ConfigError, DataError, NonFiniteError, OarlockError, PeerError, StoreError

__version__ = "0.1.0"

if TYPE_CHECKING:
    from oarlock import fleet, kernels, profiler
    from oarlock.data import (
        Batch,
        DataGenerator,
        DistributedBatchSampler,
        InMemoryDataset,
        QueueDataset,
        Schema,
        Slots,
        hash_ids,
    )
    from oarlock.jobs import Predictor
    from oarlock.nn import SparseEmbedding
    from oarlock.table.options import (
        FTRL,
        SGD,
        Adagrad,
        Adam,
        CountFilterEntry,
        ProbabilityEntry,
        RowAdagrad,
        ShowClickEntry,
    )
else:
    _DATA = "Batch DataGenerator DistributedBatchSampler InMemoryDataset QueueDataset Schema Slots hash_ids"
    _TABLE = "FTRL SGD Adagrad Adam CountFilterEntry ProbabilityEntry RowAdagrad ShowClickEntry"
    __getattr__ = _lazy.exports(
        __name__,
        {name: f".{name}" for name in ("fleet", "kernels", "profiler")}
        | {"Predictor": ".jobs", "SparseEmbedding": ".nn"}
        | dict.fromkeys(_DATA.split(), ".data")
        | dict.fromkeys(_TABLE.split(), ".table.options"),
    )

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "Batch",
    "ConfigError",
    "CountFilterEntry",
    "DataError",
    "DataGenerator",
    "DistributedBatchSampler",
    "InMemoryDataset",
    "NonFiniteError",
    "OarlockError",
    "PeerError",
    "Predictor",
    "ProbabilityEntry",
    "QueueDataset",
    "RowAdagrad",
    "Schema",
    "ShowClickEntry",
    "Slots",
    "SparseEmbedding",
    "StoreError",
    "fleet",
    "hash_ids",
    "kernels",
    "profiler",
]
