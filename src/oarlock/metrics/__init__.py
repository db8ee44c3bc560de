"""Measures of a model over the rows of all workers."""
