"""Counts the ids that a model has no row for, and looks for the cause when there are too many."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.data import Slots
from oarlock.nn.embedding import tables_of
from oarlock.runtime import comm

Shares = dict[str, float | None]

# A share is suspect if this part of the ids that validation would have known are unknown, and if it has risen by this.
_LOST = 0.25
_RISE = 0.05
# Fewer unknown ids than this may be chance, unless a cause is found.
_FEW = 20
_CASES = {"lower case": str.lower, "upper case": str.upper, "title case": str.title, "sentence case": str.capitalize}
_SEPARATORS = ("|", ",", ";", " ", "\t", "^", "/", ":", "#", "\x01", "\x02")
_QUOTES = "\"' "


def known(model: torch.nn.Module, ids: torch.Tensor) -> NDArray[np.bool_]:
    """Which of these ids have a row in one of the model's tables."""
    distinct, places = np.unique(ids.numpy().view(np.uint64), return_inverse=True)
    found = np.zeros(len(distinct), np.bool_)
    for table in tables_of(model).values():
        found[distinct.searchsorted(table._backing.table.read(distinct, ["ids"])["ids"])] = True
        if table.padding_id is not None:
            found |= distinct == np.uint64(table.padding_id)
    return found[places]


class UnknownIds:
    """For each slot, the ids that have been seen, and how many of them the model has no row for."""

    def __init__(self, model: torch.nn.Module, slots: Sequence[str]) -> None:
        self._model = model
        self._slots = slots if tables_of(model) else ()
        self.counts = np.zeros((2, len(self._slots)), np.int64)

    def update(self, sparse: Slots) -> None:
        self.counts += self.count(sparse)

    def count(self, sparse: Slots) -> NDArray[np.int64]:
        """What `update` adds: `[2, slots]`, the ids and the unknown ones."""
        if not self._slots:
            return np.zeros_like(self.counts)
        lengths = sparse.offsets.diff().numpy()
        slot_of_id = np.repeat(np.arange(len(lengths)) % len(self._slots), lengths)
        unknown = slot_of_id[~known(self._model, sparse.ids)]
        return np.array([np.bincount(slots, minlength=len(self._slots)) for slots in (slot_of_id, unknown)])

    def compute(self) -> Shares:
        """Each slot's unknown share over all workers, or None if it had no ids. Every worker calls this."""
        counts = comm.all_gather_arrays(self.counts.ravel(), "the count of unknown ids")
        seen, unknown = np.sum(counts, axis=0).reshape(2, -1).tolist()
        return {
            slot: lost / count if count else None for slot, lost, count in zip(self._slots, unknown, seen, strict=True)
        }


class Sample(NamedTuple):
    """Some of a slot's cells as text, and a way to hash any cells as the dataset hashes those."""

    cells: list[str]
    hash: Callable[[list[str]], torch.Tensor]


def warnings(
    model: torch.nn.Module,
    shares: Shares,
    usual: Mapping[str, float | None],
    rows: int,
    sample: Callable[[str], Sample | None],
) -> list[str]:
    """A line for each slot whose share is far above `usual`, its share in validation."""
    lines = []
    for slot, share in shares.items():
        baseline = usual.get(slot)
        if share is None or share - (baseline or 0) <= max(_LOST * (1 - (baseline or 0)), _RISE):
            continue
        text = sample(slot)
        cause = _proven_cause(model, text) if text else None
        # Without a validation share to go by, many unknown ids may be usual.
        if cause is None and share * rows >= _FEW and (baseline is not None or share == 1):
            cause = _likely_cause(text)
        if cause is not None:
            against = "" if baseline is None else f", against {baseline:.0%} in validation"
            lines.append(
                f"{share:.0%} of the ids in {slot} are unknown to the model{against}, and add nothing. {cause}"
            )
    return lines


def _proven_cause(model: torch.nn.Module, sample: Sample) -> str | None:
    """Undo each usual mistake in turn, and see whether the model knows the result."""

    def known_share(cells: list[str]) -> float:
        ids = sample.hash(cells)
        return float(known(model, ids).mean()) if len(ids) else 0.0

    before = known_share(sample.cells)
    results = [(known_share(cells), advice) for cells, advice in _repairs(sample.cells)]
    after, advice = max(results, key=lambda result: result[0])
    return advice if after - before > _LOST * (1 - before) else None


def _repairs(cells: list[str]) -> Iterator[tuple[list[str], str]]:
    for name, change in _CASES.items():
        yield list(map(change, cells)), f"Their letter case differs from the training data's: it knows them in {name}."
    for separator in _SEPARATORS:
        if lists := [cell for cell in cells if separator in cell]:
            items = [item.strip(_QUOTES) for cell in cells for item in cell.strip("[](){}").split(separator)]
            cause = f"A list such as {lists[0][:60]!r} is read as one id: it knows the parts between {separator!r}."
            yield items, f"{cause} Write lists as in the training data, or train with that data.list_separator."
    bare = [cell.strip("[](){}" + _QUOTES) for cell in cells]
    yield bare, "They are written within quotes or brackets, as a list or a string: it knows them without."


def _likely_cause(sample: Sample | None) -> str:
    """What cannot be undone, such as the loss of mixed case, can only be suspected."""
    text = "".join(sample.cells) if sample else ""
    suspects = ["new ids", "another column's ids"]
    if text.islower() or text.isupper():
        suspects.insert(1, f"a change of letter case (all are in {'lower' if text.islower() else 'upper'} case)")
    if re.fullmatch(r"[\d\s.:/eE+-]+", text) and not text.isdigit():
        suspects.insert(0, "numbers or dates that a tool has written anew, as 1.5 for 1.50 (in pandas, use dtype=str)")
    if re.search(r"\w[|;,]\s*\w", text):
        suspects.insert(0, "a list read as one id (see data.list_separator)")
    return f"Likely causes: {', '.join(suspects)}."
