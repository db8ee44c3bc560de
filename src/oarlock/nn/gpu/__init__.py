"""Lookups on a GPU: finding a batch's distinct ids, pooling, and summing gradients by id in a fixed order."""
