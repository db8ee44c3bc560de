"""Kang and McAuley, "Self-Attentive Sequential Recommendation" (2018)."""

import contextlib

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from oarlock.data import Batch
from oarlock.models.base import Inputs, Pooled
from oarlock.models.layers import Hidden, Tower
from oarlock.models.retrieval.base import Examples, Items, Retriever
from oarlock.nn.dropout import RowDropout


class SASRec(Retriever):
    """Causal self-attention over the first history, whose items share their rows with the catalogue's.

    Unlike the paper's, its loss is a softmax, and the sequence begins with a token made of the row's other
    features, so that an empty history has a query too. With `all_positions`, each item of the history is
    predicted from those before it, as in the paper.
    """

    def __init__(
        self, inputs: Inputs, items: Items, dim: int, dropout: float, blocks: int, all_positions: bool
    ) -> None:
        history = next(iter(inputs.histories))
        super().__init__(inputs, items, dim, unpooled=[history])
        self.history = history
        self.all_positions = all_positions
        self.start = Tower(inputs.slots * dim, inputs.dense.width, Hidden([]), dim)
        self.positions = nn.Parameter(0.02 * torch.randn(1 + inputs.length_of(history), dim))
        self.dropout = RowDropout(dropout)
        self.blocks = nn.ModuleList(_Block(dim, dropout) for _ in range(blocks))
        self.norm = nn.LayerNorm(dim)

    def queries(self, batch: Batch | Pooled, dense: Tensor) -> Tensor:
        states, lengths = self._states(batch, dense)
        return states[torch.arange(states.shape[0], device=states.device), lengths]

    def examples(self, batch: Batch, dense: Tensor) -> tuple[Tensor, Examples]:
        if not self.all_positions:
            return super().examples(batch, dense)
        states, lengths = self._states(batch, dense)
        queries = states[torch.arange(len(batch), device=states.device), lengths]
        history = self.slot(batch, self.history)
        history = history.last({history.names[0]: states.shape[1] - 1})
        rows, places = (torch.arange(states.shape[1], device=states.device) < lengths[:, None]).nonzero().unbind(1)
        target = self.slot(batch, self.items.target)
        with_item = torch.repeat_interleave(target.lengths).to(states.device)
        return queries, Examples(
            torch.cat([states[rows, places], queries[with_item]]),
            torch.cat([history.ids, target.ids]),
            torch.cat([rows, with_item]),
        )

    def _states(self, batch: Batch | Pooled, dense: Tensor) -> tuple[Tensor, Tensor]:
        """`[rows, 1 + length, dim]`: the query after each number of items. Also how many items each row has."""
        history, mask = self.sequence(batch, self.history)
        start = self.start(self.fields(batch), dense).to(history.dtype)
        tokens = torch.cat([start[:, None], history * self.width**0.5], 1) + self.positions
        rows, places = self.real(batch, functional.pad(mask, (1, 0), value=True))
        packing = _Packing(rows * tokens.shape[1] + places, tokens.shape[0], tokens.shape[1])
        values = packing.drop(self.dropout, packing.pack(tokens))
        for block in self.blocks:
            values = block(values, packing)
        return packing.pad(self.norm(values)), mask.sum(1)


class _Packing:
    """Most histories are short, so every layer but the attention itself works on the real tokens alone."""

    def __init__(self, places: Tensor, rows: int, length: int) -> None:
        self._places = places
        self._rows = rows
        self._length = length

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._places)

    def pad(self, packed: Tensor) -> Tensor:
        padded = packed.new_zeros(self._rows * self._length, packed.shape[1]).index_put_((self._places,), packed)
        return padded.view(self._rows, self._length, packed.shape[1])

    def drop(self, dropout: RowDropout, packed: Tensor) -> Tensor:
        dropped: Tensor = dropout(packed, self._places, self._length)
        return dropped


class _Block(nn.Module):
    """`x + dropout(g(norm(x)))`, first for one head of attention and then for a feed-forward network."""

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim, bias=False))
        self.feed = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim))
        self.after_attention = RowDropout(dropout)
        self.after_feed = RowDropout(dropout)

    def forward(self, values: Tensor, packing: _Packing) -> Tensor:
        queries, keys, contents = (packing.pad(part)[:, None] for part in self.project(values).chunk(3, 1))
        # The gradients of a GPU's fused kernels differ from run to run.
        with sdpa_kernel(SDPBackend.MATH) if values.is_cuda and torch.is_grad_enabled() else contextlib.nullcontext():
            # Padding comes after the real tokens, so the causal mask hides it from them.
            attended = functional.scaled_dot_product_attention(queries, keys, contents, is_causal=True)
        values = values + packing.drop(self.after_attention, packing.pack(attended[:, 0]))
        return values + packing.drop(self.after_feed, self.feed(values))
