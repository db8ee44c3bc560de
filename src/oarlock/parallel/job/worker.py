"""A worker's connections to the rest of its job, from `fleet.init` until the process ends."""

import contextlib
import itertools
import os
import secrets
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from oarlock.errors import ConfigError, OarlockError
from oarlock.log import logger
from oarlock.parallel.job.profiling import Profiling
from oarlock.parallel.job.replication import Replication
from oarlock.parallel.strategy import DistributedStrategy
from oarlock.runtime import comm, environment
from oarlock.runtime.collectives import one_host
from oarlock.runtime.environment import Cluster
from oarlock.runtime.world import world
from oarlock.table.api import TableGroup
from oarlock.table.remote.client import Client
from oarlock.table.remote.service import Service
from oarlock.table.remote.table import RemoteGroup
from oarlock.table.remote.team import Team
from oarlock.table.stores.local import LocalGroup
from oarlock.table.stores.shared import SharedGroup
from oarlock.transport import net, security
from oarlock.transport.caller import Caller

# In "async" without `max_ahead`: the bound, and for how many seconds a worker that takes no step is waited for.
_MAX_AHEAD = 4
_PATIENCE = 3.0


class Worker:
    """This process's part in the job: its peers, its session on the shards, and what it does as it exits."""

    def __init__(self, me: Cluster, strategy: DistributedStrategy) -> None:
        self.cluster = me
        self.strategy = strategy
        self.servers = [*me.servers] or [*environment.host_servers()]
        self.pids = {"worker-0": os.getpid()}
        # Run in order when the script has ended well.
        self.before_exit: list[Callable[[], None]] = []
        # Set when the job stops on a signal, to be run again.
        self.interrupted = False
        # Called on worker 0, on any thread, when a server that the job cannot do without is asked to stop.
        self.on_server_leaving: Callable[[], None] = lambda: None
        self.replication: Replication | None = None
        self._client: Client | None = None
        self._tables: TableGroup | None = None
        self._shard: Service | None = None
        self._shared: SharedGroup | None = None
        self._hosts_tables = False
        self._failed = False
        self._finished = False
        self._has_strategy = False
        self._table_numbers = itertools.count()
        self._pid = os.getpid()
        self._earlier_error = _uncaught_error()
        # `finish` needs the thread pools, and a plain atexit hook runs after they have shut down. Threading's hooks
        # run last in, first out, and the pools registered theirs earlier, when `runtime.background` was imported.
        threading._register_atexit(self.finish)  # type: ignore[attr-defined]
        if torch.cuda.is_available():
            torch.cuda.set_device(me.local_index % torch.cuda.device_count())
        if me.workers > 1:
            try:
                self._meet()
            except BaseException as error:  # `roles.fail` cannot reach this object until it has been built.
                self.fail(error)
                raise
        if environment.replicas() > 1:
            self.replication = Replication(self.servers, self.pids, self._report_leaving)
        self.profiling = Profiling(self._settings)

    def use(self, strategy: DistributedStrategy) -> None:
        """Open a session on the shards, unless the one that is open will do."""
        if self._has_strategy and strategy == self.strategy:
            return
        if strategy.mode != "sync" and not self.servers:
            raise ConfigError(f'mode "{strategy.mode}" needs a parameter server; add --servers 1, or use mode "sync"')
        self.strategy = strategy
        self._has_strategy = True
        world.lockstep = strategy.mode == "sync"
        if not self.servers and (self._shard is None or self._shared is not None):
            return
        if self._client is not None:
            comm.barrier("fleet.init")
            comm.lead(lambda: self._close_session(succeeded=False), "fleet.init")
            self._client.leave()
        session = comm.lead(lambda: secrets.token_hex(8), "fleet.init")
        if self.replication is None:
            self._open_session(session)
        else:
            self._client = self.replication.connect(session, self._host_team(), _pace_of(strategy))
        assert self._client is not None
        self._tables = RemoteGroup(self._client)

    def tables(self) -> TableGroup:
        """Where a new model's tables go."""
        if self._shared is not None:
            return self._shared
        if self._tables is not None:
            self._hosts_tables = self._shard is not None and not self.servers
            return self._tables
        if world.peers is not None:
            security.require_token(world.peers.listener.host, "with no servers the workers hold the tables, which")
        return LocalGroup()

    @property
    def can_hold_shards(self) -> bool:
        """Whether the workers may serve each other rows. Without a token, other users of the host could ask too."""
        return self._shard is not None and not self.servers and security.token() is not None

    def client_of_workers(self) -> Client:
        """The way to the shards that workers hold, even if they could share memory. Every worker calls this."""
        if self._client is None:
            self._open_session(comm.lead(lambda: secrets.token_hex(8), "setting up a table"))
        assert self._client is not None
        self._hosts_tables = True
        return self._client

    def table_key(self, name: str) -> str:
        return f"{next(self._table_numbers)}:{name}"

    def explain(self, error: BaseException) -> BaseException:
        return error if world.peers is None else world.peers.explain(error)

    def fail(self, error: BaseException) -> None:
        self._failed = True
        comm.abort(error)
        if self.replication is not None:
            self.replication.hand_over(error)

    def finish(self) -> None:
        """Leave the job, as having failed if an error has ended the script. A forked child leaves it alone."""
        if self._finished or os.getpid() != self._pid:
            return
        self._finished = True
        error = _uncaught_error()
        if error is not None and error is not self._earlier_error and not hasattr(sys, "ps1"):
            if (cause := self.explain(error)) is not error:
                logger.error("%s", cause)
            self.fail(cause)
        peers = world.peers
        if not self._failed and (peers is None or peers.failure is None):
            with contextlib.suppress(OarlockError):
                for action in list(self.before_exit):  # An action may remove itself.
                    action()
                self.profiling.leave()
            if peers is not None:
                # A launcher stops its host's servers when its workers have gone.
                peers.finish(stay=self._hosts_tables or peers.index == 0 or bool(environment.host_servers()))
            if comm.index() == 0:
                self.profiling.conclude()
        if comm.index() == 0:
            self._close_session(
                succeeded=not (self._failed or self.interrupted) and (peers is None or peers.failure is None)
            )
        if peers is not None:
            peers.close()

    def _settings(self) -> dict[str, Any]:
        return self.strategy.model_dump(exclude_defaults=True) | {"servers": len(self.servers)}

    def _meet(self) -> None:
        from oarlock.runtime import host_group
        from oarlock.runtime.health import Peers

        peers = Peers(self.cluster, self.strategy.model_dump(mode="json"))
        world.peers = peers
        if not self.servers and (security.token() is not None or net.is_loopback(peers.listener.host)):
            self._shard = Service()
        members = peers.connect(self._shard.handlers() if self._shard else {}).members
        world.host = host_group.join(peers)
        self.pids = {f"worker-{index}": member.pid for index, member in enumerate(members)}
        hosted = dict.fromkeys(address for member in members for address in member.host_servers)
        self.servers = [*self.cluster.servers] or [*hosted]
        if not self.servers and (everyone := one_host()):
            self._shared = SharedGroup(everyone)

    def _open_session(self, session: str) -> None:
        client = self._connect(session)
        self._client = client
        pids = comm.lead(lambda: client.open(*_pace_of(self.strategy)), "waiting for worker 0 to reach the servers")
        if self.servers:
            self.pids |= {f"server-{index}": pid for index, pid in enumerate(pids)}
        if self.servers and comm.index() == 0:
            client.hold(comm.abort, self._report_leaving)

    def _report_leaving(self) -> None:
        """Looks `on_server_leaving` up only now, because a `Run` sets it after the session has been opened."""
        self.on_server_leaving()

    def _host_team(self) -> Team | None:
        if world.host is None or not world.lockstep:
            return None
        return Team(world.host.members, comm.index(), world.host.exchange_messages, comm.abort)

    def _connect(self, session: str) -> Client:
        hosts: list[Caller | Service] = [Caller(f"server {k}", at, comm.check) for k, at in enumerate(self.servers)]
        team = self._host_team()
        if not hosts and world.peers is not None and self._shard is not None:
            hosts = [Caller(f"worker {k}", m.address, comm.check) for k, m in enumerate(world.peers.roster.members)]
            hosts[comm.index()] = self._shard
            team = Team(range(comm.size()), comm.index(), comm.exchange_messages, comm.abort)
        return Client(
            hosts, session=session, worker=comm.index(), workers=comm.size(), lockstep=world.lockstep, team=team
        )

    def _close_session(self, *, succeeded: bool) -> None:
        if self.replication is not None:
            self.replication.close(succeeded=succeeded)
        elif self._client is not None:
            self._client.close(succeeded=succeeded)


def _uncaught_error() -> BaseException | None:
    """Python keeps the error that ended a script here, before it runs the exit hooks."""
    return getattr(sys, "last_value", None)


def _pace_of(strategy: DistributedStrategy) -> tuple[int | None, float | None]:
    """How many steps a worker may run ahead, and for how many seconds one that takes no step is waited for."""
    if strategy.mode == "async" and strategy.max_ahead is None:
        return _MAX_AHEAD, _PATIENCE
    return strategy.max_ahead, None
