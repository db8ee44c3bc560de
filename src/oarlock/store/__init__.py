"""The stored form of models and checkpoints. docs/format.md is its specification."""

from oarlock.store.reader import Reader
from oarlock.store.writer import Writer

__all__ = ["Reader", "Writer"]
