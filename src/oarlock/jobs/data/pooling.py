"""Chooses between summing and averaging the ids of a slot, for a job that does not say.

A sum of 50 ids moves the logit 50 times as fast as one id does, and in a factorization machine forms 1,225 pairs. That
suits the words of a text, each of which is evidence. With a history that says little, it drowns the other features.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from oarlock.data import Batch, Slots
from oarlock.models.registry import BUILT_IN

_LONG_LIST = 4
_LEAST_CORRELATION = 0.1


def choose(model: str, sample: Batch) -> Literal["sum", "mean"]:
    """The pooling for a model of this name, from a sample of its training rows."""
    if model not in BUILT_IN or not BUILT_IN[model].additive:  # A network learns how much of a slot to use.
        return "sum"
    sparse = sample.sparse
    # In libsvm and libffm, and in a lone slot, the ids are all of a row's features.
    if sparse.weights is not None or len(sparse.names) + sample.dense.shape[1] < 2:
        return "sum"
    lengths = sparse.lengths.numpy()
    usual_lengths = lengths.sum(0) / np.maximum((lengths > 0).sum(0), 1)
    long = [name for name, length in zip(sparse.names, usual_lengths, strict=True) if length > _LONG_LIST]
    if not long:
        return "sum"
    assert sample.label is not None
    labels = sample.label.reshape(len(sample), -1).nan_to_num(0.0).numpy().T
    if model != "fm" and any(_sum_predicts(sparse[name], label) for name in long for label in labels):
        return "sum"
    return "mean"


def _sum_predicts(slot: Slots, labels: NDArray[np.float32]) -> bool:
    """Whether the click rates of the ids in half of the lists, added up, predict the labels of the other half."""
    _, ids = np.unique(slot.ids.numpy(), return_inverse=True)
    rows = np.repeat(np.arange(len(slot)), slot.lengths.numpy())
    # Rows with the same list, such as one user's, stay on one side.
    _, lists = np.unique(np.bincount(rows, np.sqrt(ids + 2), len(slot)), return_inverse=True)
    fitting = lists % 2 == 0
    residuals = labels - labels.mean()
    rates = np.bincount(ids, (residuals * fitting)[rows]) / (np.bincount(ids, fitting[rows]) + 10)
    scores = np.bincount(rows, rates[ids], len(slot))[~fitting]
    if len(scores) < 2 or not scores.std() or not residuals[~fitting].std():
        return False
    chance = 3 / np.sqrt(len(np.unique(lists[~fitting])))
    return bool(np.corrcoef(scores, residuals[~fitting])[0, 1] > max(_LEAST_CORRELATION, chance))
