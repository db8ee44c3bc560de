"""From packed rows to the tensors that a model takes."""

import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.data.batch import Batch
from oarlock.data.parsing.block import Block, offsets_of
from oarlock.data.parsing.cells import Cells
from oarlock.data.parsing.faults import decode
from oarlock.data.parsing.scan import Ints, padded
from oarlock.data.schema import Schema
from oarlock.data.slots import Slots
from oarlock.kernels.jit import jit


def cut(block: Block, bounds: Ints, schema: Schema, weighted: bool) -> list[Batch]:
    """One batch for each pair of neighbouring row numbers in `bounds`, which starts at 0.

    The batches are views, so the work is done once for all of them. They take over the block's ids.
    """
    slots = len(schema.slot_names)
    width = schema.dense_width
    labels = len(schema.label_names)
    offsets = np.empty(len(block) * slots + len(bounds) - 1, np.int64)
    id_bounds = np.zeros(len(bounds), np.int64)
    _offsets(block.counts.ravel(), bounds * slots, offsets, id_bounds)
    dense = block.numbers[:, :width].copy()
    label = None
    weight = None
    group = None
    if labels and block.absent.isdisjoint(schema.label_names):
        label = (block.numbers[:, -labels:] if schema.has_label_list else block.numbers[:, -1]).copy()
    if schema.weight and schema.weight not in block.absent:
        weight = block.numbers[:, width].copy()
    kept: dict[str, NDArray[Any]] = {}
    if block.lengths.shape[1]:
        edges = offsets_of(block.lengths)
        starts = edges[:-1].reshape(block.lengths.shape)
        ends = edges[1:].reshape(block.lengths.shape)
        text = block.text.tobytes()
        for k, name in enumerate(schema.keep_names):
            pieces = map(text.__getitem__, map(slice, starts[:, k].tolist(), ends[:, k].tolist()))
            kept[name] = np.fromiter(map(decode, pieces), object, len(block))
        if schema.group and schema.group not in block.absent:
            group = _one_id_each(Cells.single(padded(text), starts[:, -1:], ends[:, -1:]), schema.group)

    def part(array: NDArray[Any] | None, start: int, end: int) -> Any:
        return None if array is None else torch.from_numpy(array[start:end])

    batches = []
    edges_of = zip(itertools.pairwise(bounds.tolist()), itertools.pairwise(id_bounds.tolist()), strict=True)
    for k, ((start, end), span) in enumerate(edges_of):
        sparse = Slots(
            schema.slot_names,
            part(block.ids, *span),
            part(offsets, start * slots + k, end * slots + k + 1),
            part(block.weights, *span) if weighted else None,
            rows=end - start,
        )
        keep = {name: column[start:end] for name, column in kept.items()}
        label_part = part(label, start, end)
        weight_part = part(weight, start, end)
        batches.append(Batch(label_part, part(dense, start, end), sparse, weight_part, part(group, start, end), keep))
    return batches


def whole(block: Block, schema: Schema, weighted: bool) -> Batch:
    """All of a block as one batch."""
    return cut(block, np.array([0, len(block)]), schema, weighted)[0]


def _one_id_each(cells: Cells, space: str) -> Ints:
    """The id of each cell of one column, and 0 for an empty one."""
    ids, counts, _, _ = cells.hashed((space,), ("",))
    result = np.zeros(len(counts), np.int64)
    result[counts[:, 0] > 0] = ids
    return result


@jit
def _offsets(counts: NDArray[np.int32], bounds: Ints, offsets: Ints, id_bounds: Ints) -> None:
    """Each batch's offsets, counted from its own first id, and where each batch's ids start."""
    for batch in range(len(bounds) - 1):
        total = 0
        offsets[bounds[batch] + batch] = 0
        for cell in range(bounds[batch], bounds[batch + 1]):
            total += counts[np.uint64(cell)]
            offsets[np.uint64(cell + batch + 1)] = total
        id_bounds[batch + 1] = id_bounds[batch] + total
