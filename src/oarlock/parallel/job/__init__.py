"""This process's part in its job, from `fleet.init` until it ends."""
