"""The constants by which a term of a loss is multiplied, and whether one is really a count of this worker's rows.

In `total / len(y)` autograd sees only a number. If the workers' slices differ in size, a count of rows differs with
them and a constant does not. While all have one size, we guess from the number's value, and check the guess when the
size changes. The answer is a power: 1 if the term is divided by the rows, -1 if it is multiplied, and 0 for a constant.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from oarlock.errors import ConfigError
from oarlock.parallel.loss import graph
from oarlock.parallel.loss.graph import Node

_ADVICE = (
    'Compute each value with reduction="none", and reduce with fleet.mean(values, weight) or fleet.sum(values), '
    "which span all workers"
)


class Scale(NamedTuple):
    """A constant by which a term is divided, or the inverse of one by which it is multiplied.

    Attributes:
        kind: How it was written. A "factor" multiplies, and the others divide.
        counted: Something that this worker could have counted, such as its rows, if `divisor` equals that.
    """

    kind: Literal["number", "tensor", "factor"]
    divisor: float
    counted: float | None = None


class Counts(NamedTuple):
    """What each worker has counted. A term is divided by that, or with a `power` of -1 multiplied."""

    by_worker: Sequence[float]
    power: int = 1


class _Decision(NamedTuple):
    """What a divisor was taken to be, at a slice of `rows`. Unless that is `sure`, a change of size checks it."""

    divisor: float
    rows: int
    power: int
    sure: bool


def refusal(problem: str) -> ConfigError:
    return ConfigError(f"this loss {problem}, so its gradient would depend on how the batch is split. {_ADVICE}")


def of(product: Node, counts: Sequence[float]) -> Scale:
    """The scale of a product, a quotient, or a mean of several terms. `counts` are what it could have counted."""
    constant = graph.constant(product)
    if graph.operator(product) == "Mean":
        scale = Scale("number", math.prod(graph.inputs(product)[0][1]))
    elif isinstance(constant, torch.Tensor) and constant.numel() != 1:
        # One for each task. All that matters is whether the workers have the same ones.
        return Scale("tensor" if graph.operator(product) == "Div" else "factor", float(constant.exp2().sum()), 0)
    elif graph.operator(product) == "Mul":
        scale = Scale("factor", 1 / float(constant) if float(constant) else math.inf)
    else:
        scale = Scale("tensor" if _was_tensor(constant) else "number", float(constant))
    if 0 in counts and scale.kind != "factor" and scale.divisor <= 1:  # As `count.clamp(min=1)` is, for a count of 0.
        return scale._replace(counted=0.0)
    return scale._replace(counted=next((count for count in counts if _equal(count, scale.divisor)), None))


class Judge:
    """Tells counts from constants, and remembers what it has decided."""

    def __init__(self) -> None:
        # By a scale's place in the loss.
        self._last: dict[object, _Decision] = {}

    def counts(self, place: object, scales: Sequence[Scale], rows: Sequence[int], *, of_sum: bool) -> Counts | None:
        """What each worker has counted in one scale, or None if that is a constant.

        `scales` and `rows` have an entry for each worker. `of_sum` says that nothing has made the term a mean yet.
        """
        first = scales[0]
        # A term that is multiplied by zero counts for nothing, and one that is not finite is reported later.
        if not all(0 < abs(scale.divisor) < math.inf or scale.counted == 0 for scale in scales):
            return None
        same = all(scale.divisor == first.divisor for scale in scales)
        remembered = self._recall(place, first, rows[0])
        counted = [scale.counted for scale in scales if scale.counted is not None]
        # A mean is divided by its rows only by chance, as in `loss / accumulation_steps`.
        could_count = not same or (of_sum and remembered != 0)
        if could_count and len(counted) == len(scales) and any(counted) and first.kind != "factor":
            self._last[place] = _Decision(first.divisor, rows[0], 1, sure=not _equal(first.divisor, rows[0]))
            return Counts(counted)
        if same and first.counted == 0:
            return None
        if same and of_sum and first.kind == "tensor" and first.divisor.is_integer() and first.divisor != 1:
            raise refusal("divides a sum by a tensor, which may have counted one worker's rows or all")
        power = _power([scale.divisor for scale in scales], rows)
        if power is None and not same:
            raise refusal("is scaled by a number that differs between workers")
        if power is None:
            power = _guess(first, rows, of_sum=of_sum) if remembered is None else remembered
        self._last[place] = _Decision(first.divisor, rows[0], power, sure=first.kind == "tensor")
        return Counts(rows, power) if power else None

    def _recall(self, place: object, scale: Scale, rows: int) -> int | None:
        """The power of the rows that this scale had last time, if it fits what it is now."""
        last = self._last.get(place)
        if last is None or last.sure:
            return None
        shown = _power([last.divisor, scale.divisor], [last.rows, rows])
        if shown is not None and shown != last.power:
            raise refusal(f"was divided by {last.divisor:g}, and only now shows whether that follows a slice's rows")
        return last.power if shown is not None or last.divisor == scale.divisor else None


def _power(divisors: Sequence[float], rows: Sequence[int]) -> int | None:
    """The power of the rows that the divisors follow, if slices of different sizes show one."""
    if len(set(rows)) > 1:
        for power in (0, 1, -1):
            ratios = [divisor / size**power for divisor, size in zip(divisors, rows, strict=True)]
            if all(_equal(ratio, ratios[0]) for ratio in ratios):
                return power
    return None


def _guess(scale: Scale, rows: Sequence[int], *, of_sum: bool) -> int:
    """Guess the power of the rows in a scale from its value alone.

    People write round numbers. So with 256 rows, a factor of 0.5 is a constant, and 0.001953125 is `0.5 / len(y)`.
    """
    size = rows[0]
    if size == 1 or scale.divisor == 1:
        return 0
    factor = 1 / scale.divisor
    if not of_sum:
        return -1 if _equal(factor, size) and _digits(size) > 1 else 0
    multiple = _equal(scale.divisor / size, round(scale.divisor / size))
    if scale.kind == "factor" and not _equal(scale.divisor, sum(rows)):
        # A third is as round as 0.3 is.
        digits = _digits(factor) if multiple else min(_digits(factor), _digits(scale.divisor))
        if _digits(factor * size) <= 2 and digits > 2:
            return 1
        multiple = _equal(scale.divisor, size)
    elif scale.kind == "factor":
        multiple = _digits(factor) > 2 or len(rows) == 1
    if multiple:
        raise refusal(f"divides a sum by {scale.divisor:g}, which may be a constant or follow from a slice's rows")
    return 0


def _digits(number: float) -> int:
    """How many significant decimal digits it has, up to the six of a float32."""
    return len(f"{abs(number):.5e}".partition("e")[0].replace(".", "").rstrip("0"))


def _equal(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5)


def _was_tensor(constant: torch.Tensor | float) -> bool:
    """Torch saves a Python number as a 64-bit tensor too. Unlike a real one, it never widens another operand's type."""
    if not isinstance(constant, torch.Tensor):
        return False
    smallest = torch.float16 if constant.is_floating_point() else torch.int8
    return constant.dtype == smallest or torch.result_type(constant, torch.zeros((), dtype=smallest)) != smallest
