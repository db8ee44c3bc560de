"""Metrics over the rows of all workers."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from oarlock.errors import ConfigError, NonFiniteError
from oarlock.kernels.jit import jit
from oarlock.nn.plan import as_ids
from oarlock.runtime import comm
from oarlock.table.hashing import Ids, by_shard, frozen

Floats = NDArray[np.float64]
Values = torch.Tensor | ArrayLike

# Merging scores into runs that hold about 1/_BINS of each class reorders only pairs within a run,
# so it moves the AUC by about 1/_BINS, however the scores are spread.
_BINS = 1 << 17
_BUFFER_ROWS = 1 << 20
_GROUPED = np.dtype([("group", np.uint64), ("score", np.float64), ("positive", np.float64), ("negative", np.float64)])


class AUC:
    """The area under the ROC curve, over every row that any worker has seen.

    It is exact up to about 250,000 distinct scores a worker. Past that, neighbouring scores are merged,
    which keeps memory bounded and the result within 1e-4.

    Examples:
        >>> auc = fleet.AUC()
        >>> auc.update([0.1, 0.4, 0.35, 0.8], labels=[0, 0, 1, 1])
        >>> auc.compute()
        0.75
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every row."""
        # Each part is [3, n]: a score, and the weight of the positives and of the negatives that have it.
        self._parts: list[Floats] = [np.empty((3, 0))]
        self._buffered = 0

    def update(self, scores: Values, labels: Values, weight: Values | None = None) -> None:
        """Add this worker's rows. Scores may be probabilities or logits; labels are 0 or 1."""
        part = _weighted(scores, labels, weight)
        self._parts.append(part)
        self._buffered += part.shape[1]
        if self._buffered >= _BUFFER_ROWS:
            self._compact()

    def compute(self) -> float:
        """The AUC so far, or NaN unless both classes have occurred. Every worker must call it."""
        self._compact()
        shares = comm.all_gather_arrays(self._parts[0].ravel(), "AUC")
        _, positive, negative = _tally([share.reshape(3, -1) for share in shares])
        pairs = positive.sum() * negative.sum()
        return float((positive * (negative.cumsum() - negative / 2)).sum() / pairs) if pairs else math.nan

    def _compact(self) -> None:
        tally = _tally(self._parts)
        self._parts = [_coarsen(tally) if tally.shape[1] > 2 * _BINS else tally]
        self._buffered = 0


class _Ratio:
    """A metric that is one sum over the rows divided by another."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every row."""
        self._sums = np.zeros(2)

    def update(self, probabilities: Values, labels: Values, weight: Values | None = None) -> None:
        """Add this worker's rows."""
        chance, positive, negative = _weighted(probabilities, labels, weight)
        if ((chance < 0) | (chance > 1)).any():
            name = type(self).__name__
            raise ConfigError(f"{name} takes probabilities, from 0 to 1; apply a sigmoid to logits first")
        self._sums += [terms.sum() for terms in self._terms(chance, positive, negative)]

    def compute(self) -> float:
        """The value so far, or NaN while it is undefined. Every worker must call it."""
        return _ratio(self._sums, type(self).__name__)

    def _terms(self, chance: Floats, positive: Floats, negative: Floats) -> tuple[Floats, Floats]:
        """What each row adds to the numerator and to the denominator."""
        raise NotImplementedError


class LogLoss(_Ratio):
    """The mean negative log likelihood, over every row that any worker has seen.

    As in scikit-learn, probabilities of 0 and 1 are moved inwards by one float64 epsilon.
    """

    def _terms(self, chance: Floats, positive: Floats, negative: Floats) -> tuple[Floats, Floats]:
        epsilon = np.finfo(np.float64).eps
        chance = chance.clip(epsilon, 1 - epsilon)
        return -positive * np.log(chance) - negative * np.log1p(-chance), positive + negative


class Calibration(_Ratio):
    """Predicted clicks over actual clicks, over every row that any worker has seen. The ideal is 1."""

    def _terms(self, chance: Floats, positive: Floats, negative: Floats) -> tuple[Floats, Floats]:
        return chance * (positive + negative), positive


class GroupedAUC:
    """The mean of each group's own AUC, such as each user's, weighted by the group's rows or their weights.

    Groups with only one class are left out. It is exact however a group's rows are spread over workers,
    and for that holds 32 bytes a row.

    Examples:
        >>> auc = fleet.GroupedAUC()
        >>> auc.update([0.1, 0.2, 0.8, 0.9], labels=[0, 1, 1, 0], group=[7, 7, 8, 8])
        >>> auc.compute()
        0.5
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every row."""
        self._parts = [np.empty(0, _GROUPED)]

    def update(self, scores: Values, labels: Values, weight: Values | None = None, *, group: Values) -> None:
        """Add this worker's rows. `group` has an integer for each, as `batch.group` does."""
        if group is None:
            raise ConfigError('GroupedAUC got no groups; give the schema a column for them, as in group="user"')
        values = _weighted(scores, labels, weight)
        groups = torch.as_tensor(group)
        if groups.numel() != values.shape[1]:
            raise ConfigError(
                f"a metric got {values.shape[1]} scores and {groups.numel()} groups; give one for each row"
            )
        if groups.numel():
            rows = np.empty(values.shape[1], _GROUPED)
            rows["group"] = as_ids(groups)
            rows["score"], rows["positive"], rows["negative"] = values
            self._parts.append(rows)

    def compute(self) -> float:
        """The mean so far, or NaN if no group has both classes. Every worker must call it."""
        rows = np.concatenate(self._parts)
        if comm.size() > 1:  # Each group moves to one worker, and stays there.
            order, bounds = by_shard(frozen(rows["group"]), comm.size())
            shares = [share.view(np.uint8) for share in np.split(rows[order], bounds[1:-1])]
            rows = np.concatenate(comm.all_to_all(shares, "grouped AUC")).view(_GROUPED)
        self._parts = [rows]
        order = np.lexsort((rows["score"], rows["group"]))
        return _ratio(_sum_of_groups(*(rows[name][order] for name in _GROUPED.names or ())), "grouped AUC")


@jit
def _sum_of_groups(group: Ids, score: Floats, positive: Floats, negative: Floats) -> tuple[float, float]:
    """The weighted sum of the groups' AUCs, and the sum of their weights, from rows sorted by group and score."""
    total = mass = 0.0
    area = positives = negatives = tied_positives = tied_negatives = 0.0
    for row in range(len(group)):
        tied_positives += positive[row]
        tied_negatives += negative[row]
        last = row + 1 == len(group) or group[row + 1] != group[row]
        if last or score[row + 1] != score[row]:
            area += tied_positives * (negatives + tied_negatives / 2)
            positives += tied_positives
            negatives += tied_negatives
            tied_positives = tied_negatives = 0.0
        if last:
            if positives > 0 and negatives > 0:
                total += area / positives / negatives * (positives + negatives)
                mass += positives + negatives
            area = positives = negatives = 0.0
    return total, mass


def _ratio(sums: ArrayLike, what: str) -> float:
    """Add up the workers' numerators and denominators, and divide."""
    numerator, denominator = np.sum(comm.all_gather_arrays(np.array(sums), what), axis=0)
    return float(numerator / denominator) if denominator else math.nan


def _flat(values: Values) -> Floats:
    if isinstance(values, torch.Tensor):
        values = values.detach().to("cpu", torch.float64).numpy()
    return np.asarray(values, np.float64).ravel()


def _weighted(scores: Values, labels: Values, weight: Values | None) -> Floats:
    """Check rows and return `[3, rows]`: each one's score, its weight as a positive, and as a negative."""
    score = _flat(scores)
    label = _flat(labels)
    mass = np.ones_like(score) if weight is None else _flat(weight)
    for name, values in (("labels", label), ("weights", mass)):
        if len(values) != len(score):
            raise ConfigError(f"a metric got {len(score)} scores and {len(values)} {name}; give one for each row")
    if np.isnan(score).any():
        raise NonFiniteError("a metric got a score that is NaN; the model has diverged, or its input holds NaN")
    if not ((label >= 0) & (label <= 1)).all():
        raise ConfigError("a metric got a label outside 0 to 1; its arguments are the scores, then the labels")
    if not ((mass >= 0) & np.isfinite(mass)).all():
        raise ConfigError("a metric got a sample weight that is negative or not finite")
    return np.stack([score, mass * label, mass * (1 - label)])


def _tally(parts: list[Floats]) -> Floats:
    """Sum the weights of equal scores, in order of score."""
    score, positive, negative = np.concatenate(parts, axis=1)
    distinct, place = np.unique(score, return_inverse=True)
    return np.stack([distinct, np.bincount(place, positive), np.bincount(place, negative)])


def _coarsen(tally: Floats) -> Floats:
    """Merge runs of neighbouring scores that are rare in both classes."""
    weights = tally[1:]
    totals = weights.sum(axis=1, keepdims=True)
    share = (weights / np.where(totals > 0, totals, 1)).mean(axis=0) * _BINS
    end = np.floor(share.cumsum())
    # A common score stays alone, with its exact value, so that it still ties with the rows to come.
    common = share >= 1
    starts = np.flatnonzero(np.r_[True, (end[1:] != end[:-1]) | common[:-1]])
    middles = (starts + np.r_[starts[1:], len(share)] - 1) // 2
    return np.vstack([tally[0, middles], np.add.reduceat(weights, starts, axis=1)])
