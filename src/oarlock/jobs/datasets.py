"""Opens a job's files, and settles the keys whose defaults depend on them.

No choice here may depend on the cluster's shape or on the machine: a job must train the same everywhere.
"""

import dataclasses
import logging
import math
import shlex
from collections.abc import Sequence
from typing import Any

from oarlock import comm
from oarlock.data import Batch, InMemoryDataset, QueueDataset, Schema
from oarlock.data.dataset import Dataset
from oarlock.data.formats.guess import HASHED
from oarlock.errors import ConfigError, DataError
from oarlock.jobs.config import Data, Job

log = logging.getLogger("oarlock")

_MIB = 1 << 20
_FITS_EASILY = 1024 * _MIB
_SCORING_BATCH = 8192
_LARGEST_BATCH = 1024
_STEPS_AN_EPOCH = 128
_IDS_AT_FULL_RATE = 32
# For each optimizer, the default rate under a network and in a shallow model.
_TABLE_RATES = {
    "sgd": (1.0, 10.0),
    "adagrad": (0.02, 0.1),
    "row_adagrad": (0.02, 0.1),
    "adam": (0.003, 0.01),
    "ftrl": (0.1, 0.1),
}


@dataclasses.dataclass(frozen=True)
class Datasets:
    """A job's data. `sample` holds training rows, the same on every worker."""

    train: Dataset
    valid: Dataset | None
    test: Dataset | None
    sample: Batch


def resolve(job: Job) -> Job:
    """A copy of the job with `format`, `shuffle`, `batch_size` and the table's `lr` filled in."""
    job = job.model_copy(deep=True)
    data = job.data
    rows = QueueDataset(data.train, data.to_schema(), format=data.format, **_reading(data))
    data.format = rows.format
    if data.shuffle is None:
        data.shuffle = not data.shuffle_buffer and rows.estimated_bytes() <= _FITS_EASILY
    if job.train.batch_size is None:
        # A small file needs small batches to get enough updates out of an epoch.
        plenty = _LARGEST_BATCH * _STEPS_AN_EPOCH
        count = plenty if rows.estimated_bytes() > 64 * _MIB else len(rows.head(plenty))
        job.train.batch_size = max(2 ** round(math.log2(max(count, 1) / _STEPS_AN_EPOCH)), 32)
    if job.table.lr is None:
        rate = _TABLE_RATES[job.table.optimizer][job.model.is_shallow]
        if job.model.name not in ("dnn", "dcn"):
            # The other models add every id's step straight to the logit, and FMs every pair's.
            first = rows.head(256)
            rate /= max(len(first.sparse.ids) / max(len(first), 1) / _IDS_AT_FULL_RATE, 1)
        job.table.lr = float(f"{rate:.2g}")
    return job


def open_all(job: Job) -> Datasets:
    """Open a resolved job's data. Held-out files are tried now, so that a mistake in one costs no training."""
    data = job.data
    schema = _keeping(data, ())
    options = _reading(data)
    options.update(format=data.format, split_by=data.split_by, batch_size=job.train.batch_size, seed=job.train.seed)
    train: Dataset
    if data.shuffle:
        train = InMemoryDataset(data.train, schema, shuffle=True, **options)
    else:
        train = QueueDataset(data.train, schema, shuffle_buffer=data.shuffle_buffer, **options)
    held_out: dict[str, Dataset | None] = {"test": None, "valid": None}
    for key in held_out:
        source = getattr(data, key)
        if isinstance(source, float):
            train, held_out[key] = train.split(source)
        elif source:
            held_out[key] = files = open_to_score(data, source, split_by=data.split_by, **_reading(data))
            if not len(files.head(1)):
                raise DataError(f"data.{key}: there are no rows in {', '.join(source)}")
    sample = _sample(train, everywhere=bool(data.shuffle) and not data.pipe_command)
    if not len(sample):
        raise DataError(f"data.train: there are no rows to train on in {', '.join(data.train)}")
    _warn_of_one_class(sample, schema)
    return Datasets(train, held_out["valid"], held_out["test"], sample)


def open_to_score(
    data: Data, files: Sequence[str], *, keep: Sequence[str] = (), format: str | None = None, **options: Any
) -> QueueDataset:
    """Other files with the columns of `data`, in order. CSV and Parquet give the same ids, so either will do."""
    schema = _keeping(data, keep)
    if format is None and data.format in HASHED:
        is_parquet = not options.get("pipe_command") and QueueDataset(files, schema).format == "parquet"
        format = "parquet" if is_parquet else "csv"
    rows = QueueDataset(files, schema, format=format or data.format, batch_size=_SCORING_BATCH, **options)
    if (rows.format in HASHED) != (data.format in HASHED):
        raise ConfigError(
            f"the model was trained on {data.format}, and would know none of the ids in {rows.format}: "
            "csv and parquet hash them, while the other formats use them as written"
        )
    return rows


def _reading(data: Data) -> dict[str, Any]:
    command = data.pipe_command and f"cd {shlex.quote(data.pipe_folder or '.')} || exit; {data.pipe_command}"
    return {"pipe_command": command, "max_bad_rows": data.max_bad_rows}


def _keeping(data: Data, keep: Sequence[str]) -> Schema:
    """The schema with only these kept columns, since each costs a string a row."""
    schema = data.to_schema()
    # In multislot, a kept column that `columns` does not list is the instance id that starts each line.
    return schema.replace(keep=[*schema.keep, *keep] if data.format == "multislot" else list(keep))


def _sample(train: Dataset, everywhere: bool) -> Batch:
    """The first rows, or for data that is read whole before the first step anyway, rows from all over it."""
    if not everywhere:
        return train.head(16_384)
    fraction = 4 * _MIB / max(train.estimated_bytes(), 1)
    return (train.split(fraction)[1] if fraction < 1 else train).head(131_072)


def _warn_of_one_class(sample: Batch, schema: Schema) -> None:
    assert sample.label is not None
    for name, column in zip(schema.label_names, sample.label.reshape(len(sample), -1).T, strict=True):
        if column.min() == column.max() and comm.index() == 0:
            advice = "Check data.label and data.positive; if the rows are sorted by label, set data.shuffle = true."
            log.warning("%s is %g in all %d rows sampled. %s", name, column[0], len(sample), advice)
