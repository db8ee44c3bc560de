"""Tables whose shards are in other processes, and the servers that hold them. Only this package knows messages."""
