"""Layers that would notice how a batch is split: batch norm, and those that draw random numbers."""

from oarlock.parallel.layers.batch_norm import spans_workers

__all__ = ["spans_workers"]
