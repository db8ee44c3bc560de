"""Reads the training rows once, for the ids that a retrieval model will choose among."""

import collections
import re
from collections.abc import Iterator

import numpy as np

from oarlock.data import Batch, QueueDataset, Schema
from oarlock.data.datasets.base import Dataset
from oarlock.data.parsing.cells import unbracketed
from oarlock.data.schema import HASHED
from oarlock.errors import DataError
from oarlock.jobs.config import Job
from oarlock.jobs.data.cells import WHOLE_CELLS
from oarlock.jobs.data.datasets import reading_options
from oarlock.models.retrieval.catalogue import Item
from oarlock.runtime import comm

_BATCH = 16_384
MISSING_BITS = int(np.float32("nan").view(np.int32))
_SPACES = "".join(map(chr, range(1, 33)))
# At the start of a list's item, if it has one. Separators within it divide nothing.
_QUOTATION = "\"[^\"]*\"?|'[^']*'?|"


def read(job: Job, train: Dataset) -> dict[int, Item]:
    """Every id of the target and the histories. An item has the features of the first row whose target it is."""
    assert job.target is not None
    schema = train.schema
    slots = [job.target, *(job.model.history or ())]
    is_hashed = train.format in HASHED
    if is_hashed:
        separators = {name: schema.list_separator_of(name) for name in schema.feature_names}
        separators |= {name: separators[name] or WHOLE_CELLS for name in slots}
        schema = schema.replace(keep=slots, list_separator={name: text for name, text in separators.items() if text})
    options = reading_options(job.data)
    options.update(split_by="rows", format=train.format, batch_size=_BATCH)
    rows = train.same_rows(QueueDataset(job.data.train, schema, **options))
    targets = collections.Counter[int]()
    seen: dict[str, set[int]] = {name: set() for name in slots}
    found = []
    for step, batch in enumerate(rows):
        if (batch.sparse[job.target].lengths > 1).any():
            raise DataError(
                f"column {job.target!r}: expected one id in each row, found a list. Give each a row of its own, "
                "or set list_separator only for the columns that hold lists"
            )
        for name in slots:
            ids, firsts, counts = np.unique(batch.sparse[name].ids.numpy(), return_index=True, return_counts=True)
            is_new = [id not in seen[name] for id in ids.tolist()]
            seen[name].update(ids.tolist())
            if name == job.target or (job.model.all_positions and name == slots[1]):
                targets.update(dict(zip(ids.tolist(), counts.tolist(), strict=True)))
            # A row's slice comes before that of the next worker, so this is the order of the files.
            place = [name != job.target, slots.index(name), step, comm.index()]
            found += [[place, *each] for each in _describe(job, schema, batch, name, firsts[is_new], is_hashed)]
    everyone = comm.all_gather_json([found, list(targets.items())], "the catalogue")
    totals = sum((collections.Counter(dict(counts)) for _, counts in everyone), collections.Counter[int]())
    latest_first = sorted((entry for entries, _ in everyone for entry in entries), key=lambda entry: entry[0])[::-1]
    items = {id: Item(text, totals[id], cells, bits) for _, id, text, cells, bits in latest_first}
    if len(items) < 2 or not totals:
        raise DataError(f"the training rows have under two ids in {job.target!r}, so there is nothing to retrieve")
    return items


def _describe(
    job: Job, schema: Schema, batch: Batch, name: str, places: np.ndarray, is_hashed: bool
) -> Iterator[tuple[int, str, list[list[int]], list[int]]]:
    """The id at each of these places in a slot, its text, and its features if it is the target."""
    slots, columns = item_features(job)
    own_slots = [batch.sparse[slot] for slot in slots]
    numbers = batch.dense.numpy().view(np.int32)[:, list(columns.values())]
    slot = batch.sparse[name]
    offsets = slot.offsets.numpy()
    rows = offsets.searchsorted(places, "right") - 1
    pieces: dict[int, list[str]] = {}
    for id, row, place in zip(slot.ids.numpy()[places].tolist(), rows.tolist(), places - offsets[rows], strict=True):
        if is_hashed and row not in pieces:
            pieces[row] = _pieces(batch[name][row], schema.list_separator_of(name))
        text = pieces[row][place] if is_hashed else str(id % 2**64)
        if name == job.target:
            cells = [each.ids[each.offsets[row] : each.offsets[row + 1]].tolist() for each in own_slots]
            yield id, text, cells, numbers[row].tolist()
        else:
            yield id, text, [[] for _ in own_slots], [MISSING_BITS] * numbers.shape[1]


def item_features(job: Job) -> tuple[dict[str, int], dict[str, int]]:
    """The slots and the columns of `batch.dense` that describe the item, with their places."""
    schema = job.to_schema()
    chosen = job.model.item_features or ()
    owners = [name for name, width in schema.dense_widths.items() for _ in range(width)]
    slots = {name: place for place, name in enumerate(schema.slot_names) if name in chosen}
    return slots, {name: place for place, name in enumerate(schema.dense_names) if owners[place] in chosen}


def _pieces(cell: str, separator: str) -> list[str]:
    """The text of each id in a cell. The parser, which returns only the ids, must divide it alike."""
    inner = unbracketed(separator)
    has_quotes = inner != separator
    if has_quotes:
        cell = cell.strip(_SPACES)
        if len(cell) > 1 and cell[0] + cell[-1] == "[]":
            cell = cell[1:-1].strip(_SPACES)
    spaces = f"[{_SPACES}]*" if has_quotes or inner.startswith(" ") else ""
    quotation = _QUOTATION if has_quotes else ""
    pieces = []
    for quoted, rest in re.findall(rf"(?s){spaces}({quotation})(.*?)(?:{re.escape(inner)}|\Z)", cell):
        is_all_quoted = len(quoted) > 1 and quoted[0] == quoted[-1] and not rest.strip(_SPACES)
        pieces.append(quoted[1:-1] if is_all_quoted else quoted + rest)
    return [text for piece in pieces if (text := piece.strip(_SPACES))]
