"""The sections and keys of a job file. A key that is None was left out, and is off or chosen later."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic_core import PydanticCustomError

from oarlock.checkpoint import redact
from oarlock.data import Schema
from oarlock.data.names import expand, listed
from oarlock.data.schema import check_format
from oarlock.errors import ConfigError
from oarlock.models.registry import BUILT_IN, BuiltIn
from oarlock.parallel.strategy import DistributedStrategy
from oarlock.table import options

# The one key of a stored model's `meta` that a job writes. The others are the user's.
RECORD = "oarlock_job"


# What a job assumes of a user's class.
_OWN = BuiltIn("")
# For each dense optimizer, the default rate for a network and for a shallow model.
_DENSE_RATES = {"adam": (0.001, 0.01), "adamw": (0.001, 0.01), "adagrad": (0.02, 0.1), "sgd": (0.03, 0.03)}
CELL_KEYS = ("list_separator", "origins", "optional")


def split_class(name: str) -> tuple[str, str] | None:
    """The two parts of `file.py:Class`, or None for any other text."""
    file, _, attribute = name.rpartition(":")
    return (file, attribute) if file.endswith(".py") and attribute.isidentifier() else None


def _model_name(name: str) -> str:
    if name not in BUILT_IN and split_class(name) is None:
        choices = {"choices": ", ".join(map(repr, BUILT_IN))}
        raise PydanticCustomError("model_name", "Input should be {choices} or 'file.py:Class'", choices)
    return name


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_listed)]
Files = Annotated[Names, Field(min_length=1)]
Labels = Annotated[list[str | int | float | bool], BeforeValidator(_listed)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Count = Annotated[int, Field(gt=0)]
Rate = Annotated[float, Field(gt=0)]
Factor = Annotated[float, Field(gt=0, le=1)]
Amount = Annotated[float, Field(ge=0)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Columns(_Section):
    """The keys of `[data]` that are a `Schema`'s."""

    label: Name | Annotated[list[Name], Field(min_length=1)]
    dense: Names | None = None
    sparse: Names | None = None
    columns: Names | None = None
    positive: Labels | None = None
    negative: Labels | None = None
    weight: Name | None = None
    group: Name | None = None
    keep: Names | None = None
    ignore: Names | None = None
    shared: list[list[Name]] | None = None
    separator: Name | None = None
    quoting: bool | None = None
    list_separator: Name | dict[Name, Name] | None = None
    pad_short_rows: bool | None = None
    encoding: Name | None = None
    optional: Names | None = None
    origins: dict[Name, int] | None = None


class Data(Columns):
    """`[data]`: the files, their columns, and how to read them."""

    train: Files
    valid: Fraction | Files | None = None
    test: Fraction | Files | None = None
    format: str | None = None
    shuffle: bool | None = None
    shuffle_buffer: int = Field(default=0, ge=0)
    split_by: Literal["rows", "files"] = "rows"
    pipe_command: Name | None = None
    pipe_folder: Name | None = None
    max_bad_rows: int = Field(default=0, ge=0)
    order_by: Name | None = None
    negative_rate: Factor | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_format(self.format)
        return self


class Task(_Section):
    """`[tasks.LABEL]`: what kind of label it is, and which rows count."""

    loss: Literal["bce", "mse", "softmax"] = "bce"
    weight: Amount = 1.0
    where: Name | None = None


class Feature(_Section):
    """`[features.NAME]`: how the built-in models read one feature."""

    pooling: Literal["sum", "mean", "max"] | None = None
    max_len: Count | None = None


class Model(_Section):
    """`[model]`. A model ignores the keys that it has no use for, so that changing `name` is enough to compare."""

    name: Annotated[str, AfterValidator(_model_name)] = "dnn"
    dim: Count = 16
    hidden: list[Count] = Field(default=[256, 128, 64])
    dropout: float = Field(default=0.0, ge=0, lt=1)
    batch_norm: bool = False
    cross_layers: Count = 3
    experts: Count | None = None
    history: Names | None = None
    item_features: Names | None = None
    negatives: int | None = Field(default=None, ge=0)
    temperature: Rate | None = None
    blocks: Count | None = None
    all_positions: bool | None = None
    arguments: dict[str, JsonValue] | None = None

    @property
    def file(self) -> str | None:
        """Where the user's class is. None for a built-in model."""
        parts = split_class(self.name)
        return parts[0] if parts else None

    @property
    def built_in(self) -> BuiltIn:
        return BUILT_IN.get(self.name, _OWN)


class Table(_Section):
    """`[table]`: how the ids' rows start, learn, are admitted and are dropped."""

    optimizer: Literal["sgd", "adagrad", "row_adagrad", "adam", "ftrl"] = "row_adagrad"
    lr: Rate | None = None
    weight_decay: Amount = 0.0
    l1: Amount | None = None
    l2: Amount | None = None
    pooling: Literal["sum", "mean", "max"] | None = None
    init_range: Amount = 0.01
    admit_count: Count | None = None
    admit_probability: Factor | None = None
    show_click: bool = False
    max_rows: Count | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    gpu_memory: int | str | None = None
    memory: int | str | None = None
    folder: Name | None = None
    shrink_every: Count | None = None
    shrink_decay: Factor | None = None
    shrink_min_score: Amount | None = None
    shrink_max_idle: Count | None = None

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        if self.optimizer != "ftrl" and (self.l1 is not None or self.l2 is not None):
            raise ValueError(f'l1 and l2 belong to optimizer = "ftrl"; with "{self.optimizer}" use weight_decay')
        for key, size in self.model_dump(include={"gpu_memory", "memory"}, exclude_none=True).items():
            options.check_bytes("table", key, size)
        if self.folder is not None and self.memory is None:
            raise ValueError('folder is for the rows beyond memory; set that to a size, such as "2GB"')
        if self.shrink_every is None and self.shrink_arguments():
            raise ValueError("the other shrink keys do nothing without shrink_every; set it to a number of steps")
        return self

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of `SparseEmbedding`."""
        settings = self.model_dump(include={"lr", "weight_decay", "l1", "l2"}, exclude_none=True)
        entry: list[object] = [options.ShowClickEntry()] if self.show_click else []
        if self.admit_count is not None:
            entry.append(options.CountFilterEntry(self.admit_count))
        if self.admit_probability is not None:
            entry.append(options.ProbabilityEntry(self.admit_probability))
        shared = self.model_dump(include={"init_range", "max_rows", "gpu_memory", "memory", "folder"})
        shared |= {"pooling": self.pooling or "sum", "dtype": self.dtype or "float32"}
        return {"optimizer": options.OPTIMIZERS[self.optimizer](**settings), "entry": entry or None, **shared}

    def shrink_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `SparseEmbedding.shrink`."""
        given = self.model_dump(include={"shrink_decay", "shrink_min_score", "shrink_max_idle"}, exclude_none=True)
        return {key.removeprefix("shrink_"): value for key, value in given.items()}


class Train(_Section):
    """`[train]`: the loop and the dense optimizer."""

    batch_size: Count | None = None
    epochs: Count | None = None
    patience: Count | None = None
    lr_decay: Factor | None = None
    optimizer: Literal["adam", "adamw", "adagrad", "sgd"] | None = None
    lr: Rate | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    checkpoint_every: int | None = Field(default=None, ge=0)
    tensorboard: bool = False
    init_from: Name | None = None
    device: Literal["auto", "cpu", "cuda"] | None = None

    @property
    def optimizer_name(self) -> str:
        """The key itself stays None if left out, as it is in the runs that were stored without it."""
        return self.optimizer or "adam"


class Job(_Section):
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
        if self.target and "name" not in self.model.model_fields_set:
            self.model.name = "two_tower"
        built_in = self.model.built_in
        if built_in.retrieves and len(self.labels) == 1 and not self.tasks:
            self.tasks[self.labels[0]] = Task(loss="softmax")
        for dotted, value in built_in.defaults.items():
            section, key = dotted.split(".")
            if key not in getattr(self, section).model_fields_set:
                setattr(getattr(self, section), key, value)
        train = self.train
        if train.epochs is None:
            train.patience = train.patience or 2
            train.lr_decay = train.lr_decay or 0.3
        if self.data.valid is None and (train.patience or train.lr_decay):
            self.data.valid = 0.1
        train.lr = train.lr or _DENSE_RATES[train.optimizer_name][built_in.shallow]
        self._check_tasks()
        self._check_features()
        return self

    @property
    def labels(self) -> tuple[str, ...]:
        return expand("label", _listed(self.data.label))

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
        for key, known in (("history", schema.slot_names), ("item_features", schema.feature_names)):
            others = [name for name in known if name != self.target]
            if unknown := set(getattr(self.model, key) or ()) - set(others):
                raise ConfigError(f"[model]: {key} names {min(unknown)!r}, which is not one of {listed(others)}")

    def redacted(self) -> Self:
        """The job as it may be handed on: a filter's command or a URL can hold a password."""
        job = self.model_copy(deep=True)
        job.data.pipe_command = job.data.pipe_command and redact.digest(job.data.pipe_command)
        for key in ("train", "valid", "test"):
            if isinstance(files := getattr(job.data, key), list):
                setattr(job.data, key, [redact.url(file) for file in files])
        return job

    def to_dict(self) -> dict[str, Any]:
        """The job as JSON or TOML values, without the keys that are None."""
        values = self.model_dump(mode="json", exclude_none=True)
        values = {section: keys for section, keys in values.items() if keys}
        if self.model.file is not None:  # The user's class has defaults of its own.
            values["model"] = self.model.model_dump(mode="json", exclude_none=True, exclude_unset=True)
        return values
