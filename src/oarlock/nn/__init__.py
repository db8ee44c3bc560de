"""Layers."""

from oarlock.nn.embedding import SparseEmbedding

__all__ = ["SparseEmbedding"]
