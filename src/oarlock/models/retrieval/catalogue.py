"""The ids that a retrieval model chooses among."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from oarlock.data import Slots


class Item(NamedTuple):
    """An id's text, how often it is a target in training, and its features: each slot's ids, and float32 bits."""

    text: str
    targets: int
    cells: Sequence[Sequence[int]]
    number_bits: Sequence[int]


class Catalogue(torch.nn.Module):
    """Items in the order of their ids. They are buffers, and so are stored with the model's weights."""

    ids: torch.Tensor
    targets: torch.Tensor
    text: torch.Tensor
    text_offsets: torch.Tensor
    feature_ids: torch.Tensor
    feature_offsets: torch.Tensor
    number_bits: torch.Tensor

    def __init__(self, buffers: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    @classmethod
    def of(cls, items: Mapping[int, Item]) -> "Catalogue":
        ids = sorted(items)
        ordered = [items[id] for id in ids]
        texts = [item.text.encode(errors="replace") for item in ordered]
        cells = [cell for item in ordered for cell in item.cells]
        arrays = {
            "ids": np.array(ids, np.int64),
            "targets": np.array([item.targets for item in ordered], np.int64),
            "text": np.frombuffer(bytearray(b"".join(texts)), np.uint8),
            "text_offsets": np.cumsum([0, *map(len, texts)]),
            "feature_ids": np.array([id for cell in cells for id in cell], np.int64),
            "feature_offsets": np.cumsum([0, *map(len, cells)]),
            # As integers, so that nothing averages them or changes their precision.
            "number_bits": np.array([item.number_bits for item in ordered], np.int32),
        }
        return cls({name: torch.from_numpy(array) for name, array in arrays.items()})

    @classmethod
    def blank(cls, shapes: Mapping[str, Sequence[int]]) -> "Catalogue":
        """One that a stored catalogue with these `shapes` can be loaded into."""
        types = {"text": torch.uint8, "number_bits": torch.int32}
        return cls({name: torch.zeros(*shape, dtype=types.get(name, torch.int64)) for name, shape in shapes.items()})

    def shapes(self) -> dict[str, list[int]]:
        return {name: list(tensor.shape) for name, tensor in self.named_buffers()}

    def items(self) -> dict[int, Item]:
        """What `of` takes."""
        count = len(self.ids)
        cells = [cell.tolist() for cell in self.feature_ids.split(self.feature_offsets.diff().tolist())]
        each = len(cells) // count
        own_cells = (cells[k * each : (k + 1) * each] for k in range(count))
        items = map(Item, self.texts().to_pylist(), self.targets.tolist(), own_cells, self.number_bits.tolist())
        return dict(zip(self.ids.tolist(), items, strict=True))

    def texts(self) -> pa.Array:
        buffers = (pa.py_buffer(tensor.cpu().numpy()) for tensor in (self.text_offsets, self.text))
        return pa.LargeStringArray.from_buffers(len(self.ids), *buffers)

    def places(self, ids: torch.Tensor) -> torch.Tensor:
        """Each id's place, or -1."""
        ids = ids.to(self.ids.device)
        places = torch.searchsorted(self.ids, ids).clamp(max=len(self.ids) - 1)
        return places.where(self.ids[places] == ids, -1)

    def features(self, places: torch.Tensor, names: Sequence[str]) -> tuple[Slots, torch.Tensor]:
        """The slots, which have these `names`, and the raw numbers of some items."""
        cells = (places[:, None] * len(names) + torch.arange(len(names), device=places.device)).flatten()
        starts = self.feature_offsets[cells]
        lengths = self.feature_offsets[cells + 1] - starts
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        sources = (starts - offsets[:-1]).repeat_interleave(lengths)
        ids = self.feature_ids[sources + torch.arange(len(sources), device=places.device)]
        numbers = self.number_bits[places].flatten().view(torch.float32).view(len(places), self.number_bits.shape[1])
        return Slots(names, ids.cpu(), offsets.cpu(), rows=len(places)), numbers
