"""The sections and keys of a job file. A key that is None was left out, and is off or chosen later."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic_core import PydanticCustomError

from oarlock.checkpoint import redact
from oarlock.data import Schema
from oarlock.data.names import expand
from oarlock.data.schema import check_format
from oarlock.parallel.strategy import DistributedStrategy
from oarlock.table import options

# The one key of a stored model's `meta` that a job writes. The others are the user's.
RECORD = "oarlock_job"


class BuiltIn(NamedTuple):
    """A class of `oarlock.models`, and what a job's defaults need to know of it without importing torch."""

    class_name: str
    # It has no hidden layer to amplify its weights, which so need larger learning rates.
    shallow: bool = False
    # It adds the ids' rows straight to the logit.
    additive: bool = False


BUILT_IN = {
    "lr": BuiltIn("LR", shallow=True, additive=True),
    "fm": BuiltIn("FM", shallow=True, additive=True),
    "dnn": BuiltIn("DNN"),
    "wide_deep": BuiltIn("WideDeep", additive=True),
    "deepfm": BuiltIn("DeepFM", additive=True),
    "dcn": BuiltIn("DCN"),
}


def split_class(name: str) -> tuple[str, str] | None:
    """The two parts of `file.py:Class`, or None for any other text."""
    file, _, attribute = name.rpartition(":")
    return (file, attribute) if file.endswith(".py") and attribute.isidentifier() else None


def _model_name(name: str) -> str:
    if name not in BUILT_IN and split_class(name) is None:
        choices = {"choices": ", ".join(map(repr, BUILT_IN))}
        raise PydanticCustomError("model_name", "Input should be {choices} or 'file.py:Class'", choices)
    return name


def _listed(value: object) -> object:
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

    def to_schema(self) -> Schema:
        """The schema that these keys describe."""
        return Schema(**self.model_dump(include=set(Columns.model_fields), exclude_none=True))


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

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_format(self.format)
        self.to_schema()
        return self

    def keep_cell_keys(self, before: dict[str, Any]) -> None:
        """Read cells as an earlier `[data]` did, where this one does not say how."""
        features = self.to_schema().feature_names
        for key in ("list_separator", "origins", "optional"):
            value = before.get(key)
            if isinstance(value, dict):
                value = {name: each for name, each in value.items() if name in features}
            elif isinstance(value, list):
                value = [name for name in expand(key, value) if name in features]
            if getattr(self, key) is None and value:
                setattr(self, key, value)


class Model(_Section):
    """`[model]`. A model ignores the keys that it has no use for, so that changing `name` is enough to compare."""

    name: Annotated[str, AfterValidator(_model_name)] = "dnn"
    dim: Count = 16
    hidden: list[Count] = Field(default=[256, 128, 64])
    dropout: float = Field(default=0.0, ge=0, lt=1)
    batch_norm: bool = False
    cross_layers: Count = 3
    arguments: dict[str, JsonValue] | None = None

    @property
    def file(self) -> str | None:
        """Where the user's class is. None for a built-in model."""
        parts = split_class(self.name)
        return parts[0] if parts else None

    @property
    def is_shallow(self) -> bool:
        return self.name in BUILT_IN and BUILT_IN[self.name].shallow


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
    lr: Rate | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    checkpoint_every: int | None = Field(default=None, ge=0)
    tensorboard: bool = False
    init_from: Name | None = None
    device: Literal["auto", "cpu", "cuda"] | None = None


class Job(_Section):
    """A whole job file, with every default filled in that does not depend on the data."""

    data: Data
    model: Model = Field(default_factory=Model)
    table: Table = Field(default_factory=Table)
    train: Train = Field(default_factory=Train)
    strategy: DistributedStrategy = Field(default_factory=DistributedStrategy)

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        train = self.train
        if train.epochs is None:
            train.patience = train.patience or 2
            train.lr_decay = train.lr_decay or 0.3
        if self.data.valid is None and (train.patience or train.lr_decay):
            self.data.valid = 0.1
        train.lr = train.lr or (0.01 if self.model.is_shallow else 0.001)
        return self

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
        if self.model.file is not None:  # The user's class has defaults of its own.
            values["model"] = self.model.model_dump(mode="json", exclude_none=True, exclude_unset=True)
        return values
