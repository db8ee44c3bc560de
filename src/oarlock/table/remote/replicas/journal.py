"""What a shard remembers of the last steps, so that a job that has lost a worker can go on from a whole one."""

import collections
from collections.abc import Mapping
from typing import Any

from oarlock.table.columns import Columns
from oarlock.table.shard import Overwritten, Shard
from oarlock.transport.wire import Message

# Enough for a worker that is a step ahead of the others, with a note on its way.
NOTES = 3
# A bound for a script that trains on outside its run.
_MOST_UNDONE = 16


class Journal:
    """Each worker counts its steps in `pushed`, and its other changes, such as a shrink, in `edits`.

    Steps in lockstep can be undone. Edits cannot, and so the job cannot go back to before one.

    Attributes:
        notes: What each worker has said of itself after its last steps. Each leaves them with one shard.
        floor: The lowest count of `pushed` that `roll_back` can reach.
    """

    def __init__(self, workers: int) -> None:
        self.pushed = [0] * workers
        self.edits = [0] * workers
        self.floor = 0
        self.notes: list[collections.deque[Message]] = [collections.deque(maxlen=NOTES) for _ in range(workers)]
        self._undo: collections.deque[tuple[int, dict[str, Overwritten]]] = collections.deque()

    def begin_step(self, pushed: int, needed_from: int) -> dict[str, Overwritten]:
        """Where to put what a step overwrites in each table. It forgets how to go back further than `needed_from`."""
        overwritten: dict[str, Overwritten] = {}
        self._undo.append((pushed, overwritten))
        while self._undo and (self._undo[0][0] <= needed_from or len(self._undo) > _MOST_UNDONE):
            self.floor = self._undo.popleft()[0]
        return overwritten

    def forget_steps(self, pushed: int) -> None:
        self._undo.clear()
        self.floor = pushed

    def roll_back(self, pushed: int, shards: Mapping[str, Shard]) -> None:
        while self._undo and self._undo[-1][0] > pushed:
            for key, overwritten in self._undo.pop()[1].items():
                if key in shards:  # Or the table has been dropped since.
                    shards[key].put_back(overwritten)
        self.pushed = [pushed] * len(self.pushed)

    def to_message(self) -> Message:
        """All but the steps to undo."""
        counts: dict[str, Any] = {"pushed": list(self.pushed), "edits": list(self.edits), "floor": self.floor}
        return Message(counts, {}, [Message(parts=list(notes)) for notes in self.notes])

    def load(self, message: Message) -> None:
        self.pushed = message.field("pushed", list)
        self.edits = message.field("edits", list)
        for notes, given in zip(self.notes, message.parts, strict=True):
            notes.extend(given.parts)

    def steps_to_message(self) -> Message:
        """The steps to undo. A copy is not whole without them, since a worker may be lost at any moment."""
        steps = [
            Message({"pushed": pushed}, {}, [_to_message(key, overwritten) for key, overwritten in tables.items()])
            for pushed, tables in self._undo
        ]
        return Message({"floor": self.floor}, {}, steps)

    def load_steps(self, message: Message) -> None:
        self.forget_steps(message.field("floor", int))
        for step in message.copy().parts:
            tables = {part.field("table", str): _from_message(part) for part in step.parts}
            self._undo.append((step.field("pushed", int), tables))


def _to_message(key: str, overwritten: Overwritten) -> Message:
    waiting, marks = overwritten.waiting
    arrays: Columns = {"ids": overwritten.ids, "cells": overwritten.cells, "waiting": waiting, "marks": marks}
    return Message({"table": key, "step": overwritten.step}, arrays)


def _from_message(message: Message) -> Overwritten:
    arrays = message.arrays
    return Overwritten(arrays["ids"], arrays["cells"], (arrays["waiting"], arrays["marks"]), message.field("step", int))
