"""One shard of a table: its index, rows, optimizers, admission and eviction."""
