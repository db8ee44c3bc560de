"""A parameter server's process."""

import functools
import signal
import threading
import time

from oarlock.log import logger
from oarlock.runtime import tuning
from oarlock.table.remote.replicas import heartbeat
from oarlock.table.remote.replicas.copy import Copy
from oarlock.table.remote.service import IN_USE, Service
from oarlock.transport import deadlines
from oarlock.transport.listener import Listener
from oarlock.transport.security import require_token
from oarlock.transport.wire import Handler, Message, NotYet

_MAX_SHARDS = 1 << 16


class Server:
    """Holds one job's one shard or, if the job has replicas, its copies of two. Requests for those name the shard."""

    def __init__(self) -> None:
        self._plain = Service()
        self._copies: dict[int, Copy] = {}
        self._opening = threading.Lock()
        self.job_ended = self._plain.job_ended

    @property
    def services(self) -> list[Service]:
        return [self._plain, *self._copies.values()]

    @property
    def in_use(self) -> bool:
        return any(service.in_use for service in self.services)

    def handlers(self) -> dict[str, Handler]:
        routed = {method: functools.partial(self._route, method) for method in Copy().handlers()}
        return {**routed, "open": self._open, "notice": self._on_notice}

    def _route(self, method: str, request: Message) -> Message:
        if "shard" not in request.fields and method in self._plain.handlers():
            return self._plain.handlers()[method](request)
        # An empty copy knows what to say to each caller.
        copy = self._copies.get(request.number("shard", _MAX_SHARDS)) or Copy()
        return copy.handlers()[method](request)

    def _open(self, request: Message) -> Message:
        with self._opening:
            if "shard" not in request.fields:
                self._make_way(list(self._copies.values()))
                return self._plain.open(request)
            if self._plain.leaving:
                time.sleep(0.05)
                raise NotYet("it has been asked to stop")
            owner = request.field("owner", str)
            self._make_way([self._plain, *(copy for copy in self._copies.values() if copy.owner != owner)])
            shard = request.number("shard", _MAX_SHARDS)
            copy = self._copies.get(shard) or Copy()
            copy.job_ended = self.job_ended
            self._copies = self._copies | {shard: copy}
            return copy.open(request)

    def _make_way(self, others: list[Service]) -> None:
        for _ in deadlines.polls(0.5):
            if not any(service.in_use for service in others):
                for service in others:
                    service.discard()
                return
        raise NotYet(IN_USE)

    def _on_notice(self, request: Message) -> Message:
        return Message({**self._plain.handlers()["notice"](request).fields, "in_use": self.in_use})


def serve(address: str, *, one_job: bool = False) -> None:
    """Serve until SIGTERM or Ctrl-C, or with `one_job` until a job has ended well."""
    tuning.keep_freed_memory()
    server = Server()
    listener = Listener(address)
    require_token(listener.host, "the server")
    listener.add(server.handlers())
    heartbeat.beat_for(listener)
    signals: list[int] = []
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: signals.append(number))
    listener.start()
    logger.info("server listening on %s", listener.address)
    while not signals:
        if server.job_ended.wait(0.05):
            if one_job:
                break
            server.job_ended.clear()
    # The job hands this server's shards over to their backups, or else needs them for a last checkpoint.
    if server.in_use and signals:
        logger.info("server stopping once its job has let go; signal again to stop now")
    for _ in deadlines.polls(deadlines.timeout()):
        for service in server.services:
            service.leaving = True
        if not server.in_use or len(signals) > 1:
            break
    listener.stop()
