"""What a job learns from the run that `train.init_from` names. None of it needs torch."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oarlock.checkpoint import Reader, manifest
from oarlock.data.names import contract, expand, listed, split_width
from oarlock.data.schema import HASHED
from oarlock.errors import ConfigError, NewerFormatError
from oarlock.jobs.config import RECORD, Job
from oarlock.jobs.folder import RunFolder
from oarlock.jobs.sections import Columns

# The keys of `[model]` that hold only while the features are the same.
_OF_ITEMS = ("history", "item_features", "all_positions")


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

    def inherit_defaults(self, job: Job) -> Job:
        """The job with the earlier run's values for the keys that would otherwise follow each day's data."""
        before = self.job
        job = job.filled(self.model_keys(job)) if job.is_auto else job.model_copy(deep=True)
        job.table.pooling = job.table.pooling or (before.table.pooling if before else "sum")
        if before is not None:
            job.keep_cell_keys(before.data.model_dump())
            _inherit_items(job, before)
            job.train.batch_size = job.train.batch_size or before.train.batch_size
            if job.table.optimizer == before.table.optimizer:
                job.table.lr = job.table.lr or before.table.lr
        return job

    def model_keys(self, job: Job) -> dict[str, Any]:
        """For a job that names no model: the earlier one, and how it was chosen to train.

        Not `table.l2`, which would make it forget the ids that are rare in the new rows.
        """
        before = self.job
        if before is None or before.model.file is not None:
            return {"model.name": "dnn"}
        earlier = before.to_dict()
        keys = {f"model.{key}": value for key, value in earlier["model"].items() if key not in _OF_ITEMS}
        for name in job.to_schema().dense_widths:
            if (buckets := before.feature(name).buckets) and job.feature(name).buckets is None:
                keys[f"features.{name}"] = {"buckets": buckets}
        applies = {
            "train.lr": job.train.optimizer_name == before.train.optimizer_name,
            "train.weight_decay": job.train.optimizer_name == before.train.optimizer_name,
            "train.patience": job.train.epochs is None,
            "train.lr_decay": job.train.epochs is None,
            "train.average_steps": job.can_average,
        }
        for dotted in self.record["chosen"]:
            if applies.get(dotted):
                section, key = dotted.split(".")
                keys[dotted] = earlier[section][key]
        return keys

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
        lines = [f"  {key}: {old[key]} there, {new[key]} here" for key in old if old[key] != new.get(key, old[key])]
        lines += _clashes(before, job)
        if lines:
            advice = "Keep these as they were, or leave out --init-from."
            raise ConfigError("\n".join([f"this job cannot go on from {self.path}:", *lines[:20], advice]))


def inherit_columns(job: Job, source: WarmStart, sparse: Sequence[str], dense: Sequence[str]) -> Job:
    """Give a job that names no features the earlier run's columns, since inferred anew they could differ.

    `sparse` and `dense` are features to add.
    """
    before = source.job
    assert before is not None
    keys = before.data.model_dump(include=set(Columns.model_fields), exclude_none=True)
    if "data.columns" in source.record["chosen"]:
        del keys["columns"]
    ignored = expand("ignore", job.data.ignore or ())
    schema = before.to_schema()
    added = {"sparse": expand("sparse", sparse), "dense": expand("dense", dense)}
    for role, own in (("sparse", schema.slot_names), ("dense", schema.dense_widths)):
        new = [entry for entry in added[role] if split_width(entry)[0] not in own]
        if odd := {split_width(entry)[0] for entry in new} & set(schema.feature_names):
            raise ConfigError(f"{min(odd)} had another role in {job.train.init_from}; keep that, or drop --init-from")
        entries = expand(role, keys.get(role, ()))
        if new or any(split_width(entry)[0] in ignored for entry in entries):
            keys[role] = contract([entry for entry in (*entries, *new) if split_width(entry)[0] not in ignored])
    taken = {split_width(entry)[0] for entries in added.values() for entry in entries}
    keys["ignore"] = contract(name for name in schema.ignore_names if name not in taken) or None
    if isinstance(keys.get("list_separator"), dict):
        del keys["list_separator"]  # Like the next two, it is inherited for the features that remain.
    keys |= {"origins": None, "optional": None}
    keys |= job.data.model_dump(exclude_none=True)
    if not job.tasks and job.data.label == before.data.label:
        job = job.model_copy(update={"tasks": before.tasks})
        if job.is_auto and job.target:  # A retrieval task is valid only with its model.
            job = job.filled(source.model_keys(job))
    features = {name: each for name, each in before.features.items() if name not in ignored} | job.features
    try:
        return job.model_copy(update={"features": features}).with_data(keys)
    except ConfigError as error:
        reason = str(error).removeprefix("[data]: ")
        raise ConfigError(f"--init-from brings the columns of {job.train.init_from}, and then {reason}") from None


def _inherit_items(job: Job, before: Job) -> None:
    """Keep what was chosen from the earlier data about histories and items."""
    schema = job.to_schema()
    if before.model.history is None:
        return
    remains = set(schema.feature_names) >= {name for space in before.data.shared or () for name in space}
    if job.data.shared is None and remains:
        job.data.shared = before.data.shared
    if job.model.all_positions is None:
        job.model.all_positions = before.model.all_positions
    if schema.feature_names == before.to_schema().feature_names:
        for key in ("history", "item_features"):
            if getattr(job.model, key) is None:
                setattr(job.model, key, getattr(before.model, key))


def _meaning_of_weights(job: Job) -> dict[str, str]:
    schema = job.to_schema()
    meanings = {
        "model.name": job.model.name.rpartition(":")[2],  # A class's file may move.
        "model.pieces": str(job.model.pieces or 0),
        "data.format": "hashed ids" if job.data.format in HASHED else "ids as written",
        "data.label": listed(job.labels) if schema.has_label_list or job.target else "one label",
        "the tasks' losses": ", ".join(job.task(name).loss for name in job.labels),
    }
    for name, width in schema.dense_widths.items():
        meanings[name] = f"{width} number(s) from {schema.origin_of(name)}"
        if buckets := job.feature(name).buckets:
            meanings[name] += f" in {buckets} buckets"
    for name, space in zip(schema.slot_names, schema.hash_spaces, strict=True):
        meanings[name] = "ids" if name == space else f"ids shared with {space}"
    for name in job.model.history or ():
        meanings[name] += ", a history"
    for name in job.model.item_features or ():
        meanings[name] += ", of the item"
    return meanings


def _clashes(before: Job, job: Job) -> list[str]:
    """Changes of features after which the model would not start where the earlier one ended."""
    old = before.to_schema()
    new = job.to_schema()
    if job.model.file is not None:
        # We cannot know which of a user's weights belong to which feature, but we can see that a shape has changed.
        sizes = [(len(schema.slot_names), schema.dense_width) for schema in (old, new)]
        if sizes[0] == sizes[1] and old.feature_names != new.feature_names:
            return ["  a module of your own may gain or lose features, but not reorder or exchange them"]
    if not (job.model.built_in.additive or job.target):
        return []
    return [
        f"  {name} is new and has the rows of {space}, which {job.model.name} would add to its scores at once"
        for name, space in zip(new.slot_names, new.hash_spaces, strict=True)
        if name not in old.slot_names and space in old.hash_spaces
    ]
