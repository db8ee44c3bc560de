"""Opens a job's files, and settles the keys whose defaults depend on them.

No choice here may depend on the cluster's shape or on the machine: a job must train the same everywhere.
"""

import dataclasses
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from oarlock.data import Batch, InMemoryDataset, QueueDataset, Schema, from_columns
from oarlock.data.datasets.base import Dataset, has_positive
from oarlock.data.names import contract
from oarlock.data.schema import HASHED
from oarlock.errors import ConfigError, DataError
from oarlock.jobs.config import Job
from oarlock.jobs.data import auto, cells, histories, pooling
from oarlock.jobs.sections import Data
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
    """A job's data. `sample` holds training rows, the same on every worker.

    Attributes:
        choice: What was made of a job that named no model.
    """

    train: Dataset
    valid: Dataset | None
    test: Dataset | None
    sample: Batch
    choice: auto.Choice | None


def open_all(request: Job, unsettled: Mapping[str, Container[str]] | None = None) -> tuple[Job, Datasets]:
    """Open a job's data. Also return the job with the defaults that follow the data settled.

    `unsettled` has, for keys that say how to read cells, the features for which they are still to be chosen.
    By default that is all of them.
    Held-out files are tried first, so that a mistake in one costs no training.
    """
    job = request.model_copy(deep=True)
    train = _open_training(job, cells.unsettled_keys(job, None) if unsettled is None else unsettled)
    built_in = job.model.built_in  # `auto` chooses no model that reads histories or has a pooling of its own.
    if built_in.reads_histories and job.data.shared is None and job.model.history != []:
        job.data.shared = histories.choose_shared(job, train)
        train = _open_training(job, {})
    data = job.data
    if data.order_by and not any(isinstance(source, float) for source in (data.test, data.valid)):
        raise ConfigError("data.order_by would do nothing, since neither data.test nor data.valid is a fraction")
    held_out: dict[str, Dataset | None] = {"test": None, "valid": None}
    for key in held_out:
        source = getattr(data, key)
        if isinstance(source, float):
            train, held_out[key] = train.split(source, data.order_by)
        elif source:
            files = open_to_measure(job, source, **reading_options(data))
            held_out[key] = files
            if not len(files.head(1)):
                raise DataError(f"data.{key}: there are no rows in {', '.join(source)}")
    sample = train.sample(SAMPLE_ROWS)
    if not len(sample):
        raise DataError(f"data.train: there are no rows to train on in {', '.join(data.train)}")
    _refuse_one_class(train, sample)
    if data.negative_rate is not None:
        train.drop_negatives(data.negative_rate)
        if request.train.batch_size is None:
            job.train.batch_size = train.batch_size = _batch_size(train, float(chances_kept(job, sample).mean()))
    choice = None
    if job.is_auto:
        rows = _few_rows(job, train)
        choice = auto.choose(job, rows, sample)
        job = job.filled(choice.keys)
        if rows and request.train.batch_size is None:
            job.train.batch_size = train.batch_size = max(train.batch_size, auto.least_batch(rows))
    if built_in.reads_histories:
        histories.settle(job, train, sample)
    job.table.pooling = job.table.pooling or built_in.pooling or pooling.choose(job.model.name, sample)
    job.table.lr = job.table.lr or _table_rate(job, sample)
    return job, Datasets(train, held_out["valid"], held_out["test"], sample, choice)


def _few_rows(job: Job, train: Dataset) -> int | None:
    """The training rows, unless they are many. A stream may be slow, so little of it is counted."""
    if isinstance(train, InMemoryDataset):  # Taking the sample has loaded it.
        rows = train.get_memory_data_size()
        return rows if rows < auto.MANY_ROWS else None
    most = _LARGEST_BATCH * _STEPS_AN_EPOCH
    if (rows := train.count_rows(most)) >= most:
        return None
    kept = math.prod(1 - source for source in (job.data.test, job.data.valid) if isinstance(source, float))
    return max(round(rows * kept), 1)


def _table_rate(job: Job, sample: Batch) -> float:
    built_in = job.model.built_in
    rate = _TABLE_RATES[job.table.optimizer][built_in.shallow]
    if built_in.table_rate and job.table.optimizer.endswith("adagrad"):
        return built_in.table_rate
    if built_in.additive or job.model.file:
        # These add every id's step straight to the logit, and FMs every pair's.
        steps = int(sample.sparse.lengths.count_nonzero()) if job.table.pooling == "mean" else len(sample.sparse.ids)
        rate /= max(steps / len(sample) / _IDS_AT_FULL_RATE, 1)
    return float(f"{rate:.2g}")


def _open_training(job: Job, unsettled: Mapping[str, Container[str]]) -> Dataset:
    """Every question is put to the dataset that will train, so that its first pass takes over their filter."""
    data = job.data
    options: dict[str, Any] = reading_options(data) | {"format": data.format, "seed": job.train.seed}
    schema = _keeping(job, ())
    train: Dataset = QueueDataset(data.train, schema, shuffle_buffer=data.shuffle_buffer, **options)
    if job.target and job.target not in (data.sparse or ()) and data.columns is None and not train.columns:
        # A file that does not name its columns has the labels first, though the schema has this one as a slot.
        data.columns = contract([*job.labels, *(name for name in schema.feature_names if name != job.target)])
        return _open_training(job, unsettled)
    shuffle = data.shuffle
    if shuffle is None:
        shuffle = not data.shuffle_buffer and train.estimated_bytes() <= _FITS_EASILY
    if shuffle:
        train = InMemoryDataset(data.train, schema, shuffle=True, **options)
    if any(unsettled.values()) and (keys := cells.choose_keys(data, train, unsettled)):
        job.data = data.model_copy(update=keys)
        return _open_training(job, {})
    data.shuffle = shuffle
    data.format = train.format
    if data.columns is None and (header := train.columns):
        data.columns = contract(header)
    job.train.batch_size = job.train.batch_size or _batch_size(train, 1)
    train.batch_size = job.train.batch_size
    return train


def _batch_size(train: Dataset, kept_share: float) -> int:
    """A small file needs small batches to get enough updates out of an epoch."""
    count = train.count_rows(math.ceil(_LARGEST_BATCH * _STEPS_AN_EPOCH / kept_share))
    return int(2 ** round(math.log2(max(count / _STEPS_AN_EPOCH, 32 / kept_share))))


def chances_kept(job: Job, sample: Batch) -> torch.Tensor:
    """Each row's chance of being trained on in an epoch."""
    if job.data.negative_rate is None:
        return torch.ones(len(sample))
    assert sample.label is not None
    is_positive = has_positive(job.to_schema(), sample.label.reshape(len(sample), -1).numpy())
    return torch.where(torch.from_numpy(is_positive), 1.0, job.data.negative_rate)


def open_to_measure(job: Job, files: Sequence[str], **options: Any) -> QueueDataset:
    """Like `open_to_score`, for files with labels. They may lack the group, and `batch.group` is then None."""
    data = job.data
    rows = open_to_score(job, files, **options)
    if data.group not in rows.schema.target_names:
        return rows
    try:
        rows.head(1)
    except DataError:
        columns = [name for name in rows.schema.column_names if name != data.group]
        without = data.model_copy(update={"group": None, "columns": columns})
        return open_to_score(job.model_copy(update={"data": without}), files, **options)
    return rows


def open_to_score(
    job: Job,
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
    data = job.data
    written = {"separator": separator, "quoting": quoting, "encoding": encoding}
    schema = _keeping(job, keep).replace(**{key: value for key, value in written.items() if value is not None})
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


def text_sample(job: Job, files: Sequence[str], slot: str, **options: Any) -> Sample | None:
    """The first cells of a slot, as they are written. None if ids are not hashed, or a filter would run again."""
    if job.data.format not in HASHED or options.get("pipe_command"):
        return None
    rows = open_to_score(job, files, keep=[slot], labels="optional", **options)
    try:
        cells = [str(cell) for cell in rows.head(_TEXT_ROWS)[slot] if cell]
    except DataError:  # Not every type of Parquet column has a text.
        return None
    space = rows.schema.hash_spaces[rows.schema.slot_names.index(slot)]
    schema = Schema(sparse=[space], list_separator=rows.schema.list_separator_of(slot) or None)
    return Sample(cells, lambda cells: from_columns(schema, {space: cells}, "csv").sparse.ids) if cells else None


def without_items(job: Job) -> Job:
    """For asking which items to retrieve: the rows then need no item, nor its features."""
    assert job.target is not None
    optional = [*(job.data.optional or ()), job.target, *(job.model.item_features or ())]
    return job.model_copy(update={"data": job.data.model_copy(update={"optional": optional})})


def reading_options(data: Data) -> dict[str, Any]:
    return data.model_dump(include={"pipe_command", "pipe_folder", "max_bad_rows", "split_by"})


def _keeping(job: Job, keep: Sequence[str]) -> Schema:
    """The schema with only these kept columns, since each costs a string a row."""
    schema = job.to_schema()
    # In multislot, a kept column that `columns` does not list is the instance id that starts each line.
    return schema.replace(keep=[*schema.keep, *keep] if job.data.format == "multislot" else list(keep))


def _refuse_one_class(train: Dataset, sample: Batch) -> None:
    """A rare class may miss the sample, so then the files are searched for it."""
    if sample.label is None:
        return
    labels = sample.label.reshape(len(sample), -1).T
    if any(len(column[~column.isnan()].unique()) < 2 for column in labels):
        for name, value in train.constant_labels().items():
            if math.isnan(value) or name in train.schema.continuous_names:
                state = "missing" if math.isnan(value) else f"{value:g}"
                raise DataError(f"the label {name!r} is {state} in every training row, so there is nothing to learn")
            positive = train.schema.positive
            meaning = f", where {' or '.join(map(repr, positive))} means 1" if positive else ""
            raise DataError(
                f"the label {name!r} is {value:g} in every training row{meaning}, so there is nothing to learn. "
                "Check the label's column, and which values mean 1 (--positive, or data.positive)"
            )
