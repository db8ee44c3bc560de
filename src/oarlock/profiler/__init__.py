"""Timers, traces, and a verdict on why a job is slow. Importing it does not import torch."""

from oarlock.profiler.device import cuda_capture
from oarlock.profiler.diagnosis import verdict
from oarlock.profiler.record import enable, reset
from oarlock.profiler.table import Stats, Timing, stats
from oarlock.profiler.timers import timer
from oarlock.profiler.window import Profiler

__all__ = ["Profiler", "Stats", "Timing", "cuda_capture", "enable", "reset", "stats", "timer", "verdict"]
