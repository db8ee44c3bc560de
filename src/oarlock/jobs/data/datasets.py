"""Opens a job's files, and settles the keys whose defaults depend on them.

No choice here may depend on the cluster's shape or on the machine: a job must train the same everywhere.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from oarlock.data import Batch, InMemoryDataset, QueueDataset, Schema, from_columns
from oarlock.data.datasets.base import Dataset
from oarlock.data.names import contract
from oarlock.data.schema import HASHED
from oarlock.errors import ConfigError, DataError
from oarlock.jobs.config import Data, Job
from oarlock.jobs.data import pooling
from oarlock.log import logger
from oarlock.metrics.unknown_ids import Sample
from oarlock.runtime import comm

_FITS_EASILY = 1 << 30
SAMPLE_ROWS = 16_384
_TEXT_ROWS = 2000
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


def open_all(request: Job) -> tuple[Job, Datasets]:
    """Open a job's data. Also return the job with the defaults that follow the data settled.

    Held-out files are tried first, so that a mistake in one costs no training.
    """
    job = request.model_copy(deep=True)
    data = job.data
    train = _open_training(job)
    held_out: dict[str, Dataset | None] = {"test": None, "valid": None}
    for key in held_out:
        source = getattr(data, key)
        if isinstance(source, float):
            train, held_out[key] = train.split(source)
        elif source:
            held_out[key] = files = open_to_measure(data, source, **reading_options(data))
            if not len(files.head(1)):
                raise DataError(f"data.{key}: there are no rows in {', '.join(source)}")
    sample = train.sample(SAMPLE_ROWS)
    if not len(sample):
        raise DataError(f"data.train: there are no rows to train on in {', '.join(data.train)}")
    _warn_of_one_class(sample, train.schema)
    job.table.pooling = job.table.pooling or pooling.choose(job.model.name, sample)
    if job.table.lr is None:
        rate = _TABLE_RATES[job.table.optimizer][job.model.is_shallow]
        if job.model.name not in ("dnn", "dcn"):
            # The other models add every id's step straight to the logit, and FMs every pair's.
            steps = (
                int(sample.sparse.lengths.count_nonzero()) if job.table.pooling == "mean" else len(sample.sparse.ids)
            )
            rate /= max(steps / len(sample) / _IDS_AT_FULL_RATE, 1)
        job.table.lr = float(f"{rate:.2g}")
    return job, Datasets(train, held_out["valid"], held_out["test"], sample)


def _open_training(job: Job) -> Dataset:
    """Every question is put to the dataset that will train, so that its first pass takes over their filter."""
    data = job.data
    schema, options = _keeping(data, ()), reading_options(data)
    options.update(format=data.format, seed=job.train.seed)
    train: Dataset = QueueDataset(data.train, schema, shuffle_buffer=data.shuffle_buffer, **options)
    if data.shuffle is None:
        data.shuffle = not data.shuffle_buffer and train.estimated_bytes() <= _FITS_EASILY
    if data.shuffle:
        train = InMemoryDataset(data.train, schema, shuffle=True, **options)
    data.format = train.format
    if data.columns is None and (header := train.columns):
        data.columns = contract(header)
    if job.train.batch_size is None:
        # A small file needs small batches to get enough updates out of an epoch.
        count = train.count_rows(_LARGEST_BATCH * _STEPS_AN_EPOCH)
        job.train.batch_size = max(2 ** round(math.log2(max(count, 1) / _STEPS_AN_EPOCH)), 32)
    train.batch_size = job.train.batch_size
    return train


def open_to_measure(data: Data, files: Sequence[str], **options: Any) -> QueueDataset:
    """Like `open_to_score`, for files with labels. They may lack the group, and `batch.group` is then None."""
    rows = open_to_score(data, files, **options)
    if data.group not in rows.schema.target_names:
        return rows
    try:
        rows.head(1)
    except DataError:
        columns = [name for name in rows.schema.column_names if name != data.group]
        return open_to_score(data.model_copy(update={"group": None, "columns": columns}), files, **options)
    return rows


def open_to_score(
    data: Data,
    files: Sequence[str],
    *,
    keep: Sequence[str] = (),
    format: str | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    encoding: str | None = None,
    **options: Any,
) -> QueueDataset:
    """Other files with the columns of `data`, in order. CSV and Parquet give the same ids, so either will do."""
    written = {"separator": separator, "quoting": quoting, "encoding": encoding}
    schema = _keeping(data, keep).replace(**{key: value for key, value in written.items() if value is not None})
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


def text_sample(data: Data, files: Sequence[str], slot: str, **options: Any) -> Sample | None:
    """The first cells of a slot, as they are written. None if ids are not hashed, or a filter would run again."""
    if data.format not in HASHED or options.get("pipe_command"):
        return None
    rows = open_to_score(data, files, keep=[slot], labels="optional", **options)
    try:
        cells = [str(cell) for cell in rows.head(_TEXT_ROWS)[slot] if cell]
    except DataError:  # Not every type of Parquet column has a text.
        return None
    space = rows.schema.hash_spaces[rows.schema.slot_names.index(slot)]
    schema = Schema(sparse=[space], list_separator=data.list_separator)
    return Sample(cells, lambda cells: from_columns(schema, {space: cells}, "csv").sparse.ids) if cells else None


def reading_options(data: Data) -> dict[str, Any]:
    return data.model_dump(include={"pipe_command", "pipe_folder", "max_bad_rows", "split_by"})


def _keeping(data: Data, keep: Sequence[str]) -> Schema:
    """The schema with only these kept columns, since each costs a string a row."""
    schema = data.to_schema()
    # In multislot, a kept column that `columns` does not list is the instance id that starts each line.
    return schema.replace(keep=[*schema.keep, *keep] if data.format == "multislot" else list(keep))


def _warn_of_one_class(sample: Batch, schema: Schema) -> None:
    assert sample.label is not None
    for name, column in zip(schema.label_names, sample.label.reshape(len(sample), -1).T, strict=True):
        if column.min() == column.max() and comm.index() == 0:
            advice = "Check data.label and data.positive; if the rows are sorted by label, set data.shuffle = true."
            logger.warning("%s is %g in all %d rows sampled. %s", name, column[0], len(sample), advice)
