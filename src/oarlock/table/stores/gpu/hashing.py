"""`table.hashing` for int64 tensors, whose products wrap round to the same bits as unsigned ones."""

import torch


def mix(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ shifted(x, 31)


def shifted(x: torch.Tensor, bits: int) -> torch.Tensor:
    """Shifted right with zeros, where torch would bring in the sign."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def shard_of(ids: torch.Tensor, shards: int) -> torch.Tensor:
    return (mix(ids) & 0xFFFFFFFF) * shards >> 32
