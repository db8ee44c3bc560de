"""A whole job: its defaults, and the checks that span its sections."""

from typing import Any, Self

from pydantic import Field, model_validator

from oarlock.checkpoint import redact
from oarlock.data import Schema
from oarlock.data.names import expand, listed
from oarlock.errors import ConfigError
from oarlock.jobs.sections import (
    AUTO,
    FILE_KEYS,
    Columns,
    Data,
    Feature,
    Model,
    Name,
    Section,
    Table,
    Task,
    Train,
    as_list,
)
from oarlock.models.registry import BUILT_IN
from oarlock.parallel.strategy import DistributedStrategy

# The one key of a stored model's `meta` that a job writes. The others are the user's.
RECORD = "oarlock_job"
# For each dense optimizer, the default rate for a network and for a shallow model.
_DENSE_RATES = {"adam": (0.001, 0.01), "adamw": (0.001, 0.01), "adagrad": (0.02, 0.1), "sgd": (0.03, 0.03)}
CELL_KEYS = ("list_separator", "origins", "optional")


class Job(Section):
    """A whole job file, with every default filled in that does not depend on the data."""

    data: Data
    tasks: dict[Name, Task] = Field(default_factory=dict)
    features: dict[Name, Feature] = Field(default_factory=dict)
    model: Model = Field(default_factory=Model)
    table: Table = Field(default_factory=Table)
    train: Train = Field(default_factory=Train)
    strategy: DistributedStrategy = Field(default_factory=DistributedStrategy)

    @model_validator(mode="before")
    @classmethod
    def _take_labels_from_tasks(cls, values: Any) -> Any:
        data = values.get("data")
        tasks = values.get("tasks")
        if isinstance(data, dict) and "label" not in data and isinstance(tasks, dict) and tasks:
            conditions = [task["where"] for task in tasks.values() if isinstance(task, dict) and "where" in task]
            labels = list(dict.fromkeys([*tasks, *map(str, conditions)]))
            return values | {"data": data | {"label": labels if len(labels) > 1 else labels[0]}}
        return values

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        if self.target and self.is_auto:
            self.model.name = "two_tower"
        built_in = self.model.built_in
        if built_in.retrieves and len(self.labels) == 1 and not self.tasks:
            self.tasks[self.labels[0]] = Task(loss="softmax")
        for dotted, value in built_in.defaults.items():
            section, key = dotted.split(".")
            if key not in getattr(self, section).model_fields_set:
                setattr(getattr(self, section), key, value)
        train = self.train
        if self.data.valid is None and (train.epochs is None or train.patience or train.lr_decay):
            self.data.valid = 0.1
        if not self.is_auto:
            train.lr = train.lr or _DENSE_RATES[train.optimizer_name][built_in.shallow]
            if train.epochs is None:
                train.patience = train.patience or 2
                train.lr_decay = train.lr_decay or 0.3
        self._check_tasks()
        self._check_features()
        return self

    @property
    def is_auto(self) -> bool:
        """Whether its model is still to be chosen."""
        return self.model.name == AUTO

    @property
    def can_average(self) -> bool:
        """Whether all workers have the same dense weights, whole."""
        return self.strategy.mode == "sync" and self.strategy.local_sgd is None and self.strategy.sharding != 3

    def filled(self, keys: dict[str, Any]) -> Self:
        """This `auto` job with the model that these dotted keys name. The other keys fill in those that it lacks."""
        values = self.to_dict()
        del values["model"]["name"]
        for dotted, value in keys.items():
            section, key = dotted.split(".", 1)
            values.setdefault(section, {}).setdefault(key, value)
        return self.model_validate(values)

    @property
    def labels(self) -> tuple[str, ...]:
        return expand("label", as_list(self.data.label))

    @property
    def target(self) -> str | None:
        """The label whose ids are retrieved. To a schema it is a slot."""
        return next((name for name, task in self.tasks.items() if task.loss == "softmax"), None)

    @property
    def names_features(self) -> bool:
        return self.data.dense is not None or self.data.sparse is not None

    def task(self, label: str) -> Task:
        return self.tasks.get(label, Task())

    def feature(self, name: str) -> Feature:
        """The keys of a feature, whose section may be that of a range."""
        return next((keys for entry, keys in self.features.items() if name in expand("features", [entry])), Feature())

    def to_schema(self) -> Schema:
        """A row may lack a label if there are others, or if the label has a section."""
        keys = self.data.model_dump(include=set(Columns.model_fields), exclude_none=True)
        labels = [name for name in self.labels if name != self.target]
        if not self.names_features:
            keys["sparse"] = [name for space in self.data.shared or () for name in space]
        if self.target:
            keys["label"] = labels if len(labels) > 1 else next(iter(labels), None)
            if self.target not in expand("sparse", keys.setdefault("sparse", [])):
                keys["sparse"].append(self.target)
        keys["continuous"] = [name for name in labels if self.task(name).loss == "mse"]
        keys["nullable"] = [name for name in labels if len(self.labels) > 1 or name in self.tasks]
        return Schema(**keys)

    def keep_cell_keys(self, before: dict[str, Any]) -> None:
        """Read cells as an earlier `[data]` did, where this one does not say how."""
        features = self.to_schema().feature_names
        for key in CELL_KEYS:
            value = before.get(key)
            if isinstance(value, dict):
                value = {name: each for name, each in value.items() if name in features}
            elif isinstance(value, list):
                value = [name for name in expand(key, value) if name in features]
            if getattr(self.data, key) is None and value:
                setattr(self.data, key, value)

    def with_data(self, keys: dict[str, Any]) -> Self:
        """The job with another `[data]`."""
        job = self.model_copy(update={"data": Data.model_validate(keys)})
        job._check_tasks()
        job._check_features()
        return job

    def _check_tasks(self) -> None:
        for name, task in self.tasks.items():
            if name not in self.labels:
                raise ConfigError(f"[tasks.{name}]: the labels are {listed(self.labels)}; add it to data.label")
            if task.where is not None and (task.where not in self.labels or self.task(task.where).loss != "bce"):
                raise ConfigError(f"[tasks.{name}]: where must name a binary label of data.label, not {task.where!r}")
            if task.where == name:
                raise ConfigError(f"[tasks.{name}]: where names the task's own label, which would leave one class")
        if not any(self.task(name).weight for name in self.labels):
            raise ConfigError("[tasks]: every weight is 0, so there is nothing to learn")
        if sum(task.loss == "softmax" for task in self.tasks.values()) > 1:
            raise ConfigError('[tasks]: only one can have loss = "softmax"')
        if bool(self.target) != self.model.built_in.retrieves:
            retrievers = " and ".join(name for name, entry in BUILT_IN.items() if entry.retrieves)
            raise ConfigError(f'[model]: {retrievers}, and no others, are for a task with loss = "softmax"')
        losses = [self.task(name).loss for name in self.labels if name != self.target]
        if self.data.negative_rate is not None and "bce" not in losses:
            raise ConfigError("[data]: negative_rate drops rows whose binary labels are 0, and there is none")
        if self.table.show_click and losses[:1] != ["bce"]:
            raise ConfigError("[table]: show_click counts the first label as clicks, so that must be binary")

    def _check_features(self) -> None:
        try:
            schema = self.to_schema()
        except ConfigError as error:
            raise ConfigError(f"[data]: {error}") from None
        if not self.names_features:
            return
        for entry, keys in self.features.items():
            for name in expand("features", [entry]):
                if name not in schema.feature_names:
                    raise ConfigError(f"[features.{entry}]: the features are {listed(schema.feature_names)}")
                if name not in schema.slot_names and (keys.pooling or keys.max_len):
                    raise ConfigError(f"[features.{entry}]: pooling and max_len are for ids, and {name} is dense")
                if name in schema.slot_names and keys.buckets:
                    raise ConfigError(f"[features.{entry}]: buckets are for numbers, and {name} is sparse")
        for key, known in (("history", schema.slot_names), ("item_features", schema.feature_names)):
            others = [name for name in known if name != self.target]
            if unknown := set(getattr(self.model, key) or ()) - set(others):
                raise ConfigError(f"[model]: {key} names {min(unknown)!r}, which is not one of {listed(others)}")

    def redacted(self) -> Self:
        """The job as it may be handed on: a filter's command or a URL can hold a password."""
        job = self.model_copy(deep=True)
        job.data.pipe_command = job.data.pipe_command and redact.digest(job.data.pipe_command)
        for key in FILE_KEYS:
            if isinstance(files := getattr(job.data, key), list):
                setattr(job.data, key, [redact.url(file) for file in files])
        return job

    def to_dict(self) -> dict[str, Any]:
        """The job as JSON or TOML values, without the keys that are None."""
        values = self.model_dump(mode="json", exclude_none=True)
        values = {section: keys for section, keys in values.items() if keys}
        if self.model.file is not None or self.is_auto:  # The class, or the choice, brings the defaults.
            given = self.model.model_dump(mode="json", exclude_none=True, exclude_unset=True)
            values["model"] = {"name": self.model.name} | given
        if self.is_auto and "init_range" not in self.table.model_fields_set:  # Its default depends on the model.
            del values["table"]["init_range"]
        return values
