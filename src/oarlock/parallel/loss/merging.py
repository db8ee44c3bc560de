"""Gradient merging: several batches, one exchange and one update."""

from collections.abc import Mapping

import torch

from oarlock.errors import ConfigError
from oarlock.nn.context import Backward
from oarlock.nn.handle import Handle
from oarlock.nn.updates import merge
from oarlock.parallel.loss import weighting
from oarlock.parallel.loss.graph import NO_DATA
from oarlock.parallel.loss.scales import refusal
from oarlock.parallel.loss.terms import Loss, Term
from oarlock.runtime import comm
from oarlock.table import columns
from oarlock.table.columns import Columns

# The weight of a slice whose mean is over no values. It is not 0, because its rows get a gradient through batch norm.
_TINY_WEIGHT = 1e-9
_SUMS = "sums"


class Merger:
    """Adds up batches so that the update is the one for all their rows as one batch.

    A batch's gradient has one weight, and the totals are not known until the last batch. So the terms of a loss
    must all be sums, or all be means whose counts keep in proportion.

    The sums are kept apart from `.grad`, which the user's loop zeroes after every batch.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        handles: Mapping[str, Handle],
        weights: weighting.Weighting,
        *,
        in_step: bool,
    ) -> None:
        self._parameters = parameters
        self._handles = handles
        self._weighting = weights
        self._in_step = in_step
        self._batch_weight: float | None = None
        self._clear()

    def weigh(self, loss: Loss, rows: int) -> tuple[Backward, list[float]]:
        """This batch's part in the update, and a factor for each term of its loss."""
        if not rows:
            # A `fleet.sum` expects every worker to weigh the same, even one with no rows.
            return Backward(0, 1.0 if None in loss.global_counts else 0.0), [1.0] * len(loss.terms)
        if loss.problem is not None:
            raise refusal(loss.problem)
        own = {k: self._count(k, term, rows) for k, term in enumerate(loss.terms)}
        penalties = {k for k, term in enumerate(loss.terms) if term.data == NO_DATA and own[k] is None}
        counts = [count for k, count in own.items() if k not in penalties] + loss.global_counts
        if loss.has_unknown:
            counts.append(rows)
        means = [count for count in counts if count is not None]
        has_sums = len(means) < len(counts)
        if loss.is_nonlinear_in_global or (has_sums and (means or penalties or loss.has_penalty)):
            self._proportions.add(None)
        if has_sums:
            self._proportions.add(_SUMS)
            self._batch_weight = 1.0
            # The update is the mean over workers, and a sum must come through that whole.
            factor = comm.size() if self._in_step else 1
            return Backward(rows, 1.0), [factor] * len(loss.terms)
        if self._batch_weight is None:
            self._batch_weight = (means[0] or _TINY_WEIGHT) if means else rows
        if any(means):
            self._proportions.add(tuple(sorted({round(count / self._batch_weight, 4) for count in means})))
        return Backward(rows, self._batch_weight), [0.0 if count == 0 else 1.0 for count in own.values()]

    def _count(self, index: int, term: Term, rows: int) -> float | None:
        """What a mean divides by, or None for a sum or a penalty."""
        counts = self._weighting.counts_of(index, term, rows)
        if len(counts) > 1 or (counts and (counts[0].power != 1 or term.data == NO_DATA)):
            self._proportions.add(None)
        return counts[0].by_worker[0] if counts else None

    @torch.no_grad()
    def take(self, rows: int) -> None:
        """Add one batch's gradients to the sums."""
        weight = self._batch_weight
        if weight is None:  # There was no backward pass, or the slice is empty.
            has_gradients = any(parameter.grad is not None for parameter in self._parameters.values())
            weight = rows if has_gradients else 0
        self._batch_weight = None
        self._weight += weight
        self.batches += 1
        for parameter in self._parameters.values():
            gradient = parameter.grad
            parameter.grad = None
            if not weight or gradient is None:
                continue
            if parameter in self._dense:
                self._dense[parameter].add_(gradient, alpha=weight)
            else:
                self._dense[parameter] = gradient * weight
        for name, handle in self._handles.items():
            update = handle.take_gradient()
            if weight and update is not None:
                self._sparse.setdefault(name, []).append(columns.scaled(update, weight))

    @torch.no_grad()
    def give(self) -> Backward:
        """Put the merged gradients where a backward pass would have left them, and say how they count."""
        try:
            adds_up = self._proportions == {_SUMS}
            divisor = 1.0 if adds_up else self._weight or 1.0
            share = self._share()
            for parameter in self._parameters.values():
                parameter.grad = self._dense[parameter].div_(divisor) if parameter in self._dense else None
            for name, updates in self._sparse.items():
                self._handles[name].set_gradient(columns.scaled(merge(updates), share / divisor))
            return Backward(int(self._weight > 0), self._weight, share)
        finally:
            self._clear()

    def _share(self) -> float:
        """What this worker's merged gradient is multiplied by. Raises if the batches' losses cannot be merged."""
        agree = len(self._proportions) <= 1 and None not in self._proportions
        signature = weighting.signature_of(self._proportions) if agree else weighting.IRREGULAR
        weights = [self._weight]
        signatures = {signature}
        if self._in_step:
            weights, signatures = weighting.exchange(self._weight if self._proportions else 0, signature)
            if not any(weights):  # No loss has counted anything, so there are only the batches' own weights.
                weights, _ = weighting.exchange(self._weight, signature)
        if len(signatures) > 1 or weighting.IRREGULAR in signatures:
            raise ConfigError(
                "gradient_merge cannot give this loss the update of one large batch, since its terms count different "
                "things or are combined in a way that is not linear. Use a larger batch in place of gradient_merge"
            )
        if not self._in_step:
            return 1.0
        if self._proportions == {_SUMS}:
            return 1 / comm.size()
        return self._weight / (sum(weights) or 1)

    def _clear(self) -> None:
        self.batches = 0
        self._weight = 0.0
        self._batch_weight = None
        # How the counts of each batch's terms stand to each other. None is a loss that cannot be merged.
        self._proportions: set[tuple[float, ...] | str | None] = set()
        self._dense: dict[torch.Tensor, torch.Tensor] = {}
        self._sparse: dict[str, list[Columns]] = {}
