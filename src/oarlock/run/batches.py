"""Opens a loop's data at the batch that a checkpoint left it at, and in the order that it had then."""

import collections
import contextlib
import itertools
import json
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import torch
import xxhash

from oarlock.data.datasets.passes import Passes
from oarlock.data.io.fingerprint import CHECKS
from oarlock.errors import ConfigError
from oarlock.run import duplicates
from oarlock.run.cursor import Tracker
from oarlock.run.randomness import random_state, set_random_state
from oarlock.runtime import comm, environment
from oarlock.runtime.world import world


class Batches:
    """Keeps what decides the order of each loop's batches.

    Our datasets shuffle by their `epoch`, which the cursor remembers. Other iterables shuffle by random numbers,
    so a checkpoint holds the random state from which the loop's order was drawn.

    Args:
        on_ready: Called when a loop stands at its first untrained batch. A user's iterable that is resumed, and
            in lockstep a dataset, has not made that batch yet.
    """

    def __init__(self, tracker: Tracker, stored: Mapping[str, Any], on_ready: Callable[[], None]) -> None:
        self._tracker = tracker
        self._on_ready = on_ready
        self._epochs = tracker.cursor.epochs
        self._seen: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        # Our datasets that the current loop reads, whatever they are wrapped in.
        self._in_loop: dict[str, Any] = {}
        self._random_states = dict(stored)
        self._compared_all_rows = False

    def state_dict(self) -> dict[str, Any]:
        """Bring the cursor's shuffles up to date, and return what this worker must store beside it."""
        # Not those in the loop: a loader that reads ahead ends its pass before the loop does.
        self._epochs |= {key: data.epoch for key, data in self._seen.items() if key not in self._in_loop}
        in_users_iterable = self._tracker.cursor.data == {} and not self._in_loop
        return self._random_states if in_users_iterable else {}

    def keep_random_state(self) -> None:
        """Note the random state as the script's own code takes over, or put it back while replaying.

        That code may shuffle the next loop's rows, and must do so alike after a restart.
        """
        if not self._tracker.replaying:
            self._random_states["before loop"] = random_state()
        elif "before loop" in self._random_states:
            set_random_state(self._random_states["before loop"])

    def skip(self, data: object) -> bool:
        """If this loop ended before the checkpoint, move past it."""
        if not self._tracker.skip_loop():
            return False
        if isinstance(data, Passes):
            self._set_epoch(data, resuming=False)
            self._release_datasets()
        return True

    @contextlib.contextmanager
    def loop(self, data: Iterable[Any]) -> Iterator[Iterator[Any]]:
        """The batches that have not been trained on."""
        self._enter(json.loads(json.dumps(data.fingerprint())) if isinstance(data, Passes) else {})
        start = self._tracker.cursor.batches_done
        source = self._from_dataset(data, start) if isinstance(data, Passes) else self._from_iterable(data, start)
        try:
            with contextlib.closing(source):
                yield source
        finally:
            self._release_datasets()
            self._tracker.leave_loop()

    def _enter(self, fingerprint: dict[str, Any]) -> None:
        cursor = self._tracker.cursor
        stored = self._tracker.checkpoint
        if cursor.data is not None:
            raise ConfigError("run.batches is already in a loop; iterate a validation set directly, without the run")
        if self._tracker.replaying and stored.data is not None:
            self._tracker.refuse_change("data", stored.data, fingerprint)
            stored_key = stored.data_key or key_of(stored.data)
            if stored_key in stored.epochs:  # Data that has been mended keeps its shuffle.
                self._epochs[key_of(fingerprint)] = stored.epochs[stored_key]
            cursor.batches_done = stored.batches_done
        cursor.data = fingerprint
        cursor.data_key = key_of(fingerprint)

    def _from_dataset(self, data: Passes[Any], start: int) -> Generator[Any, None, None]:
        self._set_epoch(data, resuming=start > 0)
        self._tracker.arrive()  # Only now, since a snapshot on arrival must see the checkpoint's shuffle.
        with contextlib.closing(data.batches(start)) as batches:
            # Without lockstep only some workers may checkpoint when ready, so all load the data together before that.
            first = [] if comm.lockstep() else list(itertools.islice(batches, 1))
            self._on_ready()
            yield from itertools.chain(first, batches)

    def _from_iterable(self, data: Iterable[Any], start: int) -> Generator[Any, None, None]:
        if comm.size() > 1:
            duplicates.check_loader(data)
        if not start:
            self._tracker.arrive()
        self._fix_order(data, resuming=start > 0)
        world.on_pass = lambda dataset: self._set_epoch(dataset, resuming=start > 0)
        try:
            source = iter(data)
            first = list(itertools.islice(source, 1))
            batches: Iterator[Any] = itertools.chain(first, source)
            collections.deque(itertools.islice(batches, start), maxlen=0)  # Reads past the finished batches.
        finally:
            world.on_pass = None
        if not self._in_loop:  # Our own datasets and samplers share the rows out, and know their order.
            self._check_first(first, data, resuming=start > 0)
            if comm.size() > 1 and not start and not self._compared_all_rows:  # Once, since it reads every byte.
                self._compared_all_rows = True
                batches = duplicates.check_all(batches, data)
        self._tracker.arrive()  # Only now, because reading past the finished batches may draw random numbers.
        self._on_ready()
        yield from batches

    def _fix_order(self, data: object, *, resuming: bool) -> None:
        """Note the random state that `data` is about to shuffle by, or put it back."""
        states = self._random_states
        generator = data.generator if isinstance(data, torch.utils.data.DataLoader) else None
        if not resuming:
            states["loop"] = random_state()
            states["generator"] = generator and generator.get_state()
        elif "loop" in states:
            set_random_state(states["loop"])
            if generator is not None and states["generator"] is not None:
                generator.set_state(states["generator"])

    def _check_first(self, first: list[Any], data: object, *, resuming: bool) -> None:
        digest = duplicates.check_first(first, data)
        stored = self._tracker.checkpoint.first_batch
        if resuming and stored not in (None, digest) and not environment.accepts_changed_data():
            raise ConfigError(
                f"cannot resume within this {type(data).__name__}: it begins with other rows than it did, so going on "
                "would miss some and repeat others. Use fleet.distributed_loader, or shuffle with torch's, NumPy's or "
                "Python's global random numbers. To go on all the same, run with OARLOCK_ACCEPT_CHANGED_DATA=1"
            )
        self._tracker.cursor.first_batch = digest

    def _set_epoch(self, data: Any, *, resuming: bool) -> None:
        """Give a dataset the shuffle that it is due. A script that has skipped passes has not advanced it."""
        key = key_of(data.fingerprint())
        if key in self._in_loop:
            return
        remembered = self._epochs.get(key, 0)
        data.epoch = remembered if resuming else max(data.epoch, remembered)
        self._epochs[key] = data.epoch
        self._in_loop[key] = data
        self._seen[key] = data

    def _release_datasets(self) -> None:
        self._epochs |= {key: data.epoch for key, data in self._in_loop.items()}
        self._in_loop = {}


def key_of(fingerprint: dict[str, Any]) -> str:
    """What checkpoints know a dataset by."""
    lasting = {key: value for key, value in fingerprint.items() if key != CHECKS}
    return xxhash.xxh3_64_hexdigest(json.dumps(lasting, sort_keys=True).encode())
