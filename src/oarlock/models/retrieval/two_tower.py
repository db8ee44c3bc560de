"""Yi et al., "Sampling-Bias-Corrected Neural Modeling for Large Corpus Item Recommendations" (2019)."""

import torch
from torch.nn import functional

from oarlock.data import Batch
from oarlock.models.base import Inputs, Pooled
from oarlock.models.layers import Hidden, Tower
from oarlock.models.retrieval.base import Items, Retriever


class TwoTower(Retriever):
    """A score is the cosine of a query and an item, over a temperature.

    The query is a network over the row's features. The pooled histories are added to it, so that from the first
    step it is near the items in them.
    """

    def __init__(self, inputs: Inputs, items: Items, dim: int, hidden: Hidden, temperature: float) -> None:
        super().__init__(inputs, items, dim)
        self.temperature = temperature
        self.deep = Tower(inputs.slots * dim, inputs.dense.width, hidden, dim)

    def queries(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        fields = self.fields(batch)
        queries = self.deep(fields, dense)
        for slot in self.inputs.histories:
            queries = queries + fields[:, slot]
        return functional.normalize(queries) / self.temperature

    def finished(self, vectors: torch.Tensor) -> torch.Tensor:
        # An item that has no row has a vector of zeros, whose direction must not get a huge gradient.
        return functional.normalize(vectors, eps=1e-3)
