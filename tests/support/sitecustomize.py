"""Loaded by every process that a test starts, to spare time that tests nothing."""

import atexit
import gc
import os

# Collecting garbage takes a third of torch's import and exit.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
# Only a power cut shows what has not reached the disk, and waiting for it is half of a small checkpoint's time.
os.fsync = lambda descriptor: None
