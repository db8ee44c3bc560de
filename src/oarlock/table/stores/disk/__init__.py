"""Shards that keep only their most used rows in memory, and the others in a file."""
