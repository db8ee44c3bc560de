import math
import tracemalloc

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from oarlock import ConfigError, NonFiniteError
from oarlock.metrics import binary
from oarlock.metrics.binary import AUC, LogLoss


def stream(metric, *columns, size=4096):
    for start in range(0, len(columns[0]), size):
        metric.update(*(column[start : start + size] for column in columns))
    return metric.compute()


@pytest.mark.parametrize("weighted", [False, True])
def test_small_inputs_are_exact(weighted):
    rng = np.random.default_rng(0)
    chance = rng.random(5000).round(2)
    labels = (rng.random(5000) < 0.2 + chance / 2).astype(np.float32)
    weight = rng.exponential(size=5000) if weighted else None
    columns = [torch.from_numpy(column) for column in (chance, labels, weight) if column is not None]
    assert stream(AUC(), *columns) == pytest.approx(roc_auc_score(labels, chance, sample_weight=weight), abs=1e-12)
    assert stream(LogLoss(), *columns) == pytest.approx(log_loss(labels, chance, sample_weight=weight), abs=1e-12)


SHAPES = {
    "crowded": lambda signal: 0.001 + signal * 1e-12,
    "half tied": lambda signal: np.maximum(signal, 0.1),
    "drifting": lambda signal: signal * np.geomspace(1, 1e-9, len(signal)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_auc_stays_accurate_once_scores_are_merged(shape):
    rng = np.random.default_rng(1)
    labels = rng.random(1_300_000) < 0.02
    scores = SHAPES[shape](rng.normal(size=len(labels)) + labels)
    assert stream(AUC(), scores, labels) == pytest.approx(roc_auc_score(labels, scores), abs=1e-5)


def test_auc_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(binary, "_BINS", 1 << 10)
    monkeypatch.setattr(binary, "_BUFFER_ROWS", 1 << 13)
    rng = np.random.default_rng(2)
    labels = rng.random(1_000_000) < 0.3
    scores = rng.normal(size=len(labels)) + labels
    tracemalloc.start()
    try:
        auc = stream(AUC(), scores, labels)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < scores.nbytes / 4
    assert auc == pytest.approx(roc_auc_score(labels, scores), abs=1e-4)


def test_auc_needs_both_classes_and_can_be_reset():
    auc = AUC()
    assert math.isnan(auc.compute())
    auc.update([], [])
    auc.update([0.2, 0.9], [1, 1])
    assert math.isnan(auc.compute())
    auc.update([0.5], [0])
    assert auc.compute() == 0.5
    auc.reset()
    auc.update([0.2, 0.9], [0, 1])
    assert auc.compute() == 1


@pytest.mark.parametrize(
    ("metric", "arguments", "error", "words"),
    [
        (AUC, ([0.1, 0.2], [1]), ConfigError, "2 scores and 1 labels"),
        (AUC, ([0.1], [-1]), ConfigError, "outside 0 to 1"),
        (AUC, ([0.1], [1], [-2]), ConfigError, "negative"),
        (AUC, ([math.nan], [1]), NonFiniteError, "NaN"),
        (LogLoss, ([2.5], [1]), ConfigError, "sigmoid"),
    ],
)
def test_wrong_rows_are_refused(metric, arguments, error, words):
    with pytest.raises(error, match=words):
        metric().update(*arguments)
