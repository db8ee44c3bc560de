"""Chooses the keys that say how to read cells, for a job that names its columns and leaves those keys out."""

from typing import Any

from oarlock.data import QueueDataset
from oarlock.data.datasets.base import Dataset
from oarlock.data.infer import kinds, lists
from oarlock.data.schema import HASHED
from oarlock.errors import DataError
from oarlock.jobs.config import Data

_ROWS = 2000
_MOST_CELLS = 200_000
_WHOLE_CELLS = "\x1f"  # A list separator that no cell holds.


def choose_keys(data: Data, train: Dataset) -> dict[str, Any]:
    """The values of `list_separator`, `origins` and `optional` that the training rows call for."""
    schema = train.schema
    rows = min(_ROWS, max(_MOST_CELLS // len(schema.feature_names), 20))
    keys: dict[str, Any] = {}
    if data.pipe_command or train.format not in HASHED:  # A second dataset would run the filter again.
        sample = train.head(rows)
    else:
        as_text = schema.replace(keep=schema.slot_names, list_separator=data.list_separator or _WHOLE_CELLS)
        probe = QueueDataset(data.train, as_text, format=train.format)
        try:
            sample = probe.sample(rows)
        except DataError:  # Training will say what is wrong, in terms of the job's own schema.
            return {}
        # A column whose type is that of lists needs no separator, and is kept as text with this one.
        texts = {name: sample[name].tolist() for name in schema.slot_names}
        separators = {
            name: lists.separator_of(cells) for name, cells in texts.items() if _WHOLE_CELLS not in "".join(cells)
        }
        keys["list_separator"] = {name: separator for name, separator in separators.items() if separator}
        keys["optional"] = [name for name in schema.feature_names if name in probe.partial_columns]
    origins = zip(schema.dense_names, map(kinds.origin, sample.dense.numpy().T), strict=True)
    keys["origins"] = {name: origin for name, origin in origins if origin and name in schema.dense_widths}
    return {key: value for key, value in keys.items() if value and getattr(data, key) is None}
