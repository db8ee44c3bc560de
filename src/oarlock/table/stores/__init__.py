"""The tables that a worker reaches without messages: in its own process, in shared memory, or frozen for scoring."""
