"""A worker's last notes, in its launcher's folder.

A note is of use only beside a survivor's snapshot, which a launcher keeps. So if one launcher runs all the workers,
their notes need outlive nothing else, and can spare the servers four messages each.
"""

import os
import weakref
from pathlib import Path

import numpy as np
import xxhash

from oarlock.log import logger
from oarlock.table.remote.replicas.journal import NOTES
from oarlock.transport import wire
from oarlock.transport.wire import Message

# A note is written over an old one, and a kill may leave half of each. So it begins with its digest and its length.
_HEAD_BYTES = 16


class NoteFiles:
    def __init__(self, handover: Path) -> None:
        self._paths = [handover.with_suffix(f".note-{k}") for k in range(NOTES)]
        self._files = [os.open(path, os.O_WRONLY | os.O_CREAT, 0o600) for path in self._paths]
        for file in self._files:
            weakref.finalize(self, os.close, file)
        self._has_warned = False

    def leave(self, note: Message) -> None:
        data = wire.encode(note)
        try:
            os.pwrite(self._files[note.fields["number"] % NOTES], _head(data) + data, 0)
        except OSError as error:  # Training itself does not need that disk.
            if not self._has_warned:
                self._has_warned = True
                cost = "so losing a worker would cost the steps since the last checkpoint"
                logger.warning("cannot write to %s (%s), %s", self._paths[0].parent, error.strerror, cost)

    def read(self) -> list[Message]:
        """The oldest first."""
        return sorted(filter(None, map(_read, self._paths)), key=lambda note: note.fields["number"])

    def drop_after(self, number: int) -> None:
        for path in self._paths:
            if (note := _read(path)) is not None and note.fields["number"] > number:
                os.truncate(path, 0)


def _head(data: bytes) -> bytes:
    return xxhash.xxh3_64_digest(data) + len(data).to_bytes(8, "little")


def _read(path: Path) -> Message | None:
    stored = path.read_bytes()
    length = int.from_bytes(stored[8:_HEAD_BYTES], "little")
    data = stored[_HEAD_BYTES : _HEAD_BYTES + length]
    return wire.decode(np.frombuffer(data, np.uint8)) if stored[:_HEAD_BYTES] == _head(data) else None
