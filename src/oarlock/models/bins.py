"""Extra inputs for each number, one for each range of its values. With them a model can follow any curve."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray

_LARGEST = float(np.finfo(np.float32).max)


class Bins(torch.nn.Module):
    """Each output looks at one raw column, from `low` up to `high`. A missing value gives zeros.

    Attributes:
        counts: How many outputs each raw column has.
        axis: What `feature_axes` calls an axis of these outputs.
    """

    axis: ClassVar[str]
    sources: torch.Tensor
    divisors: torch.Tensor
    low: torch.Tensor
    high: torch.Tensor
    mean: torch.Tensor

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__()
        self.counts = list(counts)
        self.register_buffer("sources", torch.repeat_interleave(torch.tensor(self.counts)), persistent=False)
        # A number has many of these inputs and few rows in each. Small inputs learn slowly, and so overfit less.
        self.register_buffer("divisors", torch.full((sum(counts),), 3.0), persistent=False)
        for name in self.feature_axes():
            self.register_buffer(name, torch.zeros(sum(counts)))

    @classmethod
    def fit(cls, sample: torch.Tensor, most: Sequence[int]) -> Self | None:
        """From `[rows, columns]` raw values, with at most so many bins for each column. None if there are none."""
        edges = [cls.edges(column[~np.isnan(column)], n) for column, n in zip(sample.numpy().T, most, strict=True)]
        counts = [max(len(each) - 1, 0) for each in edges]
        if not any(counts):
            return None
        bins = cls(counts)
        bins.low.copy_(torch.from_numpy(np.concatenate([each[:-1] for each in edges])))
        bins.high.copy_(torch.from_numpy(np.concatenate([each[1:] for each in edges])))
        bins.mean.copy_(torch.from_numpy(np.nanmean(bins.shares(sample[:, bins.sources]).numpy(), 0)))
        return bins

    @staticmethod
    def edges(values: NDArray[np.float32], most: int) -> NDArray[np.float32]:
        raise NotImplementedError

    def shares(self, values: torch.Tensor) -> torch.Tensor:
        """From 0 to 1, for each output's own raw value."""
        raise NotImplementedError

    def forward(self, raw: torch.Tensor) -> torch.Tensor:
        values = raw.index_select(1, self.sources)
        return torch.where(values.isnan(), 0.0, (self.shares(values) - self.mean) / self.divisors)

    def feature_axes(self) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(("low", "high", "mean"), (self.axis,))


class Buckets(Bins):
    """Says which quantile bucket a number is in. A layer's weights for these inputs are the buckets' embeddings."""

    axis = "buckets"

    @staticmethod
    def edges(values: NDArray[np.float32], most: int) -> NDArray[np.float32]:
        starts = np.unique(values)
        if len(starts) > most:
            starts = np.unique(np.quantile(values, np.arange(most) / max(most, 1), method="inverted_cdf"))
            if len(starts) == 1 < most:  # One value fills nearly all of the column.
                starts = np.unique(values[values >= starts[0]])[:2]
        return np.array([-_LARGEST, *starts[1:], _LARGEST] if len(starts) > 1 else [], np.float32)

    def shares(self, values: torch.Tensor) -> torch.Tensor:
        return ((values >= self.low) & (values < self.high)).float()


class Pieces(Bins):
    """Says how far a number has come through each range between two quantiles, so that near values stay alike.

    It is the piecewise linear encoding of Gorishniy et al., "On Embeddings for Numerical Features in Tabular Deep
    Learning" (2022).
    """

    axis = "pieces"

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__(counts)
        # A value moves about half of its column's ramps at once, so those of a column with many are smaller still.
        self.divisors *= (torch.tensor(self.counts)[self.sources] / 32).clamp(min=1)

    @staticmethod
    def edges(values: NDArray[np.float32], most: int) -> NDArray[np.float32]:
        if not most or len(np.unique(values)) < 3:  # A line joins any two values.
            return values[:0]
        return np.unique(np.quantile(values, np.linspace(0, 1, most + 1), method="inverted_cdf")).astype(np.float32)

    def shares(self, values: torch.Tensor) -> torch.Tensor:
        return ((values - self.low) / (self.high - self.low)).clamp(0, 1)
