"""A primary's connection to the other copy of its shard."""

import threading
from collections.abc import Mapping

from oarlock.errors import OarlockError, PeerError
from oarlock.table.remote.replicas.heartbeat import Heartbeat
from oarlock.transport.caller import Caller
from oarlock.transport.wire import Message


class Backup:
    """One message is on its way at a time. Once one has failed, nothing is sent or confirmed any more.

    Attributes:
        is_whole: Whether it may believe that it has every change. From then on only the coordinator may give it up.
        messages: How many have been sent, with or without a change.
    """

    def __init__(self, address: str, sender: Mapping[str, object], *, is_whole: bool) -> None:
        self._sender = sender
        self._caller = Caller("the backup", address, self._check)
        self._unconfirmed = False
        self._lost = threading.Event()
        self.is_whole = is_whole
        self.messages = 0
        self._heartbeat = Heartbeat(self._caller, self._lose)

    @property
    def is_lost(self) -> bool:
        return self._lost.is_set()

    def send(self, *changes: Message) -> None:
        """Start to pass on changes, of which it gets all or none. Without any, ask if we are still its primary."""
        if self.confirm():
            self.messages += 1
            self._caller.send("follow", Message({**self._sender, "number": self.messages}, {}, changes))
            self._unconfirmed = True

    def confirm(self) -> bool:
        """Wait until it has all that was sent, and say whether it has."""
        if self._unconfirmed and not self.is_lost:
            self._unconfirmed = False
            try:
                self._caller.receive()
            except OarlockError:
                self._lose()
        return not self.is_lost

    def close(self) -> None:
        self._lose()
        self._caller.close()

    def _lose(self) -> None:
        self._lost.set()
        self._caller.interrupt()
        if hasattr(self, "_heartbeat"):
            self._heartbeat.stop()

    def _check(self) -> None:
        if self.is_lost:
            raise PeerError("the backup is lost")
