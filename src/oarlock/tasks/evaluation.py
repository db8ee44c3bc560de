"""Measures a model over all workers."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.data import Batch, InMemoryDataset
from oarlock.data.datasets.base import Dataset
from oarlock.errors import ConfigError
from oarlock.metrics.curves import Curves
from oarlock.metrics.unknown_ids import UnknownIds
from oarlock.models.retrieval.base import Retriever
from oarlock.parallel import inputs
from oarlock.runtime import comm
from oarlock.tasks.kinds import CUTOFF, Figures, Task
from oarlock.tasks.objective import Objective

MOST_SEGMENTS = 1000


class _Judged(NamedTuple):
    """One task's part of a batch."""

    task: Task
    predictions: NDArray[Any]
    labels: NDArray[Any]
    weights: NDArray[np.float64]


def measure(
    model: torch.nn.Module,
    objective: Objective,
    data: Dataset,
    curves: Mapping[str, Curves] | None = None,
    by: str | None = None,
) -> Figures:
    """`rows`, the tasks' metrics and `unknown_ids`. What is undefined is None. Every worker must call it.

    Several labels give their means, and each one's own figures under `labels`.

    Args:
        curves: For some of the binary labels. They are fed the same rows.
        by: A kept column. The result then has `by`, with the figures for each of its values. For one process only.
    """
    whole = _Tally(objective, grouped=data.schema.group is not None)
    segments: dict[str, _Tally] = {}
    unknown = UnknownIds(model, data.schema.slot_names)
    was_training = model.training
    model.eval()
    inputs.follow(model, data)
    for batch in data:
        judged = list(_judge(model, objective, batch))
        whole.update(judged, batch, np.arange(len(batch)))
        unknown.update(batch.sparse)
        for each in judged:
            if curves and each.task.name in curves:
                curves[each.task.name].update(each.predictions, each.labels, each.weights)
        for value, rows in _segments(batch, by):
            if value not in segments:
                segments[value] = _Tally(objective, grouped=data.schema.group is not None)
            if len(segments) > MOST_SEGMENTS:
                raise ConfigError(f"--by {by}: it has over {MOST_SEGMENTS:,} values; give a column with fewer")
            segments[value].update(judged, batch, rows)
    model.train(was_training)
    result = whole.compute() | {"unknown_ids": unknown.compute()}
    return result | {"by": {value: segments[value].compute() for value in sorted(segments)}} if by else result


def add_importance(model: torch.nn.Module, objective: Objective, data: InMemoryDataset, scores: Figures) -> None:
    """Give each task's figures `importance`: how much its headline metric loses when a feature is shuffled."""
    unread = {objective.retrieval.name} if objective.retrieval else set()
    worths: dict[str, dict[str, float | None]] = {task.name: {} for task in objective.tasks}
    for feature in data.schema.feature_names:
        if feature not in unread:
            data.slots_shuffle([feature])
            without = measure(model, objective, data)
            for task in objective.tasks:
                worths[task.name][feature] = task.worth(_own(scores, task), _own(without, task))
    data.slots_shuffle([])
    for task in objective.tasks:
        ranked = sorted(worths[task.name].items(), key=lambda pair: -(pair[1] or 0))
        _own(scores, task)["importance"] = dict(ranked)


def _own(scores: Figures, task: Task) -> Figures:
    return scores["labels"][task.name] if "labels" in scores else scores


def _judge(model: torch.nn.Module, objective: Objective, batch: Batch) -> Iterator[_Judged]:
    def weights(task: Task) -> NDArray[np.float64]:
        return objective.row_weights(batch, task).double().numpy()

    output = objective.run(model, batch)
    if objective.valued:
        values = objective.values(model, batch, output).reshape(len(batch), len(objective.valued))
        for task, column in zip(objective.valued, values.T, strict=True):
            yield _Judged(task, column, objective.labels(batch, task.name).nan_to_num(0.0).numpy(), weights(task))
    if objective.retrieval is not None:
        task = objective.retrieval
        assert isinstance(model, Retriever)
        target = batch.sparse[task.name]
        places = np.full(len(batch), -1)
        places[torch.repeat_interleave(target.lengths).numpy()] = model.catalogue.places(target.ids).cpu().numpy()
        yield _Judged(task, model.best(batch, output.queries, CUTOFF).cpu().numpy(), places, weights(task))


def _segments(batch: Batch, column: str | None) -> Iterator[tuple[str, NDArray[np.int64]]]:
    if column is not None and len(batch):
        values, numbers = np.unique(batch[column], return_inverse=True)
        order = np.argsort(numbers, kind="stable")
        yield from zip(values.tolist(), np.split(order, np.bincount(numbers).cumsum()[:-1]), strict=True)


class _Tally:
    """The metrics of every task, on some rows."""

    def __init__(self, objective: Objective, *, grouped: bool) -> None:
        self._meters = {task.name: task.meter(grouped=grouped) for task in objective.tasks}
        self._lists_labels = len(objective.tasks) > 1 or (objective.schema.has_label_list and bool(objective.valued))
        self._rows = 0
        self._counted = dict.fromkeys(self._meters, 0)

    def update(self, judged: list[_Judged], batch: Batch, rows: NDArray[np.int64]) -> None:
        self._rows += len(rows)
        for task, predictions, labels, weights in judged:
            own = rows[weights[rows] > 0]
            self._counted[task.name] += len(own)
            group = None if batch.group is None else batch.group[own]
            self._meters[task.name].update(predictions[own], labels[own], weights[own], group)

    def compute(self) -> Figures:
        counts = comm.all_gather_json([self._rows, *self._counted.values()], "the count of scored rows")
        rows, *counted = np.sum(counts, axis=0).tolist()
        each = {
            name: {key: None if math.isnan(value) else value for key, value in meter.compute().items()}
            for name, meter in self._meters.items()
        }
        result: Figures = {"rows": rows}
        for key in dict.fromkeys(key for figures in each.values() for key in figures):
            values = [value for figures in each.values() if (value := figures.get(key)) is not None]
            result[key] = sum(values) / len(values) if values else None
        if self._lists_labels:
            result["labels"] = {name: {"rows": own} | each[name] for name, own in zip(each, counted, strict=True)}
        return result
