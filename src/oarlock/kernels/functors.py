"""A functor as data: a list of steps that each back end evaluates in its own terms.

Compiled code is cached under these steps, which hold every constant that the functor read. So it does not
matter where a functor was defined or what it closes over, and an edit cannot find the old code.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")

# The steps that give a truth value. Every other step gives a number.
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
CONDITIONS = COMPARISONS | {"and_", "or_", "invert"}


class Step(NamedTuple):
    """`text` is the name of an "input" or the digits of a "constant". `arguments` count earlier steps."""

    operation: str
    arguments: tuple[int, ...] = ()
    text: str = ""

    @property
    def number(self) -> int | float:
        return int(self.text) if self.text.lstrip("-").isdigit() else float(self.text)


@dataclasses.dataclass(frozen=True)
class Functor:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, steps: Sequence[Step], outputs: Sequence[int]) -> "Functor":
        """Keep only the steps that `outputs` need."""
        needed = set(outputs)
        for index in reversed(range(len(steps))):
            if index in needed:
                needed.update(steps[index].arguments)
        place = {old: new for new, old in enumerate(sorted(needed))}
        kept = (steps[old]._replace(arguments=tuple(place[i] for i in steps[old].arguments)) for old in place)
        return cls(tuple(kept), tuple(place[output] for output in outputs))

    @classmethod
    def reading(cls, names: Sequence[str]) -> "Functor":
        """The functor that returns its inputs."""
        return cls(tuple(Step("input", text=name) for name in names), tuple(range(len(names))))

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(step.text for step in self.steps if step.operation == "input")

    @property
    def operations(self) -> set[str]:
        return {step.operation for step in self.steps} - {"input", "constant"}

    def evaluate(self, arithmetic: Any, inputs: Mapping[str, T]) -> list[T]:
        """`arithmetic` has `constant(number)`, and a method for each operation."""
        values: list[T] = []
        for step in self.steps:
            if step.operation == "input":
                values.append(inputs[step.text])
            elif step.operation == "constant":
                values.append(arithmetic.constant(step.number))
            else:
                values.append(getattr(arithmetic, step.operation)(*(values[i] for i in step.arguments)))
        return [values[output] for output in self.outputs]

    def split_at_sums(self) -> tuple[dict[str, "Functor"], "Functor"]:
        """What each `.sum()` adds up, in order and by name, and the functor that reads those sums as inputs."""
        steps = list(self.steps)
        terms = dict[str, Functor]()
        for index, step in enumerate(self.steps):
            if step.operation == "sum":
                name = f"sum{len(terms)}"
                terms[name] = Functor.of(steps, step.arguments)
                steps[index] = Step("input", text=name)
        return terms, Functor.of(steps, self.outputs)

    def for_elements_of(self, dtype: torch.dtype) -> "Functor":
        """With each constant that an element is compared with rounded to `dtype`, as torch rounds it.

        Kernels may compute in a wider dtype, where the float32 nearest 0.1 would be greater than 0.1.
        """
        steps = list[Step]()
        place = list[int]()
        for step in self.steps:
            arguments = [place[index] for index in step.arguments]
            if step.operation in COMPARISONS and any(map(self._is_element, step.arguments)):
                for side, index in enumerate(step.arguments):
                    if (constant := self.steps[index]).operation == "constant":
                        arguments[side] = len(steps)
                        steps.append(constant._replace(text=repr(_rounded(constant.number, dtype))))
            place.append(len(steps))
            steps.append(step._replace(arguments=tuple(arguments)))
        return Functor.of(steps, [place[output] for output in self.outputs])

    def _is_element(self, index: int) -> bool:
        """Whether a step is an element of the caller's tensors, up to its sign."""
        step = self.steps[index]
        if step.operation in ("abs", "neg"):
            return self._is_element(step.arguments[0])
        return step.operation == "input" and step.text != "n" and not step.text.startswith("sum")


def _rounded(number: int | float, dtype: torch.dtype) -> int | float:
    """Round to `dtype` by arithmetic. A tensor would be simpler, but its value cannot be read while torch traces."""
    if not dtype.is_floating_point or not math.isfinite(number):
        return number
    limits = torch.finfo(dtype)
    gap = limits.eps * max(2.0 ** (math.frexp(number)[1] - 1), limits.tiny)
    return as_dtype(round(number / gap) * gap, dtype)


def as_dtype(number: int | float, dtype: torch.dtype) -> int | float:
    """A constant as `dtype` holds it. For integers, infinity stands for the end of their range."""
    if dtype.is_floating_point:
        too_large = abs(number) > torch.finfo(dtype).max
        return math.copysign(math.inf, number) if too_large else float(number)
    return int(min(max(number, torch.iinfo(dtype).min), torch.iinfo(dtype).max))


class TorchArithmetic:
    """Evaluates a functor with torch's own operators: unfused, but differentiable."""

    def __init__(self, like: torch.Tensor, total: Callable[[torch.Tensor], torch.Tensor] = torch.sum) -> None:
        self._like = like
        self.sum = total

    def constant(self, number: int | float) -> torch.Tensor:
        return self._like.new_full((), as_dtype(number, self._like.dtype))

    def __getattr__(self, operation: str) -> Any:
        return getattr(operator if operation in CONDITIONS else torch, operation)
