"""What a back end is given: a `Program` to run, and the `Space` of indices to run it over."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from oarlock.kernels.functors import Functor
from oarlock.kernels.tracing import trace

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def state_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{index}" for index in range(count)]


class Fold(NamedTuple):
    """`combine` reads the states a0, a1... and b0, b1.... `finish` reads a0, a1... and the count n."""

    combine: Functor
    identity: Functor
    finish: Functor


ADD = Fold(trace(operator.add, ["a0", "b0"], "add"), trace(lambda: 0, [], "zero"), Functor.reading(["a0"]))


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Stores `transform` of each element, or with a `fold`, one result for each slice.

    The operands named in `per_slice` have one value for a whole slice.
    """

    transform: Functor
    fold: Fold | None = None
    per_slice: tuple[str, ...] = ()

    @functools.cached_property
    def operands(self) -> tuple[str, ...]:
        """The tensors that it reads."""
        return tuple(name for name in self.transform.inputs if name != "n")

    @property
    def state_size(self) -> int:
        return len(self.transform.outputs) if self.fold else 0

    def arithmetic_dtype(self, dtypes: Iterable[torch.dtype]) -> torch.dtype:
        """The dtype to compute in. A fold that rounds gets a wider one than its narrowest tensor's."""
        narrowest = min(dtypes, key=lambda dtype: dtype.itemsize)
        if narrowest in HALVES:
            return torch.float32
        rounds = self.fold is not None and bool(self.fold.combine.operations & {"add", "sub", "mul", "div"})
        return torch.float64 if rounds and narrowest == torch.float32 and not self._only_counts else narrowest

    @functools.cache  # noqa: B019 (Programs belong to registered operators, which live for ever.)
    def for_elements_of(self, dtype: torch.dtype) -> "Program":
        return dataclasses.replace(self, transform=self.transform.for_elements_of(dtype))

    @property
    def _only_counts(self) -> bool:
        """Whether it only counts where a condition holds. Added in levels, a count rounds hardly more than once."""
        steps = self.transform.steps
        first, *others = self.transform.outputs
        choices = [steps[argument].text for argument in steps[first].arguments[1:]]
        return not others and steps[first].operation == "where" and choices == ["1", "0"] and self.fold == ADD


class Axis(NamedTuple):
    """`strides` has one entry for each operand, and last the output's, in elements."""

    size: int
    strides: tuple[int, ...]


class Space(NamedTuple):
    """The axes that a program runs over, the densest first. Neither list is empty.

    With `segments`, one more axis is kept, and each index of it covers its own range of the one reduced axis.
    """

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    segments: Axis | None = None


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def merge(axes: Sequence[Axis], lead: int, tensors: int) -> tuple[Axis, ...]:
    """Order axes as tensor `lead` lies in memory, and join those that every tensor steps through evenly."""
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: axis.strides[lead] or math.inf):
        if merged and axis.strides == tuple(stride * merged[-1].size for stride in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        elif axis.size != 1:
            merged.append(axis)
    return tuple(merged) or (Axis(1, (0,) * tensors),)
