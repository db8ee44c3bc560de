"""Finds the lists that hold earlier items, and the columns that describe an item, for a job that does not say."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data import Batch, QueueDataset, Schema, Slots
from oarlock.data.datasets.base import Dataset
from oarlock.errors import ConfigError
from oarlock.jobs.config import Job

_ROWS = 16_384
# A list is taken for a history if this share of its ids are items, and this share of the items are in it.
_LEAST_OVERLAP = 0.2
_LEAST_REPEATS = 20
_MATCHED_IDS = 3


def choose_shared(job: Job, train: Dataset) -> list[list[str]] | None:
    """The value of `data.shared` that gives each history the rows of its items."""
    schema = train.schema
    options = job.data.model_dump(include={"pipe_command", "pipe_folder", "max_bad_rows"})
    in_one_space = schema.replace(shared=[schema.slot_names])
    sparse = QueueDataset(job.data.train, in_one_space, format=train.format, **options).sample(_ROWS).sparse
    lists = [name for name in job.model.history or _lists(sparse) if name != job.target]
    items = [job.target] if job.target else [name for name in sparse.names if name not in lists]
    overlaps = {(item, name): _overlap(sparse[item], sparse[name]) for item, name in itertools.product(items, lists)}
    ranked = sorted(overlaps, key=overlaps.__getitem__, reverse=True)
    item_of: dict[str, str] = {}
    for item, name in ranked:
        is_needed = job.model.history or (job.model.built_in.needs_history and not item_of)
        if overlaps[item, name] >= _LEAST_OVERLAP or (is_needed and overlaps[item, name]):
            item_of.setdefault(name, item)
    groups = [[item, *(name for name in lists if item_of.get(name) == item)] for item in items]
    return [group for group in groups if len(group) > 1] or None


def settle(job: Job, train: Dataset, sample: Batch) -> None:
    """Fill in `history`, `item_features` and `all_positions`, where the model has a use for them."""
    model = job.model
    schema = train.schema
    if model.history is None:
        space_of = dict(zip(schema.slot_names, schema.hash_spaces, strict=True))
        lists = _lists(sample.sparse)
        if job.target:
            found = [name for name in space_of if name != job.target and space_of[name] == space_of[job.target]]
        else:
            found = [
                name for name in lists if any(space_of[other] == space_of[name] for other in space_of.keys() - lists)
            ]
        model.history = sorted(found, key=lambda name: -len(sample.sparse[name].ids))
    if model.built_in.needs_history and not model.history:
        raise ConfigError(
            f"{model.name} needs a column that lists earlier items, and none was found. Name it and the item's own "
            'column, as in data.shared = [["item", "history"]], and see that data.list_separator divides its cells'
        )
    items_of(job)
    if job.target and model.item_features is None:
        model.item_features = _item_features(schema, sample, job.target, model.history)
    if job.target and model.built_in.needs_history and model.all_positions is None:
        rows = train.count_rows(100 * len(sample))
        model.all_positions = not _has_row_for_each_item(sample.sparse, model.history[0], job.target, rows)


def items_of(job: Job) -> dict[int, int]:
    """For the place of each history among the slots, the place of its item."""
    schema = job.to_schema()
    places = {name: place for place, name in enumerate(schema.slot_names)}
    histories = job.model.history or []
    found = {}
    for name in histories:
        items = [job.target] if job.target else [other for other in places if other not in histories]
        spaces = schema.hash_spaces
        item = next((places[item] for item in items if spaces[places[item]] == spaces[places[name]]), None)
        if item is None:
            example = f'[["{job.target or "item"}", "{name}"]]'
            raise ConfigError(f"the history {name!r} must have the same ids as its item: set data.shared = {example}")
        found[places[name]] = item
    return found


def _lists(sparse: Slots) -> list[str]:
    return [name for name, is_list in zip(sparse.names, (sparse.lengths > 1).any(0), strict=True) if is_list]


def _overlap(item: Slots, history: Slots) -> float:
    if not len(item.ids) or not len(history.ids):
        return 0.0
    return float(min(np.isin(item.ids, history.ids).mean(), np.isin(history.ids, item.ids).mean()))


def _item_features(schema: Schema, sample: Batch, target: str, histories: list[str]) -> list[str]:
    """The columns that the item all but decides, such as its category. In the query they would give it away."""
    slot = sample.sparse[target]
    rows = np.repeat(np.arange(len(sample)), slot.lengths.numpy())
    order = np.argsort(slot.ids.numpy(), kind="stable")
    repeats = np.flatnonzero(np.diff(slot.ids.numpy()[order]) == 0)
    if len(repeats) < _LEAST_REPEATS:
        return []
    left = rows[order[repeats]]
    right = rows[order[repeats + 1]]
    strangers = np.random.default_rng(0).permutation(right)
    dense = np.split(sample.dense.numpy().view(np.int32), np.cumsum(list(schema.dense_widths.values())), 1)
    columns: dict[str, NDArray[Any]] = dict(zip(schema.dense_widths, dense, strict=False))
    columns |= {name: _digests(sample.sparse[name])[:, None] for name in schema.slot_names}
    found = []
    for name, values in columns.items():
        changes, by_chance = ((values[left] != values[other]).any(1).sum() for other in (right, strangers))
        if name not in (target, *histories) and by_chance >= _LEAST_REPEATS and changes <= 0.1 * by_chance:
            found.append(name)
    return found


def _has_row_for_each_item(sparse: Slots, history: str, target: str, rows: int) -> bool:
    """Whether one row's history and item tend to be the history of another, as when each purchase is a row."""
    is_long = sparse[history].lengths.numpy() >= _MATCHED_IDS
    ends = _digests(sparse[history].last({history: _MATCHED_IDS}))[is_long]
    continued = _digests(sparse[history].last({history: _MATCHED_IDS - 1})) + _digests(sparse[target])
    return bool(len(ends) and np.isin(ends, continued).mean() > 0.4 * min(len(sparse) / rows, 1))


def _digests(slot: Slots) -> NDArray[np.int64]:
    """A number for each cell, which is the same for the same ids."""
    ids = slot.ids.numpy()
    sums = np.append(0, ((ids ^ ids >> 29) * (ids | 1) * 0x2545F4914F6CDD1D).cumsum())
    return np.asarray(np.diff(sums[slot.offsets.numpy()]))
