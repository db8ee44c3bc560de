"""The names that only workers use."""

from oarlock.data import distributed_loader
from oarlock.metrics.binary import AUC, Calibration, GroupedAUC, LogLoss
from oarlock.parallel.collectives import all_gather, all_reduce, barrier_worker, mean, sum
from oarlock.parallel.model import distributed_model
from oarlock.parallel.optimizer import distributed_optimizer
from oarlock.run.loop import Run
from oarlock.run.saving import load, save
from oarlock.run.watch import watch

__all__ = [
    "AUC",
    "Calibration",
    "GroupedAUC",
    "LogLoss",
    "Run",
    "all_gather",
    "all_reduce",
    "barrier_worker",
    "distributed_loader",
    "distributed_model",
    "distributed_optimizer",
    "load",
    "mean",
    "save",
    "sum",
    "watch",
]
