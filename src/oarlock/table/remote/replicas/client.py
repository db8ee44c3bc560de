"""A worker's way to shards that have two copies."""

import threading
from collections.abc import Callable, Mapping, Sequence

from oarlock.table.remote.client import Client
from oarlock.table.remote.link import Link, Replies
from oarlock.table.remote.replicas.session import is_edit
from oarlock.table.remote.team import Team
from oarlock.transport.caller import Caller
from oarlock.transport.wire import Message


class ReplicatedClient(Client):
    """It calls each shard's primary, and keeps the counts that a shard's `Journal` is compared with.

    Attributes:
        undo_from: The earliest count of `pushed` that the job may want to go back to, if there is one.
    """

    def __init__(
        self,
        servers: Sequence[str],
        check: Callable[[], None],
        *,
        session: str,
        worker: int,
        workers: int,
        lockstep: bool,
        team: Team | None,
    ) -> None:
        self._servers = servers
        self._callers = [[Caller(f"server {k}", address, check)] for k, address in enumerate(servers)]
        hosts = [callers[0] for callers in self._callers]
        super().__init__(hosts, session=session, worker=worker, workers=workers, lockstep=lockstep, team=team)
        # Notes are spread over the shards. They have a link of their own, so that they wait for no step's reply.
        shard = worker % len(servers)
        self._notes_caller = Caller(f"server {shard}", servers[shard], check)
        self._callers[shard].append(self._notes_caller)
        self._notes = Link(self._notes_caller, f"server {shard}", {**self._sender(shard), "lane": 1})
        self._epochs = [0] * len(servers)
        self._redirecting = threading.Lock()
        self.pushed = 0
        self.edits = [0] * len(servers)
        self.undo_from: int | None = None

    def set_primary(self, shard: int, server: int, epoch: int) -> None:
        """Any thread may call this. A call that is on its way to the former primary goes to this one."""
        with self._redirecting:
            if epoch > self._epochs[shard]:
                self._epochs[shard] = epoch
                for caller in self._callers[shard]:
                    if caller.address != self._servers[server]:
                        caller.redirect(f"server {server}", self._servers[server])

    def send(self, method: str, requests: Sequence[Message | None]) -> Replies:
        with self.together():
            if method == "push" and requests[0] is not None:
                self.pushed += requests[0].fields["steps"]
            counted: list[Message | None] = []
            for shard, request in enumerate(requests):
                if request is not None:
                    self.edits[shard] += is_edit(method, request)
                    counts = {"pushed": self.pushed, "edits": self.edits[shard], "undo_from": self.undo_from}
                    request = Message({**request.fields, **counts}, request.arrays, request.parts)
                counted.append(request)
            return super().send(method, counted)

    def note(self, note: Message) -> None:
        """Leave a note with this worker's shard. It is not waited for."""
        replies = self._notes.send([Message({**note.fields, "method": "note", "after": 0}, note.arrays)])
        if not self._notes_caller.is_connected:  # Or it would leave only with the next.
            replies()

    def confirm(self) -> None:
        for link in (self._notes, *self._links):
            link.confirm()

    def _sender(self, shard: int) -> Mapping[str, object]:
        return {**self._identity, "shard": shard}

    def _read_overdue(self, seconds: float) -> None:
        super()._read_overdue(seconds)
        if hasattr(self, "_notes"):
            self._notes.read_overdue(seconds)
