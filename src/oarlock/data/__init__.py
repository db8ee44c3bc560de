"""Schemas, file formats and datasets."""

from typing import TYPE_CHECKING

from oarlock import _lazy

HASH_NAMES = {1: "xxh64(text, seed=xxh64(space))", 2: "xxh64(usual_spelling(text), seed=xxh64(space))"}
"""What stored models call each version of the hash that turns text into ids. A version can never change."""

if TYPE_CHECKING:
    from oarlock.data.batch import Batch
    from oarlock.data.columns import from_columns, hash_ids
    from oarlock.data.generator import DataGenerator
    from oarlock.data.infer import Inferred, infer_schema
    from oarlock.data.loader import DistributedBatchSampler, distributed_loader
    from oarlock.data.memory import InMemoryDataset
    from oarlock.data.schema import Schema
    from oarlock.data.slots import Slots
    from oarlock.data.streaming import QueueDataset
else:
    __getattr__ = _lazy.exports(
        __name__,
        {
            "Batch": ".batch",
            "DataGenerator": ".generator",
            "DistributedBatchSampler": ".loader",
            "InMemoryDataset": ".memory",
            "Inferred": ".infer",
            "QueueDataset": ".streaming",
            "Schema": ".schema",
            "Slots": ".slots",
            "distributed_loader": ".loader",
            "from_columns": ".columns",
            "hash_ids": ".columns",
            "infer_schema": ".infer",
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
