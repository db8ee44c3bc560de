"""A worker's part in a job whose shards have two copies."""

import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from oarlock.errors import ConfigError, OarlockError, PeerError, PeerScriptError
from oarlock.log import logger
from oarlock.runtime import comm, environment
from oarlock.runtime.world import world
from oarlock.table.remote.replicas import heartbeat
from oarlock.table.remote.replicas.client import ReplicatedClient
from oarlock.table.remote.replicas.coordinator import Coordinator
from oarlock.table.remote.team import Team
from oarlock.transport import deadlines, net
from oarlock.transport.caller import Caller
from oarlock.transport.wire import Message


class Replication:
    """When a worker is lost, the others leave their state in `handover`, a file that the launcher keeps for them.

    Attributes:
        handover: None if no launcher of ours would restart this worker.
        state_to_hand_over: Gives the contents of that file, or None to leave it as it is.
        record_failover: Told, on worker 0, of each server that was lost and the seconds that it cost.
    """

    def __init__(self, servers: Sequence[str], pids: dict[str, int], on_leaving: Callable[[], None]) -> None:
        if len(servers) < 2:
            raise ConfigError(f"--replicas 2 needs two or more servers, and this job has {len(servers)}; add --servers")
        self._servers = servers
        self._pids = pids
        self.on_leaving = on_leaving
        self.handover: Path | None = environment.handover_file()
        self.state_to_hand_over: Callable[[], bytes | None] = lambda: None
        self.record_failover: Callable[[str, float], None] = lambda *_: None
        self._coordinator: Coordinator | None = None
        self.session: str | None = None
        self._loss: OarlockError | None = None
        self._handing_over = threading.Lock()
        self._has_handed_over = False
        if world.peers is not None:
            world.peers.listener.add({"primary": self._on_announcement})
            heartbeat.beat_for(world.peers.listener)
            comm.barrier("fleet.init")  # Everyone can be watched now.
            self._watch_next_worker()

    @property
    def shards_with_one_copy(self) -> int:
        """Only worker 0 knows. Losing the server of one of these costs the steps since the last checkpoint."""
        return 0 if self._coordinator is None else self._coordinator.unprotected

    def connect(self, session: str, team: Team | None, pace: tuple[int | None, float | None]) -> ReplicatedClient:
        """Open a session on the servers. Every worker calls this."""
        has_state = self.handover is not None and self.handover.exists() and self.handover.stat().st_size > 0
        self.client = ReplicatedClient(
            self._servers, self._check, session=session, worker=comm.index(), workers=comm.size(),
            lockstep=world.lockstep, team=team,
        )  # fmt: skip
        self.session = session
        keep = any(comm.roll_call(has_state, "fleet.init"))
        primaries = comm.lead(lambda: self._open(keep, pace), "waiting for worker 0 to reach the servers")
        for shard, (server, epoch) in enumerate(primaries):
            self.client.set_primary(shard, server, epoch)
        return self.client

    def close(self, *, succeeded: bool) -> None:
        if self._coordinator is not None:
            self._coordinator.close(succeeded=succeeded, keep=self._has_handed_over)

    def hand_over(self, error: BaseException) -> None:
        """This worker cannot go on. If that is for want of another process, leave its state for the next attempt."""
        if self.handover is None or not isinstance(error, PeerError) or isinstance(error, PeerScriptError):
            return
        with self._handing_over:
            if self._has_handed_over:
                return
            self._has_handed_over = True
            try:
                if (state := self.state_to_hand_over()) is not None:
                    draft = self.handover.with_suffix(".draft")
                    draft.write_bytes(state)
                    draft.replace(self.handover)
                self.handover.touch()  # The launcher need wait for this worker no longer.
            except (OSError, OarlockError) as failure:
                logger.warning("worker %d cannot hand over its state: %s", comm.index(), failure)

    def seconds_since_handover(self) -> float | None:
        """None unless this worker handed over in the last attempt. It zeroes the file's time, so as to answer once."""
        if self.handover is None or not self.handover.exists() or not (written := self.handover.stat().st_mtime):
            return None
        os.utime(self.handover, (0, 0))
        return max(time.time() - written, 0)

    def _check(self) -> None:
        comm.check()
        if self._loss is not None:  # A lone worker has nobody else to hear it from.
            raise self._loss

    def _open(self, keep: bool, pace: tuple[int | None, float | None]) -> list[tuple[int, int]]:
        common: dict[str, object] = {"session": self.session, "owner": _owner(), "keep": keep}
        common |= {"workers": comm.size(), "lockstep": world.lockstep}
        terms = [{**common, "shard": shard} for shard in range(len(self._servers))]
        max_ahead, patience = pace
        terms[0] |= {"max_ahead": max_ahead, "patience": patience}
        self._coordinator = Coordinator(self._servers, terms, self)
        primaries = self._coordinator.open()
        self._coordinator.start()
        return primaries

    def _watch_next_worker(self) -> None:
        peers = world.peers
        assert peers is not None
        index = (peers.index + 1) % peers.size
        caller = Caller(f"worker {index}", peers.roster.members[index].address)

        def on_silence() -> None:
            if not peers.has_finished(index) and not peers.has_finished(peers.index):
                peers.abort(PeerError(f"{caller.whom} has died or fallen silent"))

        def hand_over_on_failure() -> None:
            """Not left to the main thread, which may be in the midst of a long step."""
            while peers.failure is None:
                time.sleep(0.05)
            self.hand_over(peers.failure)

        heartbeat.Heartbeat(caller, on_silence)
        threading.Thread(target=hand_over_on_failure, name="oarlock-handover", daemon=True).start()

    def _on_announcement(self, request: Message) -> Message:
        if request.fields.get("session") == self.session:
            count = len(self._servers)
            epoch = request.field("epoch", int)
            self.client.set_primary(request.number("shard", count), request.number("server", count), epoch)
        return Message()

    # What the coordinator reports.

    def on_primary(self, shard: int, server: int, epoch: int) -> None:
        announcement = Message({"session": self.session, "shard": shard, "server": server, "epoch": epoch})
        self._on_announcement(announcement)
        uninformed = list(range(1, comm.size()))
        for _ in deadlines.polls(deadlines.timeout(), 0.1):
            if world.peers is None or world.peers.failure is not None:
                return
            answers = world.peers.ask(uninformed, "primary", announcement)
            uninformed = [k for k in uninformed if not (isinstance(answers[k], Message) or world.peers.has_finished(k))]
            if not uninformed:
                return

    def on_server(self, server: int, pid: int) -> None:
        self._pids[f"server-{server}"] = pid

    def on_failover(self, server: int, seconds: float) -> None:
        logger.warning("server %d is gone; its partners took over in %.1f s", server, seconds)
        self.record_failover(f"server {server}", seconds)

    def on_loss(self, error: OarlockError) -> None:
        self._loss = error
        comm.abort(error)


def _owner() -> str:
    """A name for the job that its restarts have too: the master's address, which no two jobs can have at a time."""
    master = environment.current().master
    if master is None:
        return f"process {time.time_ns()} on {socket.gethostname()}"
    is_local = net.split_address(master)[0] in ("127.0.0.1", "::1", "localhost")
    return f"{master} on {socket.gethostname()}" if is_local else master
