"""Loaded by every process that a test starts. Collecting garbage takes a third of torch's import and exit."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
