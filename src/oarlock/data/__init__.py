"""Schemas, file formats and datasets."""

from typing import TYPE_CHECKING

from oarlock import _lazy

if TYPE_CHECKING:
    from oarlock.data.batch import Batch
    from oarlock.data.datasets.columns import from_columns, hash_ids
    from oarlock.data.datasets.loader import DistributedBatchSampler, distributed_loader
    from oarlock.data.datasets.memory import InMemoryDataset
    from oarlock.data.datasets.streaming import QueueDataset
    from oarlock.data.generator import DataGenerator
    from oarlock.data.infer.schemas import Inferred, infer_schema
    from oarlock.data.schema import HASH_NAMES, Schema
    from oarlock.data.slots import Slots
else:
    __getattr__ = _lazy.exports(
        __name__,
        {
            "Batch": ".batch",
            "DataGenerator": ".generator",
            "DistributedBatchSampler": ".datasets.loader",
            "HASH_NAMES": ".schema",
            "InMemoryDataset": ".datasets.memory",
            "Inferred": ".infer.schemas",
            "QueueDataset": ".datasets.streaming",
            "Schema": ".schema",
            "Slots": ".slots",
            "distributed_loader": ".datasets.loader",
            "from_columns": ".datasets.columns",
            "hash_ids": ".datasets.columns",
            "infer_schema": ".infer.schemas",
        },
    )

__all__ = [
    "HASH_NAMES",
    "Batch",
    "DataGenerator",
    "DistributedBatchSampler",
    "InMemoryDataset",
    "Inferred",
    "QueueDataset",
    "Schema",
    "Slots",
    "distributed_loader",
    "from_columns",
    "hash_ids",
    "infer_schema",
]
