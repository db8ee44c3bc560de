"""What a shard remembers of the last steps, so that a job that has lost a worker can go on from a whole one."""

import collections
from typing import Any

from oarlock.table.shard import Overwritten, Shard
from oarlock.transport.wire import Message

# Enough for a worker that is a step ahead of the others, with a note on its way.
_NOTES = 3
# A bound for a script that trains on outside its run.
_MOST_UNDONE = 16


class Journal:
    """Each worker counts its steps in `pushed`, and its other changes, such as a shrink, in `edits`.

    Steps in lockstep can be undone. Edits cannot, and so the job cannot go back to before one.

    Attributes:
        notes: What each worker has said of itself after its last steps. Only the first shard is given any.
        floor: The lowest count of `pushed` that `roll_back` can reach.
    """

    def __init__(self, workers: int) -> None:
        self.pushed = [0] * workers
        self.edits = [0] * workers
        self.floor = 0
        self.notes: list[collections.deque[Message]] = [collections.deque(maxlen=_NOTES) for _ in range(workers)]
        self._undo: collections.deque[tuple[int, list[tuple[Shard, Overwritten]]]] = collections.deque()

    def remember(self, pushed: int, overwritten: list[tuple[Shard, Overwritten]], needed_from: int) -> None:
        """Keep what a step is about to overwrite, and forget how to go back further than `needed_from`."""
        self._undo.append((pushed, overwritten))
        while self._undo and (self._undo[0][0] <= needed_from or len(self._undo) > _MOST_UNDONE):
            self.floor = self._undo.popleft()[0]

    def forget_steps(self, pushed: int) -> None:
        self._undo.clear()
        self.floor = pushed

    def roll_back(self, pushed: int) -> None:
        while self._undo and self._undo[-1][0] > pushed:
            for shard, overwritten in self._undo.pop()[1]:
                shard.put_back(overwritten)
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
