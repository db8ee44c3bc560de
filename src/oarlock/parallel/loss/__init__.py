"""How each worker's loss counts in the update that all of them make together."""
