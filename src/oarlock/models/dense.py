"""Turns raw dense columns into inputs that a network trains well on."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.models.bins import Bins, Buckets, Pieces

LIMIT = 10.0
_QUANTILES = 256
# Squashing tames long tails but bends effects that were linear, so we do no more of it than this needs.
_STRAIGHT_ENOUGH = 0.95


class DenseTransform(torch.nn.Module):
    """Maps each column through `sign(x) * log1p(|x| / scale)`, standardises it, and clamps it to ±10.

    A large scale leaves a column linear and a small one makes it logarithmic. A missing value becomes 0,
    the mean. Each column in `flagged` gains a second one, after all the others, that is 1 where it is missing.
    Then come the inputs for `pieces` and for `buckets`, which say how many each column has.
    """

    rate: torch.Tensor
    gain: torch.Tensor
    shift: torch.Tensor
    flagged_columns: torch.Tensor

    def __init__(
        self, columns: int, flagged: Sequence[int] = (), pieces: Sequence[int] = (), buckets: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.flagged = list(flagged)
        self.pieces = Pieces(pieces) if any(pieces) else None
        self.buckets = Buckets(buckets) if any(buckets) else None
        self.register_buffer("rate", torch.ones(columns))
        self.register_buffer("gain", torch.ones(columns))
        self.register_buffer("shift", torch.zeros(columns))
        # Indexing by the list would copy it to a GPU at every step, and wait for that.
        self.register_buffer("flagged_columns", torch.tensor(self.flagged, dtype=torch.int64), persistent=False)

    @property
    def bins(self) -> list[Bins]:
        """Its pieces and its buckets, if it has them."""
        return [each for each in (self.pieces, self.buckets) if each is not None]

    @property
    def width(self) -> int:
        """The number of outputs."""
        return len(self.rate) + len(self.flagged) + sum(len(each.sources) for each in self.bins)

    @property
    def sources(self) -> list[int]:
        """The raw column of each output."""
        return [*range(len(self.rate)), *self.flagged, *(k for each in self.bins for k in each.sources.tolist())]

    @classmethod
    def fit(cls, sample: torch.Tensor, *, pieces: int = 0, buckets: int | Sequence[int] = 0) -> "DenseTransform":
        """Choose each column's scale, mean, spread and quantiles from `[rows, columns]` raw values.

        Args:
            pieces: Also give each column as up to this many ramps, from one of its quantiles to the next.
            buckets: Also say which of up to this many quantile buckets a value is in: for all columns, or for each.
        """
        columns = sample.numpy().T
        missing = np.isnan(columns)
        transform = cls(len(columns), np.flatnonzero(missing.any(axis=1)).tolist())
        for index, (column, absent) in enumerate(zip(columns, missing, strict=True)):
            fitted = fit_column(np.sort(column[~absent]).astype(np.float64))
            transform.rate[index], transform.gain[index], transform.shift[index] = fitted
        transform.pieces = Pieces.fit(sample, [pieces] * len(columns))
        transform.buckets = Buckets.fit(sample, [buckets] * len(columns) if isinstance(buckets, int) else buckets)
        return transform

    def forward(self, raw: torch.Tensor) -> torch.Tensor:
        """`[rows, columns]` to `[rows, width]`."""
        values = raw.abs().mul_(self.rate).log1p_().copysign_(raw)
        values = torch.addcmul(self.shift, values, self.gain).clamp_(-LIMIT, LIMIT).nan_to_num_(0.0)
        return self.extended(values, raw)

    def extended(self, values: torch.Tensor, raw: torch.Tensor) -> torch.Tensor:
        """The standardised columns, and all the others after them."""
        flags = [raw.index_select(1, self.flagged_columns).isnan().float()] if self.flagged else []
        others = [*flags, *(each(raw) for each in self.bins)]
        return torch.cat([values, *others], 1) if others else values

    def feature_axes(self) -> dict[str, tuple[str, ...]]:
        """Which of its buffers have a number for each raw column."""
        return dict.fromkeys(("rate", "gain", "shift"), ("raw",))


def _squash(values: NDArray[np.float64], scale: float | NDArray[np.float64]) -> NDArray[np.float64]:
    return np.copysign(np.log1p(np.abs(values) / scale), values)


def fit_column(ordered: NDArray[np.float64]) -> tuple[float, float, float]:
    """Return the rate, gain and shift that bring a column's sorted values near to a standard normal."""
    if not len(ordered):
        return 1.0, 1.0, 0.0
    if ordered[0] == ordered[-1]:
        scale = max(abs(float(ordered[0])), 1.0)
        return 1 / scale, 1.0, -float(_squash(ordered[:1], scale)[0])
    # The floor keeps the rate within float32.
    typical = max(float(np.median(np.abs(ordered[ordered != 0]))), 1e-20)
    scales = typical * 2.0 ** np.arange(6, -9, -1)
    # The largest scale whose normal probability plot is nearly the straightest. Likelihood would not do:
    # with many zeros in the column, it grows without bound as the scale shrinks.
    levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    normal = torch.special.ndtri(torch.from_numpy(levels)).numpy()
    plots = _squash(ordered[(levels * len(ordered)).astype(np.int64)], scales[:, None])
    plots -= plots.mean(axis=1, keepdims=True)
    straightness = (plots * normal).mean(axis=1) / np.maximum(plots.std(axis=1), 1e-30)
    scale = float(scales[np.argmax(straightness >= straightness.max() * _STRAIGHT_ENOUGH)])
    values = _squash(ordered, scale)
    mean = float(values.mean())
    # In a column that is nearly all zeros, the other values lie many deviations out. Keep them inside the clamp.
    reach = float(np.quantile(np.abs(np.unique(values) - mean), 0.99))
    spread = max(float(values.std()), 2 * reach / LIMIT, 1e-30)
    return 1 / scale, 1 / spread, -mean / spread
