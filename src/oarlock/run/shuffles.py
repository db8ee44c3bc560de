"""A script that skips passes has not advanced its datasets' shuffles, so its run remembers them."""

import contextlib
import json
import weakref
from collections.abc import Iterator
from typing import Any

import xxhash

from oarlock.data.io.fingerprint import CHECKS
from oarlock.runtime.world import world


def key_of(fingerprint: dict[str, Any]) -> str:
    """What checkpoints know a dataset by."""
    lasting = {key: value for key, value in fingerprint.items() if key != CHECKS}
    return xxhash.xxh3_64_hexdigest(json.dumps(lasting, sort_keys=True).encode())


class Shuffles:
    """`epochs` holds each dataset's next shuffle, or the current one of a dataset in the loop, by its fingerprint."""

    def __init__(self, epochs: dict[str, int]) -> None:
        self._epochs = epochs
        self._known: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.in_loop: dict[str, Any] = {}

    def catch_up(self, data: Any, *, exactly: bool = False) -> None:
        """Take `data` into the current loop. `exactly` is for a loop that is being resumed."""
        key = key_of(data.fingerprint())
        if key not in self.in_loop:
            remembered = self._epochs.get(key, 0)
            data.epoch = self._epochs[key] = remembered if exactly else max(data.epoch, remembered)
            self.in_loop[key] = self._known[key] = data

    @contextlib.contextmanager
    def watching(self, *, exactly: bool) -> Iterator[None]:
        """Catch up any of our datasets or samplers that begins a pass, whatever it is wrapped in."""
        world.on_pass = lambda data: self.catch_up(data, exactly=exactly)
        try:
            yield
        finally:
            world.on_pass = None

    def leave_loop(self) -> None:
        held, self.in_loop = self.in_loop, {}
        self._epochs |= {key: data.epoch for key, data in held.items()}

    def record(self) -> None:
        # Not those in the loop: a loader that reads ahead ends its pass before the loop does.
        self._epochs |= {key: data.epoch for key, data in self._known.items() if key not in self.in_loop}
