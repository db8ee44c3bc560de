"""Turns the raw values of libsvm and libffm, which weight their ids, into weights that a model trains well on."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch

from oarlock.data import Slots
from oarlock.models.dense import LIMIT, fit_column

_MOST_IDS = 1024
_LEAST_SEEN = 5
# An id whose largest weight lies between these needs no fit of its own.
_USUAL_RANGE = (1e-3, 2.0)


@dataclasses.dataclass
class WeightTransform:
    """Leaves weights of -1 to 1 as they are, and brings others near to that range.

    Each of `fitted` is an id, and the rate, gain and shift with which it is treated as `DenseTransform` treats a
    column. Any other id's weight is divided by `scale`, and beyond ±1 grows only as its logarithm.
    """

    fitted: Sequence[tuple[int, float, float, float]] = ()
    scale: float = 1.0

    def __post_init__(self) -> None:
        self._ids = np.array([entry[0] for entry in self.fitted], np.int64)
        self._terms = np.array([entry[1:] for entry in self.fitted], np.float64)

    @classmethod
    def fit(cls, sample: Slots) -> "WeightTransform":
        """Fit the most common of the ids whose weights are very large or very small."""
        if sample.weights is None or not len(sample.ids):
            return cls()
        order = np.argsort(sample.ids.numpy(), kind="stable")
        weights = sample.weights.numpy()[order].astype(np.float64)
        ids, starts, counts = np.unique(sample.ids.numpy()[order], return_index=True, return_counts=True)
        largest = np.maximum.reduceat(np.abs(weights), starts)
        unusual = np.flatnonzero(
            (counts >= _LEAST_SEEN) & (largest > 0) & ((largest < _USUAL_RANGE[0]) | (largest > _USUAL_RANGE[1]))
        )
        fitted = []
        others = np.ones(len(weights), np.bool_)
        for k in np.sort(unusual[np.argsort(-counts[unusual], kind="stable")[:_MOST_IDS]]):
            own = slice(starts[k], starts[k] + counts[k])
            values = np.sort(weights[own])
            others[own] = False
            if counts[k] >= 0.95 * len(sample) and values[0] != values[-1]:
                fitted.append((int(ids[k]), *fit_column(values)))
            else:  # An absent id has weight 0, so 0 must stay 0. Its typical weight becomes 1.
                fitted.append((int(ids[k]), 1 / float(np.median(np.abs(values[values != 0]))), 1 / math.log(2), 0.0))
        return cls(fitted, max(float(np.median(np.abs(weights[others]))), 1.0) if others.any() else 1.0)

    def __call__(self, slots: Slots) -> Slots:
        """The slots with their weights transformed."""
        if slots.weights is None:
            return slots
        raw = slots.weights.numpy()
        size = np.abs(raw)
        if not self.fitted and self.scale == 1 and size.max(initial=0) <= 1:
            return slots  # The same object, so that rows which were prefetched for it are found.
        scaled = size / np.float32(self.scale)
        weights = np.copysign(np.minimum(scaled, 1) + np.log(np.maximum(scaled, 1)), raw)
        if self.fitted:
            ids = slots.ids.numpy()
            places = np.minimum(self._ids.searchsorted(ids), len(self._ids) - 1)
            own = np.flatnonzero(self._ids[places] == ids)
            rate, gain, shift = self._terms[places[own]].T
            weights[own] = np.copysign(np.log1p(size[own] * rate), raw[own]) * gain + shift
        bounded = torch.from_numpy(weights.clip(-LIMIT, LIMIT))
        return Slots(slots.names, slots.ids, slots.offsets, bounded, rows=len(slots))
