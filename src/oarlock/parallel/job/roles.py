"""`fleet.init`, and this process's role. A server gets through all of it without importing torch."""

from typing import TYPE_CHECKING

from oarlock import log
from oarlock.errors import ConfigError
from oarlock.parallel.strategy import DistributedStrategy
from oarlock.runtime import environment
from oarlock.runtime.environment import Cluster

if TYPE_CHECKING:
    from oarlock.parallel.job.worker import Worker

_cluster: Cluster | None = None
_worker: "Worker | None" = None


def init(strategy: DistributedStrategy | None = None, cluster: Cluster | None = None) -> None:
    """Join the job, waiting up to `OARLOCK_TIMEOUT` seconds for its other processes.

    Without `cluster`, the job is the one that `oarlock launch`, torchrun, Slurm or Paddle's variables
    describe, or else this process alone. Calling it again with another strategy starts afresh, for new models.

    Examples:
        >>> fleet.init()
        >>> fleet.worker_index(), fleet.worker_num(), fleet.server_num()  # under plain `python`
        (0, 1, 0)
    """
    global _cluster, _worker
    strategy = DistributedStrategy() if strategy is None else strategy
    if not isinstance(strategy, DistributedStrategy) or not isinstance(cluster, Cluster | None):
        raise ConfigError("fleet.init takes a fleet.DistributedStrategy and a fleet.Cluster, both optional")
    log.to_stderr()
    me = cluster or (_cluster if _cluster is not None and _cluster.workers > 1 else environment.current())
    if me.role == "worker":
        from oarlock.parallel.job.worker import Worker

        if _worker is not None and _worker.cluster != me:
            if _worker.cluster.workers > 1:
                raise ConfigError("this process has already joined another job")
            _worker.finish()
            _worker = None
        _worker = _worker or Worker(me, strategy)
        _worker.use(strategy)
    _cluster = me


def worker() -> "Worker":
    """This process's part in the job. A script that never calls `init` gets the defaults."""
    if _cluster is None:
        init()
    if _worker is None or is_server():
        raise ConfigError(
            "this process is a server; after fleet.init(), write `if fleet.is_server(): fleet.run_server()`"
        )
    return _worker


def fail(error: BaseException) -> None:
    """Tell the job, if this process has joined one, that its script has failed."""
    if _worker is not None:
        _worker.fail(error)


def explain(error: BaseException) -> BaseException:
    """`error`, or a `PeerError` if it only says that one of torch's collectives lost a worker."""
    return error if _worker is None else _worker.explain(error)


def _me() -> Cluster:
    return _cluster or environment.current()


def worker_index() -> int:
    """This worker's number, from 0."""
    return _me().index


def worker_num() -> int:
    """How many workers the job has."""
    return _me().workers


def server_num() -> int:
    """How many parameter servers the job has. With none, the workers hold the tables."""
    return len(_worker.servers if _worker is not None else _me().servers)


def is_first_worker() -> bool:
    """Whether this is worker 0, which writes the job's files."""
    return is_worker() and worker_index() == 0


def is_worker() -> bool:
    """Whether this process trains."""
    return _me().role == "worker"


def is_server() -> bool:
    """Whether this process was started as a server, by Paddle's variables or an explicit `Cluster`."""
    return _me().role == "server"


def run_server() -> None:
    """Serve tables, and return when the job has ended well. If it fails, go on serving for its restart.

    Examples:
        >>> fleet.init()
        >>> if fleet.is_server():
        ...     fleet.run_server()  # returns when the job has ended well
        ...     raise SystemExit
    """
    if not is_server():
        raise ConfigError("this process is a worker; call fleet.run_server() only if fleet.is_server()")
    from oarlock.table.remote.server import serve

    log.to_stderr()
    serve(_me().servers[_me().index], one_job=True)
