"""Fills in the columns of a job that names none."""

from collections.abc import Sequence
from typing import Any

from oarlock.data import infer_schema
from oarlock.errors import ConfigError
from oarlock.jobs import warm_start
from oarlock.jobs.config import Job
from oarlock.jobs.warm_start import WarmStart
from oarlock.log import logger


def name_columns(job: Job, *, sparse: Sequence[str] = (), dense: Sequence[str] = ()) -> Job:
    """If the job has neither `dense` nor `sparse`, choose both from its data and say why. The arguments overrule."""
    data = job.data
    if job.names_features:
        if sparse or dense:
            raise ConfigError(
                "--sparse and --dense adjust inferred columns; they cannot join --set data.sparse or dense"
            )
        return job
    if job.train.init_from and (source := WarmStart.at(job.train.init_from)).record:
        logger.info("The columns are those of %s.", job.train.init_from)
        return warm_start.inherit_columns(job, source, sparse, dense)
    if data.pipe_command:
        raise ConfigError("columns are not inferred through a pipe_command; list them in data.dense and data.sparse")
    given = job.to_schema()
    # A binary label tells more about the other columns.
    label, *other_labels = sorted(job.labels, key=lambda name: job.task(name).loss != "bce")
    taken = [*other_labels, *([data.weight] if data.weight else []), *given.keep_names]
    listed = [name for space in given.shared for name in space] + (job.model.history or [])
    listed += [entry for entry, keys in job.features.items() if keys.pooling or keys.max_len]
    inferred = infer_schema(
        data.train,
        label,
        format=data.format,
        sparse=[*sparse, *(name for name in listed if name != job.target)],
        dense=[*dense, *(entry for entry, keys in job.features.items() if keys.buckets)],
        ignore=[*given.ignore, *taken],
        columns=data.columns,
        positive=given.positive,
        negative=given.negative,
        separator=given.separator,
        quoting=given.quoting,
        encoding=given.encoding,
        binary=job.task(label).loss == "bce",
    )
    for note in inferred.notes:
        logger.info("%s", note)
    found = inferred.schema
    keys: dict[str, Any] = {"dense": [], "sparse": []} | found.to_dict() | data.model_dump(exclude_none=True)
    keys.pop("continuous", None)
    keys |= {"format": inferred.format, "ignore": [name for name in found.ignore_names if name not in taken] or None}
    if other_labels and given.positive:
        keys["negative"] = data.negative  # The other labels may have other words for 0.
    if not other_labels:
        keys["label"] = found.label if isinstance(data.label, str) else [found.label]  # As the file spells it.
        job = job.model_copy(update={"tasks": dict.fromkeys(found.label_names, job.task(label)) if job.tasks else {}})
    return job.with_data(keys)
