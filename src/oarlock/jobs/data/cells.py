"""Chooses the keys that say how to read cells, for a job that names its columns and leaves those keys out."""

from collections.abc import Container, Mapping
from typing import Any

from oarlock.data import QueueDataset
from oarlock.data.datasets.base import Dataset
from oarlock.data.infer import kinds, lists
from oarlock.data.schema import HASHED
from oarlock.errors import DataError
from oarlock.jobs.config import CELL_KEYS, Job
from oarlock.jobs.sections import Data

_ROWS = 2000
_MOST_CELLS = 200_000
WHOLE_CELLS = "\x1f"  # A list separator that no cell holds.


def unsettled_keys(job: Job, before: Job | None) -> dict[str, set[str]]:
    """For each key that the job leaves out, the features that the job `before` it has not settled."""
    new = set(job.to_schema().feature_names) - set(before.to_schema().feature_names if before else ())
    inherits_all = ["list_separator"] if before and isinstance(before.data.list_separator, str) else []
    return {key: new for key in CELL_KEYS if getattr(job.data, key) is None and key not in inherits_all}


def choose_keys(data: Data, train: Dataset, unsettled: Mapping[str, Container[str]]) -> dict[str, Any]:
    """The values of `list_separator`, `origins` and `optional` that the training rows call for.

    `unsettled` has the features that each key may gain.
    """
    schema = train.schema
    rows = min(_ROWS, max(_MOST_CELLS // len(schema.feature_names), 20))
    keys: dict[str, Any] = {}
    if data.pipe_command or train.format not in HASHED:  # A second dataset would run the filter again.
        sample = train.head(rows)
    else:
        separator: str | dict[str, str] = data.list_separator if isinstance(data.list_separator, str) else WHOLE_CELLS
        if isinstance(data.list_separator, dict):
            separator = dict.fromkeys(schema.slot_names, WHOLE_CELLS) | data.list_separator
        as_text = schema.replace(keep=schema.slot_names, list_separator=separator)
        probe = QueueDataset(data.train, as_text, format=train.format)
        try:
            sample = probe.sample(rows)
        except DataError:  # Training will say what is wrong, in terms of the job's own schema.
            return {}
        # A column whose type is that of lists needs no separator, and is kept as text with this one.
        texts = {name: sample[name].tolist() for name in schema.slot_names}
        separators = {
            name: lists.separator_of(cells) for name, cells in texts.items() if WHOLE_CELLS not in "".join(cells)
        }
        keys["list_separator"] = {name: separator for name, separator in separators.items() if separator}
        keys["optional"] = [name for name in schema.feature_names if name in probe.partial_columns]
    origins = zip(schema.dense_names, map(kinds.origin, sample.dense.numpy().T), strict=True)
    keys["origins"] = {name: origin for name, origin in origins if origin and name in schema.dense_widths}
    chosen: dict[str, Any] = {}
    for key, found in keys.items():
        if new := [name for name in found if name in unsettled.get(key, ())]:
            old = getattr(data, key)
            if isinstance(found, list):
                chosen[key] = [*(old or ()), *new]
            else:
                chosen[key] = (old or {}) | {name: found[name] for name in new}
    return chosen
