"""What a job learns from the run that `train.init_from` names. None of it needs torch."""

import dataclasses
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oarlock.checkpoint import Reader, manifest
from oarlock.data.names import listed
from oarlock.data.schema import HASHED
from oarlock.errors import ConfigError, NewerFormatError
from oarlock.jobs.config import RECORD, Columns, Data, Job
from oarlock.jobs.folder import RunFolder


def stored_job(reader: Reader) -> Job | None:
    """The job that trained a stored model, or None if a script did."""
    if RECORD not in reader.meta:
        return None
    try:
        # How it was spread over processes has no bearing on what it has learnt.
        return Job.model_validate(reader.meta[RECORD]["job"] | {"strategy": {}})
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"][:2]))
        raise NewerFormatError(f"{reader.path} sets {key} in a way that this Oarlock lacks; upgrade it") from None


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """Something to start from, as JSON values: only worker 0's host need have it.

    `record` is that of the job that trained it, with the `steps` of all days so far. It is empty if no job did.
    """

    path: str
    kind: manifest.Kind
    checksum: str
    record: dict[str, Any]

    @classmethod
    def at(cls, place: str) -> "WarmStart":
        """`place` is a finished run, its `state/`, a model, or what `oarlock import-paddle` wrote."""
        run = RunFolder(Path(place))
        if not run.path.is_dir():
            raise ConfigError(f"--init-from: {place} is not a folder; give that of a finished run")
        if run.job.is_file() and not run.metrics.exists():
            raise ConfigError(f"--init-from: the run in {place} has not finished; run its command again first")
        if run.metrics.exists() and not run.state.exists():
            raise ConfigError(f"--init-from: {run.state} is gone. To start from the weights alone, give {run.model}")
        reader = Reader(run.state if run.metrics.exists() else place)
        job = stored_job(reader)
        kind = reader.manifest.kind
        if job is None and kind == "checkpoint":
            raise ConfigError(f"--init-from: {place} is a checkpoint; give the folder of a finished run")
        record = {} if job is None else reader.meta[RECORD] | {"job": job.to_dict()}
        if kind == "checkpoint":
            record["steps"] = reader.meta["steps"]
        return cls(str(reader.path), kind, reader.checksum, record)

    @property
    def job(self) -> Job | None:
        return Job.model_validate(self.record["job"]) if self.record else None

    def inherit_columns(self, job: Job) -> Job:
        """For a job that names no features. Inferred anew, another day's could come out differently."""
        if (before := self.job) is None:
            return job
        keys = before.data.model_dump(include=set(Columns.model_fields), exclude_none=True)
        if "data.columns" in self.record["chosen"]:
            del keys["columns"]
        keys |= job.data.model_dump(exclude_none=True)
        try:
            return job.model_copy(update={"data": Data.model_validate(keys)})
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ConfigError(f"--init-from brings the columns of {job.train.init_from}, and then {reason}") from None

    def inherit_defaults(self, job: Job) -> Job:
        """The keys that would otherwise follow each day's data."""
        job = job.model_copy(deep=True)
        before = self.job
        job.table.pooling = job.table.pooling or (before.table.pooling if before else "sum")
        if before is not None:
            job.data.keep_cell_keys(before.data.model_dump())
            job.train.batch_size = job.train.batch_size or before.train.batch_size
            if job.table.optimizer == before.table.optimizer:
                job.table.lr = job.table.lr or before.table.lr
        return job

    def check(self, job: Job) -> None:
        """Refuse a job to which the stored weights would mean something else, even if their shapes fit."""
        if self.kind == "tables" and job.data.format in HASHED:
            raise ConfigError(
                f"{self.path} holds Paddle's ids as written, and {job.data.format} hashes its ids, so no row would be "
                "found. Train on a format that keeps them, such as multislot, or leave out --init-from"
            )
        if (before := self.job) is None:
            return
        old = _meaning_of_weights(before)
        new = _meaning_of_weights(job)
        if lines := [f"  {key}: {_difference(old[key], new[key])}" for key in old if old[key] != new[key]]:
            advice = "Keep these as they were, or leave out --init-from."
            raise ConfigError("\n".join([f"this job cannot go on from {self.path}:", *lines, advice]))


def _meaning_of_weights(job: Job) -> dict[str, tuple[str, ...]]:
    schema = job.data.to_schema()
    return {
        "model.name": (job.model.name.rpartition(":")[2],),  # A class's file may move.
        "data.dense": schema.dense_names,
        "data.sparse": schema.slot_names,
        "data.shared": tuple(
            f"{a} as {b}" for a, b in zip(schema.slot_names, schema.hash_spaces, strict=True) if a != b
        ),
        "data.origins": tuple(f"{name} = {origin}" for name, origin in sorted((schema.origins or {}).items())),
        "data.format": ("hashed ids" if job.data.format in HASHED else "ids as written",),
        "data.label": schema.label_names if schema.has_label_list else ("one label",),
    }


def _difference(old: tuple[str, ...], new: tuple[str, ...]) -> str:
    gone = [name for name in old if name not in new]
    added = [name for name in new if name not in old]
    if not gone and not added:
        return "the order has changed"
    return f"{listed(gone) if gone else 'nothing'} there, {listed(added) if added else 'nothing'} here"
