"""What a user chooses for a table: its optimizer, and which ids get a row."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from oarlock.errors import ConfigError

MAX_DIM = 1 << 16


def check_number(owner: str, name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= float(value) <= min(high, 3e38):
        bound = f"from {low:g} to {high:g}" if high < math.inf else f"of {low:g} or more"
        raise ConfigError(f"{owner}: {name} is {value!r}; it must be a number {bound}")
    return float(value)


def check_bytes(owner: str, name: str, value: object) -> int:
    import pydantic

    try:
        return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(str(value)))
    except pydantic.ValidationError:
        raise ConfigError(f'{owner}: {name} is {value!r}; give bytes, or a size such as "20GB"') from None


def check_dtype(owner: str, value: object) -> str:
    """The name of a type of weights, given that or torch's type."""
    if (name := str(value).removeprefix("torch.")) not in ("float32", "bfloat16", "float16"):
        raise ConfigError(f"{owner}: dtype is {value!r}; it must be 'float32', 'bfloat16' or 'float16'")
    return name


def check_whole(owner: str, name: str, value: object, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        bound = f"from {low} to {high}" if high < 2**63 - 1 else f"of {low} or more"
        raise ConfigError(f"{owner}: {name} is {value!r}; it must be a whole number {bound}")
    return int(value)


@dataclasses.dataclass(frozen=True)
class _Numbers:
    """Options whose float fields are all finite and not negative."""

    _kind: ClassVar[str]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is float:
                self._set(field.name, check_number(type(self).__name__, field.name, getattr(self, field.name)))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _to_json(self) -> dict[str, Any]:
        return {"kind": self._kind, **dataclasses.asdict(self)}


@dataclasses.dataclass(frozen=True)
class SparseOptimizer(_Numbers):
    """A rule that updates only the rows a step touched. `weight_decay * row` is added to their gradients."""

    lr: float = 0.02
    _: dataclasses.KW_ONLY
    weight_decay: float = 0.0

    def _state_width(self, dim: int) -> int:
        """How many floats of state a row has. All start at zero."""
        return 0


@dataclasses.dataclass(frozen=True)
class SGD(SparseOptimizer):
    """Plain gradient descent, as `torch.optim.SGD`."""

    _kind = "sgd"
    lr: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Accumulating(SparseOptimizer):
    initial_accumulator_value: float = 0.0
    eps: float = 1e-8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adagrad(_Accumulating):
    """Adagrad with one accumulator for each element, as `torch.optim.Adagrad`."""

    _kind = "adagrad"
    eps: float = 1e-10

    def _state_width(self, dim: int) -> int:
        return dim


@dataclasses.dataclass(frozen=True)
class RowAdagrad(_Accumulating):
    """Adagrad with one accumulator for each row, which sums the mean square of the row's gradient.

    Attributes:
        l2: Adds `l2 / 2` times the sum of all squared weights to the loss. Unlike `weight_decay` it reaches the rows
            that a step does not touch, so it holds rare ids near zero.
    """

    _kind = "row_adagrad"
    _: dataclasses.KW_ONLY
    l2: float = 0.0

    def _state_width(self, dim: int) -> int:
        return 2 if self.l2 else 1

    def _to_json(self) -> dict[str, Any]:
        # The key says that the rows have a second number of state.
        return {key: value for key, value in super()._to_json().items() if key != "l2" or value}


@dataclasses.dataclass(frozen=True)
class Adam(SparseOptimizer):
    """`torch.optim.Adam`, run for each row apart: bias correction counts the steps that touched the row."""

    _kind = "adam"
    lr: float = 0.001
    _: dataclasses.KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise ConfigError(f"Adam: betas is {self.betas!r}; it must be two numbers, such as (0.9, 0.999)")
        self._set("betas", tuple(check_number("Adam", "a beta", beta, 0, 0.9999999) for beta in self.betas))

    def _state_width(self, dim: int) -> int:
        return 2 * dim + 1


@dataclasses.dataclass(frozen=True)
class FTRL(SparseOptimizer):
    """FTRL-Proximal (McMahan et al. 2013, Algorithm 1), where `lr` is the paper's alpha.

    The paper sets beta to 1 for the gradient of one example. Ours are means over a batch, hence the smaller default.
    """

    _kind = "ftrl"
    lr: float = 0.05
    _: dataclasses.KW_ONLY
    beta: float = 0.001
    l1: float = 0.0
    l2: float = 0.0

    def _state_width(self, dim: int) -> int:
        return 2 * dim


@dataclasses.dataclass(frozen=True)
class Entry(_Numbers):
    """A rule for admitting or scoring ids."""


@dataclasses.dataclass(frozen=True)
class CountFilterEntry(Entry):
    """Give an id its row on its `n`th occurrence, counted over all workers.

    A sweep forgets the waiting ids that have not occurred since the sweep before. There is one every
    `forget_every` steps and at each `shrink`.

    Examples:
        >>> embed = oarlock.SparseEmbedding(8, entry=oarlock.CountFilterEntry(2))
        >>> optimizer = fleet.distributed_optimizer(None, fleet.distributed_model(embed))
        >>> embed(torch.tensor([7, 7, 9])).sum().backward()
        >>> optimizer.step()
        >>> embed.all_rows()[0]
        tensor([7])
    """

    _kind = "count_filter"
    n: int
    _: dataclasses.KW_ONLY
    forget_every: int = 10_000

    def __post_init__(self) -> None:
        self._set("n", check_whole("CountFilterEntry", "n", self.n, 0, 2**30))
        self._set("forget_every", check_whole("CountFilterEntry", "forget_every", self.forget_every, 1))


@dataclasses.dataclass(frozen=True)
class ProbabilityEntry(Entry):
    """Let each occurrence of an id admit it with probability `p`, drawn from the seed, table, id and step."""

    _kind = "probability"
    p: float

    def __post_init__(self) -> None:
        self._set("p", check_number("ProbabilityEntry", "p", self.p, 1e-12, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShowClickEntry(Entry):
    """Count each row's shows and clicks, and score it `show_weight * (shows - clicks) + click_weight * clicks`.

    Examples:
        >>> batch = oarlock.QueueDataset("ten_rows.csv", oarlock.Schema("clicked", sparse=["user"])).head(4)
        >>> embed = oarlock.SparseEmbedding(8, entry=oarlock.ShowClickEntry())
        >>> embed(batch.sparse, clicks=batch.label).shape  # and shows=, by default 1
        torch.Size([4, 1, 8])
    """

    _kind = "show_click"
    show_weight: float = 0.1
    click_weight: float = 1.0


OPTIMIZERS: Mapping[str, type[SparseOptimizer]] = {rule._kind: rule for rule in (SGD, Adagrad, RowAdagrad, Adam, FTRL)}
ENTRIES: Mapping[str, type[Entry]] = {rule._kind: rule for rule in (CountFilterEntry, ProbabilityEntry, ShowClickEntry)}
