"""Keeps the newest model of a folder loaded."""

import contextlib
import re
import time
from pathlib import Path
from typing import NamedTuple

from oarlock.checkpoint import Reader, manifest
from oarlock.errors import ConfigError, OarlockError, StoreError
from oarlock.jobs.folder import RunFolder
from oarlock.log import logger
from oarlock.serving import loading
from oarlock.serving.version import Module, Version

_RETRY_SECONDS = 60.0


class Entry(NamedTuple):
    """A model's or a run's folder, and when its model was written. `stamp` tells apart models of one date."""

    path: Path
    written: float
    stamp: tuple[Path, int]


class Follower:
    """`path` is a model or a run, which may be replaced, or a folder to which they are added.

    Attributes:
        version: The model to serve. `update` replaces it in one step.
    """

    def __init__(self, path: Path, module: Module, device: str, shared_folder: Path | None) -> None:
        self._path = path
        self._module = module
        self._shared_folder = shared_folder
        self._last_try: object = None
        entries = self._in_order(self._entries())
        if not entries:
            raise ConfigError(f"{path} is no model or finished run, and holds none; give what `oarlock train` wrote")
        while True:
            self.entry = entries.pop()
            try:
                self.version = Version.load(self.entry.path, module, device, shared_folder)
                return
            except StoreError as error:
                if not entries:
                    raise
                logger.warning("%s; looking for an earlier model", error)

    def update(self) -> int:
        """Take each model that is newer than the served one. Return how many could not be taken."""
        entries = self._in_order({self.entry, *self._entries()})
        served = entries.index(self.entry)
        # What replaces the served model may be older, as after `rsync -a` or when a link is pointed back.
        newer = [entry for entry in entries[:served] if entry.path == self.entry.path] + entries[served + 1 :]
        # After a failure, nothing is read again until a file has changed or the next minute has begun.
        attempt = (list(map(_file_stamps, newer)), time.monotonic() // _RETRY_SECONDS)
        if attempt == self._last_try:
            return 0
        self._last_try = attempt
        failures = 0
        for entry in newer:
            try:
                self.version = self._load(entry.path)
            except Exception as error:  # Even a user's module may raise, and the old model still works.
                failures += 1
                logger.error(
                    "still serving %s: %s", self.entry.path, error, exc_info=not isinstance(error, OarlockError)
                )
            else:
                self.entry = entry
                logger.info("serving %s", entry.path)
        return failures

    def _load(self, path: Path) -> Version:
        reader = Reader(loading.locate(path))
        if reader.manifest.parent is not None and reader.manifest.parent.id == self.version.id:
            return self.version.after(reader)
        return Version.load(path, self._module, self.version.device.type, self._shared_folder)

    def _entries(self) -> list[Entry]:
        itself = _entry(self._path)
        if itself is not None or RunFolder(self._path).has_job():
            return [itself] if itself else []
        # What is still being written has a name that begins with a dot.
        return [entry for path in self._path.glob("[!._]*") if (entry := _entry(path)) is not None]

    def _in_order(self, entries: set[Entry] | list[Entry]) -> list[Entry]:
        """Oldest first: by name if every name has a number, since copying changes file times, and else by time."""
        if all(re.search(r"\d", entry.path.name) for entry in entries):
            return sorted(entries, key=lambda entry: (_natural(entry.path.name), entry.written))
        return sorted(entries, key=lambda entry: (entry.written, _natural(entry.path.name)))


def _entry(path: Path) -> Entry | None:
    run = RunFolder(path)
    if run.has_job() and not run.metrics.exists():  # With early stopping, its model is only the best so far.
        return None
    try:
        file = (loading.locate(path) / manifest.NAME).resolve()
        status = file.stat()
    except OSError:
        return None
    return Entry(path, status.st_mtime, (file, status.st_ctime_ns))


def _natural(name: str) -> str:
    """Puts 9 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _file_stamps(entry: Entry) -> list[tuple[Path, int]]:
    with contextlib.suppress(OSError):
        return sorted((file, file.stat().st_ctime_ns) for file in loading.locate(entry.path).iterdir())
    return []
