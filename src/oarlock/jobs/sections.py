"""The sections and keys of a job file. A key that is None was left out, and is off or chosen later."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic_core import PydanticCustomError

from oarlock.data.schema import check_format
from oarlock.models.registry import BUILT_IN, ModelEntry
from oarlock.table import options

AUTO = "auto"
# The keys of `[data]` that can name files.
FILE_KEYS = ("train", "valid", "test")

# What a job assumes of a user's class.
_OWN = ModelEntry("")


def split_class(name: str) -> tuple[str, str] | None:
    """The two parts of `file.py:Class`, or None for any other text."""
    file, _, attribute = name.rpartition(":")
    return (file, attribute) if file.endswith(".py") and attribute.isidentifier() else None


def _model_name(name: str) -> str:
    if name not in (AUTO, *BUILT_IN) and split_class(name) is None:
        choices = {"choices": ", ".join(map(repr, (AUTO, *BUILT_IN)))}
        raise PydanticCustomError("model_name", "Input should be {choices} or 'file.py:Class'", choices)
    return name


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(as_list)]
Files = Annotated[Names, Field(min_length=1)]
Labels = Annotated[list[str | int | float | bool], BeforeValidator(as_list)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Count = Annotated[int, Field(gt=0)]
Rate = Annotated[float, Field(gt=0)]
Factor = Annotated[float, Field(gt=0, le=1)]
Amount = Annotated[float, Field(ge=0)]
Bins = Annotated[int, Field(ge=0, le=1024)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Columns(Section):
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


class Task(Section):
    """`[tasks.LABEL]`: what kind of label it is, and which rows count."""

    loss: Literal["bce", "mse", "softmax"] = "bce"
    weight: Amount = 1.0
    where: Name | None = None


class Feature(Section):
    """`[features.NAME]`: how the built-in models read one feature."""

    pooling: Literal["sum", "mean", "max"] | None = None
    max_len: Count | None = None
    buckets: Bins | None = None


class Model(Section):
    """`[model]`. A model ignores the keys that it has no use for, so that changing `name` is enough to compare."""

    name: Annotated[str, AfterValidator(_model_name)] = AUTO
    dim: Count = 16
    hidden: list[Count] = Field(default=[256, 128, 64])
    dropout: float = Field(default=0.0, ge=0, lt=1)
    batch_norm: bool = False
    pieces: Bins | None = None
    init: Literal["random", "base_rate"] | None = None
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
    def built_in(self) -> ModelEntry:
        return BUILT_IN.get(self.name, _OWN)


class Table(Section):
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
        if self.optimizer != "ftrl" and self.l1 is not None:
            raise ValueError(f'l1 belongs to optimizer = "ftrl"; with "{self.optimizer}" use weight_decay')
        # 0 passes, since `--set` can change the key of a run's job.toml but not remove it.
        if self.optimizer not in ("ftrl", "row_adagrad") and self.l2:
            raise ValueError(
                f'l2 belongs to "row_adagrad" and "ftrl"; with "{self.optimizer}" set it to 0 and use weight_decay'
            )
        for key, size in self.model_dump(include={"gpu_memory", "memory"}, exclude_none=True).items():
            options.check_bytes("table", key, size)
        if self.folder is not None and self.memory is None:
            raise ValueError('folder is for the rows beyond memory; set that to a size, such as "2GB"')
        if self.shrink_every is None and self.shrink_arguments():
            raise ValueError("the other shrink keys do nothing without shrink_every; set it to a number of steps")
        return self

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of `SparseEmbedding`."""
        settings = {key: value for key, value in self if key in ("lr", "weight_decay", "l1", "l2") and value}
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


class Train(Section):
    """`[train]`: the loop and the dense optimizer."""

    batch_size: Count | None = None
    epochs: Count | None = None
    patience: Count | None = None
    lr_decay: Factor | None = None
    optimizer: Literal["adam", "adamw", "adagrad", "sgd"] | None = None
    lr: Rate | None = None
    weight_decay: Amount | None = None
    average_steps: int | None = Field(default=None, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**63)
    checkpoint_every: int | None = Field(default=None, ge=0)
    tensorboard: bool = False
    init_from: Name | None = None
    device: Literal["auto", "cpu", "cuda"] | None = None

    @property
    def optimizer_name(self) -> str:
        """The key itself stays None if left out, as it is in the runs that were stored without it."""
        return self.optimizer or "adam"
