"""Decides which of the files that a job's paths match are its data."""

import functools
import os
from collections.abc import Hashable
from pathlib import Path

from oarlock.data.io.files import File, find_files
from oarlock.data.names import listed
from oarlock.errors import ConfigError
from oarlock.jobs.config import Job
from oarlock.jobs.folder import RunFolder
from oarlock.log import logger


def separate(job: Job, out: Path) -> Job:
    """The job without what runs have written among its data, and without held-out files among its training files.

    A key that loses a file becomes the list of those that remain. The others stay as they were written.
    """
    job = job.model_copy(deep=True)
    held_out: dict[Hashable, str] = {}
    for key in ("test", "valid", "train"):
        patterns = getattr(job.data, key)
        if not isinstance(patterns, list):
            continue
        matches = [(file, pattern) for pattern in patterns for file in find_files(pattern)]
        runs = _Runs(out)
        files = [file for file, pattern in matches if not runs.hide(file, pattern)]
        if not files:
            raise ConfigError(f"data.{key}: {listed(patterns)} holds nothing but a run's own files; name the data")
        if key == "train":
            files = _without(files, held_out)
        else:
            held_out |= dict.fromkeys(map(_identity, files), f"data.{key}")
        if len(files) < len(matches):
            setattr(job.data, key, [file.name for file in files])
    return job


def _without(files: list[File], held_out: dict[Hashable, str]) -> list[File]:
    if not held_out:
        return files
    keys = [held_out.get(_identity(file)) for file in files]
    kept = [file for file, key in zip(files, keys, strict=True) if key is None]
    if len(kept) < len(files):
        names = listed([file.name for file, key in zip(files, keys, strict=True) if key], 3)
        owners = " and ".join(sorted(set(filter(None, keys))))
        if not kept:
            raise ConfigError(
                f"every training file is also in {owners} ({names}), so the scores would mean nothing. "
                "Hold out other files, or a fraction of the rows, as in --set data.test=0.1"
            )
        logger.info("Not training on %s, held out as %s.", names, owners)
    return kept


def _identity(file: File) -> Hashable:
    """The same for every name of a file, links included."""
    if file.filesystem is not None:
        return file.name
    status = Path(file.path).stat()
    return status.st_dev, status.st_ino


class _Runs:
    """Finds the folders of runs above files: this job's `out`, and those of earlier jobs."""

    def __init__(self, out: Path) -> None:
        self._out = out.resolve()
        self._above = functools.cache(self._find_above)

    def hide(self, file: File, pattern: str) -> bool:
        """A path that leads into a run's folder, as the demo's does, gives the user's files there. No other does."""
        if file.filesystem is not None:
            return False
        path = Path(file.path).resolve()
        for run in self._above(path.parent):
            if run.owns(path) or not Path(os.path.realpath(pattern)).is_relative_to(run.path):
                return True
        return False

    def _find_above(self, folder: Path) -> list[RunFolder]:
        outer = self._above(folder.parent) if folder.parent != folder else []
        run = RunFolder(folder)
        return [*outer, run] if folder == self._out or run.has_job() else outer
