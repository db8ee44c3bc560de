"""How much each worker's gradient counts, so that the update is the one that a single process would make.

A worker's gradient is multiplied by its share of the batch's rows. That is right for a mean over rows and for a
penalty on the parameters. Any other term of the loss gets a factor that makes up the difference.
"""

import contextlib
import functools
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from oarlock.errors import ConfigError
from oarlock.nn.context import Backward
from oarlock.parallel.loss.graph import Node
from oarlock.parallel.loss.terms import Loss, Scale, Term
from oarlock.profiler import phases
from oarlock.runtime import comm

EXCHANGE = "the exchange of gradients"
# The signature of a loss that the other workers must be told about in full.
IRREGULAR = 0

_ADVICE = (
    'Compute each value with reduction="none", and reduce with fleet.mean(values, weight) or fleet.sum(values), '
    "which span all workers"
)


def exchange(weight: float, signature: int) -> tuple[list[float], set[int]]:
    """Every worker's weight, and the signatures of those that have any."""
    packed = struct.unpack("q", struct.pack("fI", weight, signature))[0]
    with phases.during(phases.PEERS):
        numbers = comm.roll_call(packed, EXCHANGE)
    pairs = [struct.unpack("fI", struct.pack("q", number)) for number in numbers]
    return [weight for weight, _ in pairs], {signature for weight, signature in pairs if weight}


def signature_of(value: object) -> int:
    return zlib.crc32(repr(value).encode()) or 1


def refusal(problem: str) -> ConfigError:
    return ConfigError(f"this loss {problem}, so its gradient would depend on how the batch is split. {_ADVICE}")


class Weighting:
    def __init__(self) -> None:
        # Once a number has been seen not to be the size of a slice, a last batch of that size does not make it one.
        self._constants: set[tuple[str, float]] = set()

    def weigh(self, loss: Loss, rows: int) -> tuple[Backward, list[float]]:
        """This worker's part in a step, and a factor for each term of its loss. Every worker calls this."""
        all_rows, signatures = exchange(rows, _signature(loss, rows))
        share = rows / (sum(all_rows) or 1)
        if len(signatures) <= 1 and IRREGULAR not in signatures:
            shares = [1.0 if term.count is None else share for term in loss.terms]
        else:
            shares = self._compare(loss, rows, share)
        factors = [each / share if rows else 1.0 for each in shares]
        return Backward(rows, rows, share), factors

    def counts_of(self, loss: Loss, rows: int) -> list[float | None]:
        """What each term divides by, or None for a sum, as far as this worker can tell alone."""
        if loss.problem is not None:
            raise refusal(loss.problem)
        return [term.count if term.count is not None else self._own_count(term, rows) for term in loss.terms]

    def _own_count(self, term: Term, rows: int) -> float | None:
        counts = self._counts_of_sum([term.scales], [rows])
        return None if counts is None else counts[0]

    def _compare(self, loss: Loss, rows: int, share: float) -> list[float]:
        """What each term's gradient must be multiplied by in all."""
        own = {
            "worker": comm.index(),
            "rows": rows,
            "problem": loss.problem,
            "means": [term.count for term in loss.terms if term.count is not None],
            "sums": [term.scales for term in loss.terms if term.count is None],
        }
        with phases.during(phases.PEERS):
            reports = [report for report in comm.all_gather_json(own, EXCHANGE) if report["rows"]]
        for report in reports:
            if report["problem"] is not None:
                raise refusal(report["problem"])
        if len(reports) == 1:  # That worker has the whole batch.
            return [1.0] * len(loss.terms)
        means = self._mean_shares(reports)
        sums = self._sum_shares(reports)
        if not rows:
            return [1.0] * len(loss.terms)
        place = [report["worker"] for report in reports].index(comm.index())
        own_means = iter(means[place])
        own_sums = iter(sums[place])
        shares = [next(own_sums if term.count is None else own_means) for term in loss.terms]
        return [share if each is None else each for each in shares]

    def _mean_shares(self, reports: Sequence[Any]) -> list[list[float | None]]:
        """For each worker, the share that each of its means has in the global one. None is its share of the rows."""
        if len({len(report["means"]) for report in reports}) == 1:
            by_term = [_shares(counts) for counts in zip(*(report["means"] for report in reports), strict=True)]
            return [[shares[place] for shares in by_term] for place in range(len(reports))]
        if any(count % report["rows"] for report in reports for count in report["means"]):
            raise refusal("has a mean over some of the rows on one worker, and not on another")
        return [[None] * len(report["means"]) for report in reports]

    def _sum_shares(self, reports: Sequence[Any]) -> list[list[float | None]]:
        """The same for sums, which count in full unless they are divided by a count."""
        if len({tuple(map(len, report["sums"])) for report in reports}) > 1:
            if any(scales for report in reports for scales in report["sums"]):
                raise refusal("has a scaled sum on one worker, and not on another")
            return [[1.0] * len(report["sums"]) for report in reports]
        rows = [report["rows"] for report in reports]
        by_term: list[Sequence[float | None]] = []
        for term in zip(*(report["sums"] for report in reports), strict=True):
            counts = self._counts_of_sum([[Scale(*scale) for scale in scales] for scales in term], rows)
            by_term.append([1.0] * len(reports) if counts is None else _shares(counts))
        return [[shares[place] for shares in by_term] for place in range(len(reports))]

    def _counts_of_sum(self, by_worker: Sequence[Sequence[Scale]], rows: Sequence[int]) -> list[float] | None:
        """Each worker's count, if a sum is really a mean, as `total / len(y)` and torch's "batchmean" are."""
        for scales in zip(*by_worker, strict=True):
            kind, divisor, _ = scales[0]
            counts = [scale.counted for scale in scales if scale.counted is not None]
            counted = len(counts) == len(scales)
            same = all(scale.divisor == divisor for scale in scales)
            if same and (kind, divisor) in self._constants:
                continue
            if counted and (kind != "factor" or not same):
                return counts
            if kind == "tensor":
                raise refusal("divides a sum by a tensor, which may have counted one worker's rows or all")
            if not same:
                if len({round(scale.divisor / size, 6) for scale, size in zip(scales, rows, strict=True)}) == 1:
                    return [scale.divisor for scale in scales]
                raise refusal("scales a sum by a number that differs between workers")
            could_count = counted or (kind == "number" and rows[0] > 1 and divisor % rows[0] == 0)
            if could_count and len(set(rows)) == 1 and divisor != 1:
                raise refusal(f"divides a sum by {divisor:g}, which may be a constant or follow from a slice's rows")
            self._constants.add((kind, divisor))
        return None


def _signature(loss: Loss, rows: int) -> int:
    """Equal on all workers if their means have the same number of values for each row."""
    if loss.problem is not None or any(term.scales for term in loss.terms):
        return IRREGULAR
    return signature_of([term.count / max(rows, 1) for term in loss.terms if term.count is not None])


def _shares(counts: Sequence[float]) -> Sequence[float | None]:
    total = math.fsum(counts)
    return [count / total if total else None for count in counts]


@contextlib.contextmanager
def applied(terms: Sequence[Term], factors: Sequence[float]) -> Iterator[None]:
    """Multiply each term's gradient by its factor in the backward pass within."""
    learned: dict[tuple[Node, int], float] = {}
    with contextlib.ExitStack() as hooks:
        for term, factor in zip(terms, factors, strict=True):
            if factor == 0:  # A mean of nothing, whose gradient may be NaN.
                hooks.enter_context(term.node.register_hook(functools.partial(_scale_inputs, None, 0.0)))
            elif not math.isclose(factor, 1):
                hooks.enter_context(term.node.register_prehook(functools.partial(_scale_outputs, factor)))
            for weight in term.learned:
                if not math.isclose(learned.setdefault(weight, factor), factor):
                    raise refusal("has one learned weight for terms that are reduced in different ways")
        # The gradient of a learned weight is the term's value, which is as local as the term's own gradient.
        for (product, place), factor in learned.items():
            hooks.enter_context(product.register_hook(functools.partial(_scale_inputs, place, factor)))
        yield


def _scale_outputs(factor: float, gradients: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    return tuple(_times(gradient, factor) for gradient in gradients)


def _scale_inputs(
    place: int | None, factor: float, gradients: Sequence[torch.Tensor | None], _: object
) -> tuple[torch.Tensor | None, ...]:
    return tuple(_times(each, factor) if place in (None, index) else each for index, each in enumerate(gradients))


def _times(gradient: torch.Tensor | None, factor: float) -> torch.Tensor | None:
    if gradient is None:
        return None
    return gradient * factor if factor else torch.zeros_like(gradient)
