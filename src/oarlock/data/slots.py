"""The ids of a batch."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from oarlock.data.parsing.spelling import Origin
from oarlock.errors import ConfigError
from oarlock.kernels.jit import jit

# The name of one slot, or those of several.
Key = str | tuple[str, ...]
# Ids, offsets and weights.
_Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


class _Selection(NamedTuple):
    """The tensors that a selection handed out, its own selections, and what tells whether it still holds."""

    tensors: _Tensors
    selections: "dict[Key, _Selection]"
    sources: _Tensors
    state: tuple[object, ...]


class Slots:
    """Lists of ids: one list, or cell, for each row and named slot.

    Cell `row * len(names) + slot` holds `ids[offsets[cell]:offsets[cell + 1]]`. Ids are int64 with the
    bits of the uint64 that was read. `weights` is None, or one float32 for each id. All stay on the CPU,
    where the tables are.

    `slots["C1"]` selects one slot, which embeds as `[rows, dim]`. `slots[["C1", "C2"]]` selects several,
    which embed as `[rows, 2, dim]`.

    Examples:
        >>> ids, offsets = torch.tensor([7, 1, 2, 8]), torch.tensor([0, 1, 3, 4, 4])
        >>> slots = oarlock.Slots(["user", "tags"], ids, offsets)
        >>> slots["user"].ids, slots["tags"].lengths
        (tensor([7, 8]), tensor([2, 0]))
    """

    def __init__(
        self,
        names: Sequence[str],
        ids: torch.Tensor,
        offsets: torch.Tensor,
        weights: torch.Tensor | None = None,
        *,
        rows: int | None = None,
    ) -> None:
        self.names = tuple(names)
        self.ids = ids
        self.offsets = offsets
        self.weights = weights
        self._rows = rows if rows is not None else (len(offsets) - 1) // max(len(self.names), 1)
        # How this object was selected from the batch's own, so that a table can make the same
        # selection from the batches to come and prepare their ids while this one trains.
        self._root: Slots | None = None
        self._key: Key | None = None
        self._selections: dict[Key, _Selection] = {}
        # Set by datasets: the slots of the next batches, nearest first.
        self._upcoming: Sequence[Slots] = ()
        # Set by datasets: the schema, format and spelling that the batch was read with.
        self._origin: Origin | None = None
        # Owned by SparseEmbedding: work done ahead for this batch. Shared with every selection.
        self._prepared: dict[object, object] = {}

    def __len__(self) -> int:
        """The number of rows."""
        return self._rows

    def __repr__(self) -> str:
        return f"Slots(names={list(self.names)}, rows={len(self)}, ids={len(self.ids)})"

    def __getitem__(self, key: str | Sequence[str]) -> "Slots":
        key = key if isinstance(key, str) else tuple(key)
        selection = self._select(key)
        if selection.weights is not None and selection.weights.requires_grad:
            return selection
        # Asking again gives the same tensors, with any changes made to them, unless these slots have changed.
        sources = (self.ids, self.offsets, self.weights)
        versions = [each._version for each in sources if each is not None and not each.is_inference()]
        state = (versions, selection.ids.is_inference(), selection._digest())
        known = self._selections.get(key)
        if known is not None and not all(map(operator.is_, known.sources, sources)):
            self._selections = dict(self._selections)  # A shallow copy of these slots may share them.
            known = None
        if known is None or known.state != state:
            known = _Selection((selection.ids, selection.offsets, selection.weights), {}, sources, state)
            self._selections[key] = known
        selection.ids, selection.offsets, selection.weights = known.tensors
        selection._selections = known.selections
        return selection

    def last(self, counts: Mapping[str, int]) -> "Slots":
        """The same slots, in which each one that `counts` names keeps only that many of its last ids."""
        lengths = np.diff(self.offsets.numpy()).reshape(len(self), len(self.names))
        kept = lengths.copy()
        for slot, most in zip(_positions(self.names, tuple(counts)), counts.values(), strict=True):
            kept[:, slot] = lengths[:, slot].clip(max=most)
        if (kept == lengths).all():
            return self
        offsets = np.append(0, kept.cumsum())
        source = torch.from_numpy(np.repeat((lengths - kept).cumsum(), kept.ravel()) + np.arange(offsets[-1]))
        weights = None if self.weights is None else self.weights[source]
        cut = Slots(self.names, self.ids[source], torch.from_numpy(offsets), weights, rows=len(self))
        return cut[self._key] if isinstance(self._key, str) else cut

    @property
    def lengths(self) -> torch.Tensor:
        """How many ids each cell holds: `[rows]` for one selected slot, else `[rows, slots]`."""
        return self.offsets.diff().view(self._shape)

    @property
    def _shape(self) -> tuple[int, ...]:
        return (len(self),) if isinstance(self._key, str) else (len(self), len(self.names))

    def _batches_ahead(self) -> Sequence["Slots"]:
        """All the slots of each batch that the dataset has read ahead."""
        return (self._root if self._root is not None else self)._upcoming

    def _select(self, key: Key) -> "Slots":
        names = (key,) if isinstance(key, str) else key
        source, offsets = _select(self.offsets.numpy(), len(self), len(self.names), _positions(self.names, names))
        index = torch.from_numpy(source)
        weights = None if self.weights is None else self.weights[index]
        selection = Slots(names, self.ids[index], torch.from_numpy(offsets), weights, rows=len(self))
        selection._root = self._root if self._root is not None else self
        selection._key = key
        selection._prepared = self._prepared
        return selection

    def _digest(self) -> int:
        """Tells whether earlier work still holds. Torch's versions would miss a change through NumPy or `.data`."""
        digest = xxhash.xxh3_64()
        for tensor in (self.ids, self.offsets, self.weights):
            if tensor is not None:
                digest.update(np.ascontiguousarray(tensor.numpy(force=True)).data)
        return digest.intdigest()


@functools.lru_cache(maxsize=4096)
def _positions(names: tuple[str, ...], wanted: tuple[str, ...]) -> NDArray[np.int64]:
    place = {name: index for index, name in enumerate(names)}
    for name in wanted:
        if name not in place:
            raise ConfigError(f"there is no slot {name!r}; the slots are {', '.join(names) or 'none'}")
    return np.array([place[name] for name in wanted], np.int64)


@jit
def _select(
    offsets: NDArray[np.int64], rows: int, width: int, chosen: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return where the chosen slots' ids lie, and their new offsets."""
    if len(offsets) != rows * width + 1:
        raise ValueError("Slots needs one offset for each row and slot, and one more")
    result = np.empty(rows * len(chosen) + 1, np.int64)
    result[0] = 0
    for row in range(rows):
        for k in range(len(chosen)):
            cell = row * width + chosen[k]
            new = row * len(chosen) + k
            result[new + 1] = result[new] + max(offsets[cell + 1] - offsets[cell], 0)
    source = np.empty(result[-1], np.int64)
    for row in range(rows):
        for k in range(len(chosen)):
            cell = row * width + chosen[k]
            new = row * len(chosen) + k
            for j in range(result[new + 1] - result[new]):
                source[result[new] + j] = offsets[cell] + j
    return source, result
