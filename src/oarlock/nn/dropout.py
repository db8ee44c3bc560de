"""Dropout whose masks do not depend on how a batch is split between workers."""

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from oarlock.kernels.jit import jit
from oarlock.nn import context
from oarlock.table.hashing import GOLDEN, Floats, mix


class RowDropout(torch.nn.Dropout):
    """Draws each row's mask from the row's place in the global batch. Its input has rows first.

    Outside a call of a distributed model it is torch's own dropout.

    Attributes:
        path: Its name in the distributed model, which gives each layer other masks.
    """

    def __init__(self, p: float) -> None:
        super().__init__(p)
        self.path = ""
        self._seed = torch.initial_seed()

    def forward(self, input: torch.Tensor, places: torch.Tensor | None = None, length: int = 1) -> torch.Tensor:
        """With `places`, the input is those tokens of a batch in which every row has `length`."""
        return self._drop(input, places, length) if self.training else input

    @context.never_compiled
    def _drop(self, input: torch.Tensor, places: torch.Tensor | None, length: int) -> torch.Tensor:
        call = context.forward()
        if call is None or not input.numel() or self.p == 1:
            return super().forward(input)
        key = xxhash.xxh64_intdigest(f"{self._seed} {self.path} {call.number}".encode())
        mask = np.empty((len(input), input[0].numel()), np.float32)
        tokens = np.arange(len(input)) if places is None else places.cpu().numpy()
        _draw(mask, np.uint64(key), call.first_row * length + tokens, self.p)
        return input * torch.from_numpy(mask).view(input.shape).to(input)


@jit
def _draw(mask: Floats, key: np.uint64, tokens: NDArray[np.int64], p: float) -> None:
    threshold = np.uint64(p * 2.0**64)
    kept = np.float32(1 / (1 - p))
    for row in range(len(mask)):
        start = tokens[row] * mask.shape[1]
        for i in range(mask.shape[1]):
            mask[row, i] = kept if mix(key + np.uint64(start + i) * GOLDEN) >= threshold else np.float32(0)
