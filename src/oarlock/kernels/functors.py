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
CONDITIONS = frozenset({"lt", "le", "eq", "ne", "and_", "or_", "invert"})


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
        steps, terms = list(self.steps), dict[str, Functor]()
        for index, step in enumerate(self.steps):
            if step.operation == "sum":
                name = f"sum{len(terms)}"
                terms[name] = Functor.of(steps, step.arguments)
                steps[index] = Step("input", text=name)
        return terms, Functor.of(steps, self.outputs)


def as_dtype(number: int | float, dtype: torch.dtype) -> int | float:
    """A constant as `dtype` holds it. For integers, infinity stands for the end of their range."""
    if dtype.is_floating_point:
        too_large = abs(number) > torch.finfo(dtype).max
        return math.copysign(math.inf, number) if too_large else float(number)
    return int(min(max(number, torch.iinfo(dtype).min), torch.iinfo(dtype).max))


class TorchArithmetic:
    """Evaluates a functor with torch's own operators: unfused, but differentiable."""

    def __init__(self, like: torch.Tensor, total: Callable[[torch.Tensor], torch.Tensor] = torch.sum) -> None:
        self._like, self.sum = like, total

    def constant(self, number: int | float) -> torch.Tensor:
        return self._like.new_full((), as_dtype(number, self._like.dtype))

    def __getattr__(self, operation: str) -> Any:
        return getattr(operator if operation in CONDITIONS else torch, operation)
