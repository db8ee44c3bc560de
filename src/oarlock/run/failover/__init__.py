"""Surviving the loss of a worker without going back to a checkpoint, and the record of what each loss has cost."""
