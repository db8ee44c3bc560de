"""The names that a server uses too, and which therefore need no torch."""

from oarlock.parallel.job.roles import (
    init,
    is_first_worker,
    is_server,
    is_worker,
    run_server,
    server_num,
    worker_index,
    worker_num,
)
from oarlock.parallel.strategy import DistributedStrategy
from oarlock.runtime.environment import Cluster

__all__ = [
    "Cluster",
    "DistributedStrategy",
    "init",
    "is_first_worker",
    "is_server",
    "is_worker",
    "run_server",
    "server_num",
    "worker_index",
    "worker_num",
]
