"""The points of a ROC curve and a calibration curve, over all workers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.runtime import comm

# Bins are even in the logit, so that rare clicks are resolved as well as common ones.
_BINS = 4096
_LARGEST_LOGIT = 16.0
_ROC_POINTS = 200
_QUANTILES = 20


class Curves:
    """A histogram of one binary label's scores, from which both curves follow."""

    def __init__(self) -> None:
        # For each bin: the weight of positives, of all rows, and of their scores.
        self._sums = np.zeros((3, _BINS))

    def update(self, scores: NDArray[np.float64], labels: NDArray[Any], mass: NDArray[np.float64]) -> None:
        with np.errstate(divide="ignore"):
            logits = np.log(scores) - np.log1p(-scores)
        bins = ((logits / _LARGEST_LOGIT + 1) * _BINS / 2).clip(0, _BINS - 1).astype(np.int64)
        self._sums += [np.bincount(bins, values, _BINS) for values in (mass * labels, mass, mass * scores)]

    def compute(self) -> dict[str, Any]:
        """False and true positive rates, and predicted and actual click rates. Every worker calls this."""
        sums = torch.from_numpy(self._sums.copy())
        comm.all_reduce(sums, what="the report's curves")
        positive, mass, score = sums.numpy()[:, sums[1].numpy() > 0]
        if not len(mass):
            return {"roc": [[], []], "calibration": [[], []]}
        rates = np.array([np.r_[0, part[::-1].cumsum()] for part in (mass - positive, positive)])
        if rates[:, -1].all():
            rates /= rates[:, -1:]
            rates = rates[:, np.unique(np.searchsorted(rates.sum(0), np.linspace(0, 2 - 1e-9, _ROC_POINTS)))]
        else:
            rates = rates[:, :0]
        ranks = (mass.cumsum() - mass / 2) / mass.sum()
        _, groups = np.unique((ranks * _QUANTILES).astype(int), return_inverse=True)
        calibration = [np.bincount(groups, part) / np.bincount(groups, mass) for part in (score, positive)]
        return {"roc": rates.tolist(), "calibration": np.array(calibration).tolist()}
