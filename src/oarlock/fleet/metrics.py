"""Metrics over the rows of all workers."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from oarlock import comm
from oarlock.errors import ConfigError, NonFiniteError

Floats = NDArray[np.float64]

# Merging scores into runs that hold about 1/_BINS of each class reorders only pairs within a run,
# so it moves the AUC by about 1/_BINS, however the scores are spread.
_BINS = 1 << 17
_BUFFER_ROWS = 1 << 20


class AUC:
    """The area under the ROC curve, over every row that any worker has seen.

    It is exact up to about 250,000 distinct scores a worker. Past that, neighbouring scores are merged,
    which keeps memory bounded and the result within 1e-4.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every row."""
        # Each part is [3, n]: a score, and the weight of the positives and of the negatives that have it.
        self._parts: list[Floats] = [np.empty((3, 0))]
        self._buffered = 0

    def update(
        self,
        scores: torch.Tensor | ArrayLike,
        labels: torch.Tensor | ArrayLike,
        weight: torch.Tensor | ArrayLike | None = None,
    ) -> None:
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
        self._parts, self._buffered = [_coarsen(tally) if tally.shape[1] > 2 * _BINS else tally], 0


class LogLoss:
    """The mean negative log likelihood, over every row that any worker has seen."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every row."""
        self._loss = self._weight = 0.0

    def update(
        self,
        probabilities: torch.Tensor | ArrayLike,
        labels: torch.Tensor | ArrayLike,
        weight: torch.Tensor | ArrayLike | None = None,
    ) -> None:
        """Add this worker's rows. As in scikit-learn, 0 and 1 are moved inwards by one float64 epsilon."""
        chance, positive, negative = _weighted(probabilities, labels, weight)
        if ((chance < 0) | (chance > 1)).any():
            raise ConfigError("LogLoss takes probabilities, from 0 to 1; apply a sigmoid to logits first")
        epsilon = np.finfo(np.float64).eps
        chance = chance.clip(epsilon, 1 - epsilon)
        self._loss -= float((positive * np.log(chance) + negative * np.log1p(-chance)).sum())
        self._weight += float(positive.sum() + negative.sum())

    def compute(self) -> float:
        """The log loss so far, or NaN if there were no rows. Every worker must call it."""
        loss, weight = np.sum(comm.all_gather_arrays(np.array([self._loss, self._weight]), "log loss"), axis=0)
        return float(loss / weight) if weight else math.nan


def _flat(values: torch.Tensor | ArrayLike) -> Floats:
    if isinstance(values, torch.Tensor):
        values = values.detach().to("cpu", torch.float64).numpy()
    return np.asarray(values, np.float64).ravel()


def _weighted(
    scores: torch.Tensor | ArrayLike, labels: torch.Tensor | ArrayLike, weight: torch.Tensor | ArrayLike | None
) -> Floats:
    """Check rows and return `[3, rows]`: each one's score, its weight as a positive, and as a negative."""
    score, label = _flat(scores), _flat(labels)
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
