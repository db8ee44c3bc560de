"""Scores batches, and measures a model over all workers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.data import Batch, Schema
from oarlock.data.datasets.base import Dataset
from oarlock.errors import ConfigError
from oarlock.jobs import devices
from oarlock.metrics.binary import AUC, Calibration, GroupedAUC, LogLoss
from oarlock.metrics.curves import Curves
from oarlock.metrics.unknown_ids import UnknownIds
from oarlock.parallel import inputs
from oarlock.runtime import comm


def logits_of(model: torch.nn.Module, batch: Batch, schema: Schema) -> torch.Tensor:
    """The model's output in the shape of the labels. A user's module may have more or fewer dimensions of size 1."""
    output = model(batch)
    shape = label_shape(batch, schema)
    if isinstance(output, torch.Tensor):
        if output.shape == shape:
            return output
        if [size for size in output.shape if size != 1] == [size for size in shape if size != 1]:
            return output.reshape(shape)
    found = f"shape {list(output.shape)}" if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
    raise ConfigError(
        f"{type(model).__name__}.forward must return a logit for each row and label, here of shape {list(shape)}; "
        f"it returned {found}"
    )


def probabilities(model: torch.nn.Module, batch: Batch, schema: Schema) -> NDArray[np.float64]:
    """The scores of a model in `eval()` mode. In float32 every logit above 17 would give exactly 1, and tie."""
    with torch.no_grad():
        return logits_of(model, batch.to(devices.of(model)), schema).double().sigmoid().cpu().numpy()


def measure(model: torch.nn.Module, data: Dataset, curves: Sequence[Curves] = ()) -> dict[str, Any]:
    """`rows`, `auc`, `logloss`, `calibration`, `unknown_ids` and with groups `grouped_auc`. Every worker must call it.

    What is undefined is None. Several labels give their means, and each one's own figures under `labels`.
    `curves`, one for each label, are fed the same rows.
    """
    schema = data.schema
    rows = 0
    names = schema.label_names
    meters = [_Meters(grouped=schema.group is not None) for _ in names]
    unknown = UnknownIds(model, schema.slot_names)
    was_training = model.training
    model.eval()
    inputs.follow(model, data)
    for batch in data:
        assert batch.label is not None
        scores = probabilities(model, batch, schema).reshape(len(batch), len(names))
        labels = batch.label.reshape(len(batch), len(names))
        rows += len(batch)
        unknown.update(batch.sparse)
        for index, meter in enumerate(meters):
            meter.update(scores[:, index], labels[:, index], batch)
        for index, curve in enumerate(curves):
            curve.update(scores[:, index], labels[:, index], batch.weight)
    model.train(was_training)
    each = [meter.compute() for meter in meters]
    result: dict[str, Any] = {"rows": sum(comm.all_gather_json(rows, "the count of scored rows"))}
    for key in each[0]:
        values = [value for figures in each if (value := figures[key]) is not None]
        result[key] = sum(values) / len(values) if values else None
    result["unknown_ids"] = unknown.compute()
    return result | {"labels": dict(zip(names, each, strict=True))} if schema.has_label_list else result


class _Meters:
    """The metrics of one label."""

    def __init__(self, *, grouped: bool) -> None:
        self._plain: dict[str, AUC | LogLoss | Calibration]
        self._plain = {"auc": AUC(), "logloss": LogLoss(), "calibration": Calibration()}
        self._grouped = GroupedAUC() if grouped else None

    def update(self, scores: NDArray[np.float64], labels: torch.Tensor, batch: Batch) -> None:
        for meter in self._plain.values():
            meter.update(scores, labels, batch.weight)
        if self._grouped is not None and batch.group is not None:
            has_group = batch.group != 0  # Rows whose group is empty have nothing in common.
            weight = has_group if batch.weight is None else has_group * batch.weight
            self._grouped.update(scores, labels, weight, group=batch.group)

    def compute(self) -> dict[str, float | None]:
        values = {key: meter.compute() for key, meter in self._plain.items()}
        if self._grouped is not None:
            values["grouped_auc"] = self._grouped.compute()
        return {key: None if math.isnan(value) else value for key, value in values.items()}


def label_shape(batch: Batch, schema: Schema) -> tuple[int, ...]:
    if schema.has_label_list and schema.label_names:
        return len(batch), len(schema.label_names)
    return (len(batch),)
