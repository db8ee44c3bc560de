"""The kinds of task: a probability, a number, and the best ids of a catalogue."""

import dataclasses
import math
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from oarlock.metrics.binary import AUC, Calibration, GroupedAUC, LogLoss
from oarlock.runtime import comm

Floats = NDArray[np.float64]
Figures = dict[str, Any]

CUTOFF = 10


class Meter(Protocol):
    """One task's metrics, over the rows of all workers. What is undefined is NaN."""

    def update(self, predictions: NDArray[Any], labels: NDArray[Any], weight: Floats, group: Tensor | None) -> None: ...

    def compute(self) -> dict[str, float]: ...


@dataclasses.dataclass(frozen=True)
class Task:
    """Something to predict.

    Attributes:
        name: Its label's.
        weight: Its part in the loss.
        where: The binary label that must be 1 for a row to count.
        headline: The metric by which a feature's worth is judged.
    """

    name: str
    weight: float = 1.0
    where: str | None = None
    headline: ClassVar[str]

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each row's loss."""
        raise NotImplementedError

    def predictions(self, outputs: Tensor) -> Tensor:
        """What users get for the model's float64 outputs."""
        raise NotImplementedError

    def meter(self, *, grouped: bool) -> Meter:
        raise NotImplementedError

    def error(self, figures: Figures) -> float | None:
        """What early stopping wants to be small."""
        raise NotImplementedError

    def worth(self, whole: Figures, without: Figures) -> float | None:
        """How much worse the headline metric is without a feature."""
        if whole[self.headline] is None or without[self.headline] is None:
            return None
        return float(whole[self.headline] - without[self.headline])


class Binary(Task):
    headline = "auc"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def meter(self, *, grouped: bool) -> Meter:
        return _BinaryMeter(grouped)

    def error(self, figures: Figures) -> float | None:
        return figures["logloss"]  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """The model learns `(label - mean) / spread`, so that neither rates nor weights depend on the label's unit."""

    mean: float = 0.0
    spread: float = 1.0
    headline = "rmse"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - (labels - self.mean) / self.spread).square()

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs * self.spread + self.mean

    def meter(self, *, grouped: bool) -> Meter:
        return _RegressionMeter()

    def error(self, figures: Figures) -> float | None:
        return None if figures["rmse"] is None else float(figures["rmse"]) ** 2

    def worth(self, whole: Figures, without: Figures) -> float | None:
        return super().worth(without, whole)


class Retrieval(Task):
    """Its loss and its search need the catalogue, so the model has them. A prediction is the best items' places."""

    headline = f"recall@{CUTOFF}"

    def meter(self, *, grouped: bool) -> Meter:
        return _RetrievalMeter()

    def error(self, figures: Figures) -> float | None:
        gain = figures[f"ndcg@{CUTOFF}"]
        return None if gain is None else 1 / max(float(gain), 1e-9)


class _BinaryMeter:
    def __init__(self, grouped: bool) -> None:
        self._plain: dict[str, AUC | LogLoss | Calibration]
        self._plain = {"auc": AUC(), "logloss": LogLoss(), "calibration": Calibration()}
        self._grouped = GroupedAUC() if grouped else None

    def update(self, predictions: Floats, labels: Floats, weight: Floats, group: Tensor | None) -> None:
        for meter in self._plain.values():
            meter.update(predictions, labels, weight)
        if self._grouped is not None and group is not None:
            # Rows whose group is empty have nothing in common.
            self._grouped.update(predictions, labels, weight * (group != 0).numpy(), group=group)

    def compute(self) -> dict[str, float]:
        values = {key: meter.compute() for key, meter in self._plain.items()}
        return values if self._grouped is None else values | {"grouped_auc": self._grouped.compute()}


class _Means:
    """The weighted means of two figures."""

    def __init__(self) -> None:
        self._sums = np.zeros(3)

    def _add(self, first: Floats, second: Floats, weight: Floats) -> None:
        self._sums += [first @ weight, second @ weight, weight.sum()]

    def _means(self) -> list[float]:
        *sums, mass = np.sum(comm.all_gather_arrays(self._sums, "a task's metrics"), axis=0).tolist()
        return [total / mass if mass else math.nan for total in sums]


class _RegressionMeter(_Means):
    def update(self, predictions: Floats, labels: Floats, weight: Floats, group: Tensor | None) -> None:
        errors = predictions - labels
        self._add(errors**2, np.abs(errors), weight)

    def compute(self) -> dict[str, float]:
        squared, absolute = self._means()
        return {"rmse": math.sqrt(squared), "mae": absolute}


class _RetrievalMeter(_Means):
    def update(self, predictions: NDArray[Any], labels: NDArray[Any], weight: Floats, group: Tensor | None) -> None:
        hits = (predictions == labels[:, None]) & (predictions >= 0)
        self._add(hits.sum(1), hits @ (1 / np.log2(np.arange(hits.shape[1]) + 2)), weight)

    def compute(self) -> dict[str, float]:
        recall, gain = self._means()
        return {f"recall@{CUTOFF}": recall, f"ndcg@{CUTOFF}": gain}
