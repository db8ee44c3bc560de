"""Scores batches, and measures a model over all workers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock import comm
from oarlock.data import Batch, Schema
from oarlock.fleet.metrics import AUC, LogLoss
from oarlock.jobs.curves import Curves


def probabilities(model: torch.nn.Module, batch: Batch) -> NDArray[np.float64]:
    """The scores of a model in `eval()` mode. In float32 every logit above 17 would give exactly 1, and tie."""
    with torch.no_grad():
        logits: torch.Tensor = model(batch)
    return logits.double().sigmoid().numpy()


def measure(
    model: torch.nn.Module, data: Iterable[Batch], schema: Schema, curves: Sequence[Curves] = ()
) -> dict[str, Any]:
    """`rows`, `auc` and `logloss`, with None for what is undefined. Every worker must call it.

    Several labels give their means, and each one's own figures under `labels`. `curves`, one for each label,
    are fed the same rows.
    """
    names = schema.label_names
    meters: list[dict[str, AUC | LogLoss]] = [{"auc": AUC(), "logloss": LogLoss()} for _ in names]
    rows = 0
    was_training = model.training
    model.eval()
    for batch in data:
        assert batch.label is not None
        scores = probabilities(model, batch).reshape(len(batch), len(names))
        labels = batch.label.reshape(len(batch), len(names))
        rows += len(batch)
        for index, pair in enumerate(meters):
            for meter in pair.values():
                meter.update(scores[:, index], labels[:, index], batch.weight)
        for index, curve in enumerate(curves):
            curve.update(scores[:, index], labels[:, index], batch.weight)
    model.train(was_training)
    each = [{key: _defined(meter.compute()) for key, meter in pair.items()} for pair in meters]
    result: dict[str, Any] = {"rows": sum(comm.all_gather_json(rows, "the count of scored rows"))}
    for key in ("auc", "logloss"):
        values = [value for figures in each if (value := figures[key]) is not None]
        result[key] = sum(values) / len(values) if values else None
    return result | {"labels": dict(zip(names, each, strict=True))} if schema.many_labels else result


def _defined(value: float) -> float | None:
    return None if math.isnan(value) else value
