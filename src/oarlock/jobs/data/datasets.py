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
from oarlock.jobs.data import cells, pooling
from oarlock.metrics.unknown_ids import Sample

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


def open_all(request: Job, *, is_new: bool = True) -> tuple[Job, Datasets]:
    """Open a job's data. Also return the job with the defaults that follow the data settled.

    Unless its model `is_new`, the cells are read as they were before.
    Held-out files are tried first, so that a mistake in one costs no training.
    """
    job = request.model_copy(deep=True)
    train = _open_training(job, is_new)
    data = job.data
    held_out: dict[str, Dataset | None] = {"test": None, "valid": None}
    for key in held_out:
        source = getattr(data, key)
        if isinstance(source, float):
            train, held_out[key] = train.split(source)
        elif source:
            files = open_to_measure(data, source, **reading_options(data))
            held_out[key] = files
            if not len(files.head(1)):
                raise DataError(f"data.{key}: there are no rows in {', '.join(source)}")
    sample = train.sample(SAMPLE_ROWS)
    if not len(sample):
        raise DataError(f"data.train: there are no rows to train on in {', '.join(data.train)}")
    _refuse_one_class(train, sample)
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


def _open_training(job: Job, is_new: bool) -> Dataset:
    """Every question is put to the dataset that will train, so that its first pass takes over their filter."""
    data = job.data
    options: dict[str, Any] = reading_options(data) | {"format": data.format, "seed": job.train.seed}
    schema = _keeping(data, ())
    train: Dataset = QueueDataset(data.train, schema, shuffle_buffer=data.shuffle_buffer, **options)
    shuffle = data.shuffle
    if shuffle is None:
        shuffle = not data.shuffle_buffer and train.estimated_bytes() <= _FITS_EASILY
    if shuffle:
        train = InMemoryDataset(data.train, schema, shuffle=True, **options)
    if is_new and (keys := cells.choose_keys(data, train)):
        job.data = data.model_copy(update=keys)
        return _open_training(job, is_new=False)
    data.shuffle = shuffle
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
    """Other files with the columns of `data`, in order. CSV, Parquet and JSON Lines give the same ids."""
    written = {"separator": separator, "quoting": quoting, "encoding": encoding}
    schema = _keeping(data, keep).replace(**{key: value for key, value in written.items() if value is not None})
    if format is None and data.format in HASHED:
        found = data.format if options.get("pipe_command") else QueueDataset(files, schema).format
        format = found if found == "jsonl" or (found == "parquet" and not options.get("pipe_command")) else "csv"
    rows = QueueDataset(files, schema, format=format or data.format, batch_size=_SCORING_BATCH, **options)
    if (rows.format in HASHED) != (data.format in HASHED):
        raise ConfigError(
            f"the model was trained on {data.format}, and would know none of the ids in {rows.format}: "
            "csv, parquet and jsonl hash them, while the other formats use them as written"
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
    schema = Schema(sparse=[space], list_separator=rows.schema.list_separator_of(slot) or None)
    return Sample(cells, lambda cells: from_columns(schema, {space: cells}, "csv").sparse.ids) if cells else None


def reading_options(data: Data) -> dict[str, Any]:
    return data.model_dump(include={"pipe_command", "pipe_folder", "max_bad_rows", "split_by"})


def _keeping(data: Data, keep: Sequence[str]) -> Schema:
    """The schema with only these kept columns, since each costs a string a row."""
    schema = data.to_schema()
    # In multislot, a kept column that `columns` does not list is the instance id that starts each line.
    return schema.replace(keep=[*schema.keep, *keep] if data.format == "multislot" else list(keep))


def _refuse_one_class(train: Dataset, sample: Batch) -> None:
    """A rare class may miss the sample, so then the files are searched for it."""
    assert sample.label is not None
    labels = sample.label.reshape(len(sample), -1)
    if (labels == labels[0]).all(0).any():
        for name, value in train.constant_labels().items():
            positive = train.schema.positive
            meaning = f", where {' or '.join(map(repr, positive))} means 1" if positive else ""
            raise DataError(
                f"the label {name!r} is {value:g} in every training row{meaning}, so there is nothing to learn. "
                "Check the label's column, and which values mean 1 (--positive, or data.positive)"
            )
