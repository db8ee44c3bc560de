"""One job's tables on one of a shard's two servers. They can be copied while they train, and outlast the workers."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from oarlock.table import columns
from oarlock.table.columns import Columns
from oarlock.table.hashing import BUCKETS, HALF, frozen, mix
from oarlock.table.remote.pace import Pace
from oarlock.table.remote.replicas.journal import Journal
from oarlock.table.remote.session import Session, TableUpdate
from oarlock.table.shard import Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.disk.shard import new_shard
from oarlock.transport.wire import BadMessage, Message

# Training waits while a piece is copied.
_PIECE_BYTES = 1 << 20
_EDITS = frozenset(("write", "reset", "shrink", "sweep", "evict"))
_READS = frozenset(("squares", "sizes", "read", "export", "idle_lengths", "histogram", "recall", "read_ahead"))


def is_edit(method: str, call: Message) -> bool:
    """Whether a call changes a model other than by a step."""
    return method in _EDITS or (method == "dense" and "value" in call.arrays)


def is_change(call: Message) -> bool:
    """Whether a backup must run this call too."""
    method = call.field("method", str)
    return call.fields.get("missing") == "create" if method == "pull" else method not in _READS


class ReplicatedSession(Session):
    """Workers that start again call `recall`, and then `forget`, or else `take_over` and in the end `resume`.

    Attributes:
        previous: The session of the workers before them, until then.
    """

    methods = Session.methods | {"note", "recall", "take_over", "resume", "forget"}

    def __init__(self, workers: int, lockstep: bool, pace: Pace) -> None:
        super().__init__(workers, lockstep, pace)
        self.journal = Journal(workers)
        self.previous: ReplicatedSession | None = None
        # The tables and vectors that have been taken over. What a script does to them on its way back to where it
        # was, it has done before.
        self._taken_over: set[str] = set()
        # Without lockstep, each worker's steps up to this count are here already, though it may send them again.
        self._repeats = [0] * workers
        # While this is being filled from the other copy: each table's first bucket that has yet to come.
        self._filled: dict[str, int] = {}
        self._push = Message()

    @property
    def is_between_steps(self) -> bool:
        return not self._held and not self._staged

    def run(self, worker: int, call: Message) -> Message:
        method = call.field("method", str)
        key = call.fields.get("table", call.fields.get("name"))
        if is_edit(method, call):
            if key in self._taken_over:
                return Message({"dropped": 0}, {"value": frozen(self._dense[key])} if key in self._dense else {})
            self.journal.edits[worker] = call.field("edits", int)
        if "difference" in call.arrays and (key in self._taken_over or self._is_repeat(worker, call)):
            call = dataclasses.replace(call, arrays={"difference": np.zeros_like(call.arrays["difference"])})
        if key in self._filled and "ids" in call.arrays:
            call = dataclasses.replace(call, arrays=self._among_filled(key, call.arrays))
        return super().run(worker, call)

    def push(self, request: Message) -> Message:
        worker = request.field("worker", int)
        pushed = request.field("pushed", int)
        self._push = request
        before = self.progress
        reply = super().push(Message(request.fields) if self._is_repeat(worker, request) else request)
        if self.progress != before:
            for each in range(self.workers) if self._lockstep else [worker]:
                self.journal.pushed[each] = max(self.journal.pushed[each], pushed)
        return reply

    def _is_repeat(self, worker: int, call: Message) -> bool:
        return call.field("pushed", int) <= self._repeats[worker]

    def _apply(self, updates: list[TableUpdate], scale: float) -> None:
        updates = [
            each._replace(update=self._among_filled(each.key, each.update))
            for each in updates
            if each.key not in self._taken_over
        ]
        pushed = self._push.field("pushed", int)
        if not self._lockstep or self._push.fields.get("undo_from") is None:
            self.journal.forget_steps(pushed)
            super()._apply(updates, scale)
            return
        overwritten = self.journal.begin_step(pushed, self._push.field("undo_from", int))
        for key, shard, step, lr, update, _ in updates:
            shard.apply(columns.scaled(update, scale), step, lr, functools.partial(overwritten.__setitem__, key))

    def note(self, request: Message) -> Message:
        self.journal.notes[request.field("worker", int)].append(request.copy())
        return Message()

    def recall(self, request: Message) -> Message:
        """The previous session's journal, if it has these tables and vectors as this one has."""
        previous = self.previous
        keys = request.field("keys", list)
        if previous is None or [previous._shape(key) for key in keys] != [self._shape(key) for key in keys]:
            return Message()
        return previous.journal.to_message()

    def _shape(self, key: str) -> object:
        if key in self._shards:
            return self._shards[key].spec
        return len(self._dense.get(key, ()))

    def take_over(self, request: Message) -> Message:
        previous = self._previous()
        if self._lockstep:
            previous.journal.roll_back(request.field("back_to", int), previous._shards)
        self._taken_over = set(request.field("keys", list))
        self._shards |= {key: shard for key, shard in previous._shards.items() if key in self._taken_over}
        self._dense |= {key: vector for key, vector in previous._dense.items() if key in self._taken_over}
        return Message()

    def resume(self, request: Message) -> Message:
        """The workers are back where they wrote the notes that have these numbers."""
        self.journal = self._previous().journal
        for notes, number in zip(self.journal.notes, request.field("numbers", list), strict=True):
            while notes and notes[-1].fields["number"] > number:
                notes.pop()
        self._repeats = list(self.journal.pushed)
        return self.forget(request)

    def forget(self, _: Message) -> Message:
        self.previous = None
        self._taken_over = set()
        return Message()

    def _previous(self) -> "ReplicatedSession":
        if self.previous is None:
            raise BadMessage("it has no tables of earlier workers")
        return self.previous

    def outline(self) -> Message:
        """All but the rows, for an empty copy's `load_outline`. It holds only between steps."""
        tables = {key: [shard.spec.to_message(), list(shard.sizes())] for key, shard in self._shards.items()}
        fields = {
            "tables": tables,
            "progress": self.progress,
            "dropped": {key: sorted(workers) for key, workers in self._dropped.items()},
            "pace": list(self._pace.steps.items()),
            "repeats": self._repeats,
        }
        return Message(fields, self._dense, [self.journal.to_message()])

    def load_outline(self, outline: Message) -> None:
        for key, (spec, sizes) in outline.field("tables", dict).items():
            self._shards[key] = new_shard(TableSpec.from_json(spec))
            self._shards[key].reset(Sizes(*sizes))
            self._filled[key] = 0
        self._dense = dict(outline.copy().arrays)
        self.progress = outline.field("progress", int)
        self._dropped = {key: set(workers) for key, workers in outline.field("dropped", dict).items()}
        self._pace.steps = dict(outline.field("pace", list))
        self._repeats = outline.field("repeats", list)
        self.journal.load(outline.parts[0].copy())

    def pieces(self, keys: list[str]) -> Iterator[Message]:
        """These tables' rows in hash order, each piece as it is when it is asked for."""
        for key in keys:
            start = 0
            while start < BUCKETS and key in self._shards:
                shard = self._shards[key]
                sizes = shard.sizes()
                size = sizes.rows * (4 * (shard.spec.dim + shard.spec.state_width) + 20) + sizes.waiting * 12
                stop = min(start + BUCKETS * _PIECE_BYTES // max(size, 1) + 1, BUCKETS)
                parts = [Message({}, shard.export(start, stop, names)) for names in (columns.FULL, columns.WAITING)]
                yield Message({"table": key, "stop": stop}, {}, parts)
                start = stop

    def load_piece(self, piece: Message) -> None:
        key = piece.field("table", str)
        for part in piece.parts:
            self.write(Message(piece.fields, part.arrays))
        self._filled[key] = piece.number("stop", BUCKETS + 1)
        if self._filled[key] == BUCKETS:
            del self._filled[key]

    def _among_filled(self, key: str, rows: Columns) -> Columns:
        """The other rows will have had this change by the time that they come."""
        if key not in self._filled:
            return rows
        return columns.take(rows, np.flatnonzero(mix(rows["ids"]) >> HALF < self._filled[key]))
