"""Embedding tables: their interface in `api`, and the shards that they are made of."""
