"""A server's copy of one shard: a primary, a backup, or on its way to being one."""

import contextlib
import os
import threading
import time
from collections.abc import Sequence

from oarlock.errors import PeerError
from oarlock.table.remote.replicas.backup import Backup
from oarlock.table.remote.replicas.session import ReplicatedSession, is_change
from oarlock.table.remote.service import IN_USE, LEASE_SECONDS, Batch, Sender, Service, terms_of
from oarlock.table.remote.session import Session
from oarlock.transport.wire import BadMessage, Handler, Message, NotYet

_PAUSE_SECONDS = 0.05


class Copy(Service):
    """It serves workers only as the primary. Other callers are told to try again, by when they may know better.

    Attributes:
        owner: Names the job across its restarts.
    """

    _session: ReplicatedSession | None

    def __init__(self) -> None:
        super().__init__()
        self.owner: str | None = None
        self._terms = Message()
        self._epoch = 0
        self._is_primary = False
        # Whether it has every change that a worker has been told of, as of its epoch.
        self._is_whole = False
        # How many changes it has had in this session. Whole copies with the same epoch and count are equal.
        self._changes = 0
        self._followed = 0
        self._backup: Backup | None = None

    def handlers(self) -> dict[str, Handler]:
        return super().handlers() | {"assign": self._assign, "follow": self._follow}

    def open(self, request: Message) -> Message:
        """Shut out the workers before these. With `keep`, their tables stay, and the reply says how recent they are."""
        name = request.field("session", str)
        owner = request.field("owner", str)
        session = ReplicatedSession(*terms_of(request))
        with self._changed:
            if name != self._name:
                if owner != self.owner and not self._changed.wait_for(lambda: not self.in_use, 0.5):
                    raise NotYet(IN_USE)
                if request.field("keep", bool) and owner == self.owner and self._session and self._is_whole:
                    session.previous = self._session.previous or self._session
                else:
                    self._epoch = 0
                    self._changes = 0
                self._replace(name, session)
                self.owner = owner
                self._terms = request
                self._is_whole = True
            self._renewed = time.monotonic()
            return Message({"pid": os.getpid(), "epoch": self._epoch, "changes": self._changes})

    def close(self, request: Message) -> Message:
        if not request.fields.get("keep"):
            return super().close(request)
        self._session_of(request)
        self._renewed = -LEASE_SECONDS
        return Message()

    def serve_batch(self, request: Message) -> Message:
        with self._changed:
            self._require(self._is_primary and request.fields.get("session") == self._name, "it is not the primary")
            backup = self._backup
            sent = backup and backup.messages
            reply = super().serve_batch(request)
            # Even a read is confirmed, in case the backup has taken over and the shard has moved on.
            if self._backup is not None and self._backup.is_whole:
                if self._backup is not backup or self._backup.messages == sent:
                    self._backup.send()
                self._require(self._backup.confirm(), "it has lost its backup, and waits for worker 0 to say so")
            self._require(self._is_primary, "it is not the primary")
            return reply

    def _require(self, condition: bool, otherwise: str) -> None:
        if not condition:
            self._changed.wait(_PAUSE_SECONDS)
            raise NotYet(otherwise)

    def _session_of(self, request: Message) -> Session:
        if request.fields.get("method") == "batch":  # Only the coordinator can tell whether all is lost.
            self._require(request.fields.get("session") == self._name, "it does not hold this job's tables")
        return super()._session_of(request)

    def _run(self, session: Session, sender: Sender, batch: Batch, place: int, calls: Sequence[Message]) -> None:
        if is_change(calls[0]):
            self._changes += 1
            if self._backup is not None and place >= batch.passed_on:  # First, so that both servers work at once.
                self._pass_on(self._backup, sender, batch, place, calls)
        super()._run(session, sender, batch, place, calls)

    def _pass_on(self, backup: Backup, sender: Sender, batch: Batch, place: int, calls: Sequence[Message]) -> None:
        """Without lockstep, a push and the dense difference behind it are one step, and nothing runs in between.

        They travel together, since a worker that is lost with this server could not send the second again.
        """
        is_step = calls[0].fields["method"] == "push" and not self._terms.fields["lockstep"]
        together = calls if is_step else calls[:1]
        batch.passed_on = place + len(together)
        about = {"kind": "call", "sender": sender, "batch": batch.number}
        changes = [(at, call) for at, call in enumerate(together, place) if is_change(call)]
        backup.send(*(Message({**about, "place": at}, {}, [call]) for at, call in changes))

    def _replace(self, name: str | None, session: Session | None) -> None:
        super()._replace(name, session)
        self._is_primary = False
        self._set_backup(None)

    def _set_backup(self, backup: Backup | None) -> None:
        if self._backup is not None:
            self._backup.close()
        self._backup = backup

    def _renew(self, request: Message) -> Message:
        session = self._session
        backup = self._backup
        state = {
            "epoch": self._epoch,
            "is_whole": self._is_whole,
            "lost_backup": backup is not None and backup.is_lost,
            "is_resuming": session is not None and session.previous is not None,
        }
        return Message({**super()._renew(request).fields, **state})

    def _assign(self, request: Message) -> Message:
        """Take the role that the coordinator gives: "primary", "backup", or "empty", to be filled as a backup."""
        epoch = request.field("epoch", int)
        role = request.field("role", str)
        with self._changed:
            self._session_of(request)
            if epoch == self._epoch:
                return Message()
            if epoch < self._epoch:
                raise BadMessage("a later role has overtaken this one")
            if role == "empty":
                self._replace(self._name, ReplicatedSession(*terms_of(self._terms)))
                self._is_whole = False
            elif not self._is_whole or self._epoch < request.field("since", int):
                raise NotYet("it does not have the whole shard")
            self._epoch = epoch
            self._followed = 0
            self._is_primary = role == "primary"
            self._set_backup(None)
            if request.fields.get("backup") is not None:
                self._connect(request)
            self._changed.notify_all()
        return Message()

    def _connect(self, request: Message) -> None:
        sender = {key: request.fields[key] for key in ("session", "shard", "epoch")}
        is_empty = request.field("fill", bool)
        backup = Backup(request.field("backup", str), sender, is_whole=not is_empty)
        if is_empty:
            threading.Thread(target=self._fill, args=(backup, self._epoch), name="oarlock-fill", daemon=True).start()
        else:
            self._backup = backup

    def _fill(self, backup: Backup, epoch: int) -> None:
        """Copy the shard piece by piece, between the workers' calls. Their changes go along in the same order."""
        with self._changed:
            session = self._session
            assert session is not None

            def is_outdated() -> bool:
                return self._session is not session or self._epoch != epoch

            while not is_outdated() and not session.is_between_steps:
                self._changed.wait(_PAUSE_SECONDS)
            if is_outdated():
                backup.close()
                return
            self._backup = backup
            outline = session.outline()
            backup.send(Message({"kind": "outline", "changes": self._changes}, {}, [outline, *self._replies()]))
        pieces = session.pieces(list(outline.fields["tables"]))
        while not backup.is_whole:
            with self._changed:
                began = time.monotonic()
                if not backup.confirm():
                    return
                piece = next(pieces, None)
                backup.is_whole = piece is None
                if piece is None:
                    backup.send(Message({"kind": "whole"}, {}, [session.journal.steps_to_message()]))
                else:
                    backup.send(Message({"kind": "piece"}, {}, [piece]))
                backup.confirm()
            time.sleep(time.monotonic() - began)  # Half of the time is for training.

    def _replies(self) -> list[Message]:
        """Those to each sender's latest batch, so that the backup would not run it again either."""
        return [
            Message(
                {"sender": sender, "batch": batch.number, "places": list(batch.replies)}, {}, [*batch.replies.values()]
            )
            for sender, batch in self._batches.items()
        ]

    def _follow(self, request: Message) -> Message:
        """As the backup, take the primary's next change."""
        number = request.field("number", int)
        with self._changed:
            self._session_of(request)
            if self._is_primary or request.field("epoch", int) != self._epoch or number > self._followed + 1:
                raise PeerError("it does not follow this primary")
            if number > self._followed:
                try:
                    for change in request.parts:
                        self._take(change)
                except BaseException:
                    self._is_whole = False
                    self._followed = -1
                    raise
                self._followed = number
        return Message()

    def _take(self, change: Message) -> None:
        assert self._session is not None
        match change.field("kind", str):
            case "call":
                sender = _sender_of(change)
                batch = self._batch(sender, change.field("batch", int), time.perf_counter())
                # The primary has refused a bad message too. Any other error may be this host's alone.
                with contextlib.suppress(BadMessage):
                    self._run(self._session, sender, batch, change.field("place", int), change.parts)
            case "outline":
                outline, *batches = change.parts
                self._session.load_outline(outline)
                self._changes = change.field("changes", int)
                for each in batches:
                    replies = dict(zip(each.field("places", list), each.copy().parts, strict=True))
                    self._batches[_sender_of(each)] = Batch(each.field("batch", int), 0.0, 0.0, replies)
            case "piece":
                self._session.load_piece(change.parts[0])
            case "whole":
                self._session.journal.load_steps(change.parts[0])
                self._is_whole = True


def _sender_of(message: Message) -> Sender:
    worker, lane = message.field("sender", list)
    return worker, lane
