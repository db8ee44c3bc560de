"""What `model.name = "auto"` stands for: a model, its regularisation and its schedule, chosen from the data."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data import Batch
from oarlock.jobs.config import Job
from oarlock.models.bins import Buckets

# Beyond this, one or two epochs are enough. They overfit little, and speed counts for more.
MANY_ROWS = 4_000_000
_USUAL_PIECES = 32
_LEAST_PIECES = 4
_PIECES_IN_ALL = 1024
_BUCKETS = 128
_MOST_BUCKETED = 8
_MOST_PENALTY = 0.02
# Ids count as rare if more than this share of rows has one that occurs nowhere else in the sample.
_RARE_SHARE = 0.02
# Batch norm's statistics are noisy in smaller batches.
_LEAST_BATCH = 128
_LEAST_STEPS_AN_EPOCH = 16


class _Recipe(NamedTuple):
    """A prior is 1 over the variance that a weight is expected to have. Divided by the rows, it is an L2 penalty."""

    model: str
    reason: str
    table_prior: float
    dense_prior: float
    table_rate: float
    pieces: int


_FOR_RARE_IDS = _Recipe(
    "wide_deep", "many ids are rare, and a linear part learns those best", 35, 8, 0.03, _USUAL_PIECES
)
_FOR_COMMON_IDS = _Recipe("dnn", "few ids are rare", 1, 3, 0.1, 64)


class Choice(NamedTuple):
    """Dotted keys, for the job to take where it has none of its own, and a sentence that says why."""

    keys: dict[str, Any]
    reason: str


def choose(job: Job, rows: int | None, sample: Batch) -> Choice:
    """`rows` is None if they are many."""
    keys: dict[str, Any] = {"model.name": "dnn", "model.init": "base_rate"}
    if rows is None:
        keys |= _for_numbers(job, sample, _USUAL_PIECES)
        return Choice(keys, "The model is dnn, with no regularisation, as the rows are many.")
    recipe = _FOR_RARE_IDS if _has_rare_ids(sample) else _FOR_COMMON_IDS
    keys |= _for_numbers(job, sample, recipe.pieces)
    keys |= {"model.name": recipe.model, "model.hidden": [128, 64], "model.dropout": 0.2}
    # In a file that is sorted by a feature, a batch's rows share its value, and batch norm would take that away.
    # A linear part makes up for it.
    keys["model.batch_norm"] = recipe.model == "wide_deep" or bool(job.data.shuffle)
    if job.train.optimizer_name == "adam":
        keys |= {"train.lr": 0.002, "train.weight_decay": _penalty(recipe.dense_prior, rows)}
    if job.train.epochs is None:
        keys |= {"train.patience": 3, "train.lr_decay": 0.5}
    if job.can_average:
        keys["train.average_steps"] = 128
    if job.table.optimizer == "row_adagrad" and len(sample.sparse.names):
        keys |= {"table.l2": _penalty(recipe.table_prior, rows), "table.lr": recipe.table_rate}
    return Choice(keys, f"The model is {recipe.model}, as {recipe.reason}. It is regularised for {rows:,} rows.")


def least_batch(rows: int) -> int:
    """A power of two that is large enough for batch norm, unless that would leave too few steps in an epoch."""
    return min(_LEAST_BATCH, 1 << (rows // _LEAST_STEPS_AN_EPOCH).bit_length() >> 1)


def _penalty(prior: float, rows: int) -> float:
    return float(f"{min(prior / rows, _MOST_PENALTY):.2g}")


def _has_rare_ids(sample: Batch) -> bool:
    _, counts = np.unique(sample.sparse.ids.numpy(), return_counts=True)
    return bool(np.count_nonzero(counts == 1) > _RARE_SHARE * len(sample))


def _for_numbers(job: Job, sample: Batch, most_pieces: int) -> dict[str, Any]:
    schema = job.to_schema()
    if not schema.dense_width:
        return {}
    pieces = min(_PIECES_IN_ALL // schema.dense_width, most_pieces)
    if pieces < _LEAST_PIECES:  # So many numbers are mostly the elements of vectors, which need no curves.
        return {}
    assert sample.label is not None
    labels = sample.label.reshape(len(sample), -1).double().numpy().T
    starts = np.cumsum([0, *schema.dense_widths.values()])
    roughness = {
        name: max(_roughness(sample.dense[:, start].numpy(), label) for label in labels)
        for (name, width), start in zip(schema.dense_widths.items(), starts, strict=False)
        if width == 1 and job.feature(name).buckets is None
    }
    roughest = sorted(roughness, key=roughness.__getitem__, reverse=True)[:_MOST_BUCKETED]
    bucketed = [name for name in roughness if name in roughest and roughness[name] > 1]
    return {"model.pieces": pieces} | {f"features.{name}": {"buckets": _BUCKETS} for name in bucketed}


def _roughness(values: NDArray[np.float32], labels: NDArray[np.float64]) -> float:
    """Above 1 if the labels of neighbouring buckets differ by clearly more than chance would make them.

    Such a number acts like an id. Buckets for any other would only give noise more to fit.
    """
    known = ~(np.isnan(values) | np.isnan(labels))
    edges = Buckets.edges(values[known], _BUCKETS)
    if len(edges) < 4 or not (variance := labels[known].var()):
        return 0.0
    buckets = np.searchsorted(edges[1:-1], values[known], "right")
    counts = np.bincount(buckets)
    means = np.bincount(buckets, labels[known]) / counts
    # By chance alone each of these is 1 on average, and their mean has a variance of 3 over their number.
    squares = np.diff(means) ** 2 / (variance * (1 / counts[1:] + 1 / counts[:-1]))
    return float(squares.mean() / (1 + max(4 * np.sqrt(3 / len(squares)), 1)))
