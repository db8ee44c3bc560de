"""The stored form of models and checkpoints. docs/format.md is its specification."""

from oarlock.checkpoint.reader import Reader
from oarlock.checkpoint.writer import Writer

__all__ = ["Reader", "Writer"]
