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
from typing import Any, NamedTuple

import torch

from oarlock.nn.context import Backward
from oarlock.parallel.loss.graph import NO_DATA, Node
from oarlock.parallel.loss.scales import Counts, Judge, Scale, refusal
from oarlock.parallel.loss.terms import Loss, Term
from oarlock.profiler import phases
from oarlock.runtime import comm

EXCHANGE = "the exchange of gradients"
# The signature of a loss that the other workers must be told about in full.
IRREGULAR = 0


def exchange(weight: float, signature: int) -> tuple[list[float], set[int]]:
    """Every worker's weight, and the signatures of those whose weight is not 0. Both travel in one 64-bit number."""
    packed = struct.unpack("q", struct.pack("fI", weight, signature))[0]
    with phases.during(phases.PEERS):
        numbers = comm.roll_call(packed, EXCHANGE)
    pairs = [struct.unpack("fI", struct.pack("q", number)) for number in numbers]
    return [weight for weight, _ in pairs], {signature for weight, signature in pairs if weight}


def signature_of(value: object) -> int:
    return zlib.crc32(repr(value).encode()) or 1


class _Report(NamedTuple):
    """What the other workers are told about a `Term`."""

    divisor: float | None  # The term's `count`, which as a name would hide the tuple's method.
    data: int | None
    problem: str | None
    scales: Sequence[Any]


class Weighting:
    def __init__(self) -> None:
        self._judge = Judge()

    def weigh(self, loss: Loss, rows: int) -> tuple[Backward, list[float]]:
        """This worker's part in a step, and a factor for each term of its loss. Every worker calls this."""
        all_rows, signatures = exchange(rows, _signature(loss, rows))
        share = rows / (sum(all_rows) or 1)
        sizes = [int(size) for size in all_rows if size]
        own = [_Report(term.count, term.data, term.problem, term.scales) for term in loss.terms]
        if len(signatures) > 1 or IRREGULAR in signatures:
            by_worker = _gather(own, loss.problem, rows)
        else:  # The others' terms are this worker's, in proportion to their rows.
            by_worker = [[_resized(term, size / (rows or 1)) for term in own] for size in sizes]
        if not rows or len(sizes) == 1:  # One worker has the whole batch.
            return Backward(rows, rows, share), [1.0] * len(own)
        place = sum(map(bool, all_rows[: comm.index()]))  # Among the workers that have rows.
        structures = {tuple((term.divisor is None, len(term.scales)) for term in terms) for terms in by_worker}
        if len(structures) > 1:
            shares = [_unmatched_share(term, rows, share) for term in own]
        else:
            shares = [self._share(k, terms, sizes, place) for k, terms in enumerate(zip(*by_worker, strict=True))]
        return Backward(rows, rows, share), [each / share for each in shares]

    def counts_of(self, index: int, term: Term, rows: int) -> list[Counts]:
        """What a term is divided or multiplied by, as far as this worker can tell alone."""
        if term.problem is not None and term.data != NO_DATA:
            raise refusal(term.problem)
        return self._counts(index, [_Report(term.count, term.data, None, term.scales)], [rows])

    def _share(self, index: int, terms: Sequence[_Report], rows: Sequence[int], place: int) -> float:
        """What this worker's gradient of one term must be multiplied by in all."""
        row_share = rows[place] / sum(rows)
        is_penalty = terms[0].data is not None and all(term.data == terms[0].data for term in terms)
        if not is_penalty and (problems := [term.problem for term in terms if term.problem]):
            raise refusal(problems[0])
        share = row_share if is_penalty else 1.0
        for counts, power in self._counts(index, terms, rows):
            total = math.fsum(counts)
            share *= (counts[place] / total if total else row_share) ** power
        return share

    def _counts(self, index: int, terms: Sequence[_Report], rows: Sequence[int]) -> list[Counts]:
        means = [term.divisor for term in terms if term.divisor is not None]
        found = [Counts(means)] if means else []
        for number, scales in enumerate(zip(*(term.scales for term in terms), strict=True)):
            by_worker = [Scale(*scale) for scale in scales]
            # A penalty's weight is a constant of any value, but for a plain `/ len(y)`.
            is_weight = terms[0].data == NO_DATA and (by_worker[0].kind == "factor" or by_worker[0].counted is None)
            if counts := self._judge.counts((index, number), by_worker, rows, of_sum=not (found or is_weight)):
                found.append(counts)
        return found


def _resized(term: _Report, ratio: float) -> _Report:
    return term if term.divisor is None else term._replace(divisor=term.divisor * ratio)


def _gather(own: Sequence[_Report], problem: str | None, rows: int) -> list[list[_Report]]:
    """The terms of each worker that has rows."""
    with phases.during(phases.PEERS):
        reports = [report for report in comm.all_gather_json([rows, problem, own], EXCHANGE) if report[0]]
    for _, its_problem, _ in reports:
        if its_problem is not None and len(reports) > 1:
            raise refusal(its_problem)
    return [[_Report(*term) for term in terms] for _, _, terms in reports]


def _unmatched_share(term: _Report, rows: int, row_share: float) -> float:
    """The share of a term when the workers' losses have different terms, so that nothing can be compared."""
    if term.data == NO_DATA or (term.divisor is not None and term.divisor % rows == 0):
        return row_share
    if term.divisor is not None or term.scales or term.problem:
        raise refusal(term.problem or "has a mean over some of the rows, or a scaled sum, on some workers only")
    return 1.0


def _signature(loss: Loss, rows: int) -> int:
    """Equal on all workers if their terms differ only in proportion to their rows."""
    if loss.problem is not None:
        return IRREGULAR
    per_row = [None if term.count is None else term.count / max(rows, 1) for term in loss.terms]
    return signature_of([per_row, [(term.data, term.problem, term.scales) for term in loss.terms]])


@contextlib.contextmanager
def applied(terms: Sequence[Term], factors: Sequence[float]) -> Iterator[None]:
    """Multiply each term's gradient by its factor in the backward pass within."""
    # By a node and one of its inputs, or None for all. The gradient of a learned weight is the term's value,
    # which is as local as the term's own gradient.
    wanted: dict[tuple[Node, int | None], float] = {}
    for term, factor in zip(terms, factors, strict=True):
        for target in [*((node, None) for node in term.nodes), *term.learned]:
            if not math.isclose(wanted.setdefault(target, factor), factor):
                raise refusal("uses one sum, or one learned weight, in terms that are reduced in different ways")
    with contextlib.ExitStack() as hooks:
        for (node, place), factor in wanted.items():
            if not math.isclose(factor, 1):
                hooks.enter_context(node.register_hook(functools.partial(_scale_inputs, place, factor)))
        yield


def _scale_inputs(
    place: int | None, factor: float, gradients: Sequence[torch.Tensor | None], _: object
) -> tuple[torch.Tensor | None, ...]:
    return tuple(_times(each, factor) if place in (None, index) else each for index, each in enumerate(gradients))


def _times(gradient: torch.Tensor | None, factor: float) -> torch.Tensor | None:
    if gradient is None:
        return None
    return gradient * factor if factor else torch.zeros_like(gradient)  # The gradient of a mean of nothing may be NaN.
