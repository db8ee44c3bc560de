"""Fills in the columns of a job that names none."""

from collections.abc import Sequence
from typing import Any

from oarlock.data import infer_schema
from oarlock.errors import ConfigError
from oarlock.jobs.config import Data, Job
from oarlock.jobs.warm_start import WarmStart
from oarlock.log import logger


def name_columns(job: Job, *, sparse: Sequence[str] = (), dense: Sequence[str] = ()) -> Job:
    """If the job has neither `dense` nor `sparse`, choose both from its data and say why. The arguments overrule."""
    data = job.data
    if data.dense is not None or data.sparse is not None:
        if sparse or dense:
            raise ConfigError(
                "--sparse and --dense adjust inferred columns; they cannot join --set data.sparse or dense"
            )
        return job
    if job.train.init_from and (lent := WarmStart.at(job.train.init_from).inherit_columns(job)) is not job:
        kept = lent.data.to_schema()
        if odd := [*({*sparse} - {*kept.slot_names}), *({*dense} - {*kept.dense_widths})]:
            raise ConfigError(f"{odd[0]} had another role in {job.train.init_from}; keep that, or drop --init-from")
        logger.info("The columns are those of %s.", job.train.init_from)
        return lent
    if data.pipe_command:
        raise ConfigError("columns are not inferred through a pipe_command; list them in data.dense and data.sparse")
    given = data.to_schema()
    label, *other_labels = given.label_names
    taken = [*other_labels, *([data.weight] if data.weight else []), *given.keep_names]
    inferred = infer_schema(
        data.train,
        label,
        format=data.format,
        sparse=[*sparse, *(name for space in given.shared for name in space)],
        dense=dense,
        ignore=[*given.ignore, *taken],
        columns=data.columns,
        positive=given.positive,
        negative=given.negative,
        separator=given.separator,
        quoting=given.quoting,
        encoding=given.encoding,
    )
    for note in inferred.notes:
        logger.info("%s", note)
    found = inferred.schema
    keys: dict[str, Any] = {"dense": [], "sparse": []} | found.to_dict() | data.model_dump(exclude_none=True)
    keys |= {"format": inferred.format, "ignore": [name for name in found.ignore_names if name not in taken] or None}
    if other_labels and given.positive:
        keys["negative"] = data.negative  # The other labels may have other words for 0.
    if not other_labels:
        keys["label"] = found.label if isinstance(data.label, str) else [found.label]  # As the file spells it.
    return job.model_copy(update={"data": Data.model_validate(keys)})
