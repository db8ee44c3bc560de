"""One API for training on one process or many."""

from typing import TYPE_CHECKING

from oarlock import _lazy

if TYPE_CHECKING:
    from oarlock.data import distributed_loader
    from oarlock.fleet.arrivals import watch
    from oarlock.fleet.collectives import all_gather, all_reduce, barrier_worker, mean
    from oarlock.fleet.metrics import AUC, Calibration, GroupedAUC, LogLoss
    from oarlock.fleet.optimizer import distributed_optimizer
    from oarlock.fleet.replica import distributed_model
    from oarlock.fleet.run import Run
    from oarlock.fleet.runtime import (
        init,
        is_first_worker,
        is_server,
        is_worker,
        run_server,
        server_num,
        worker_index,
        worker_num,
    )
    from oarlock.fleet.saving import load, save
    from oarlock.fleet.strategy import DistributedStrategy
    from oarlock.runtime.environment import Cluster
else:
    _HOMES = {
        "..runtime.environment": "Cluster",
        "..data": "distributed_loader",
        ".arrivals": "watch",
        ".collectives": "all_gather all_reduce barrier_worker mean",
        ".metrics": "AUC Calibration GroupedAUC LogLoss",
        ".optimizer": "distributed_optimizer",
        ".replica": "distributed_model",
        ".run": "Run",
        ".runtime": "init is_first_worker is_server is_worker run_server server_num worker_index worker_num",
        ".saving": "load save",
        ".strategy": "DistributedStrategy",
    }
    __getattr__ = _lazy.exports(__name__, {name: home for home, names in _HOMES.items() for name in names.split()})

__all__ = [
    "AUC",
    "Calibration",
    "Cluster",
    "DistributedStrategy",
    "GroupedAUC",
    "LogLoss",
    "Run",
    "all_gather",
    "all_reduce",
    "barrier_worker",
    "distributed_loader",
    "distributed_model",
    "distributed_optimizer",
    "init",
    "is_first_worker",
    "is_server",
    "is_worker",
    "load",
    "mean",
    "run_server",
    "save",
    "server_num",
    "watch",
    "worker_index",
    "worker_num",
]
