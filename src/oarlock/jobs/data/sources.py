"""Decides which of the files that a job's paths match are its data."""

import functools
import os
from pathlib import Path

import xxhash

from oarlock.data.io.files import File, find_files
from oarlock.data.names import listed
from oarlock.errors import ConfigError
from oarlock.jobs.config import Job
from oarlock.jobs.folder import RunFolder
from oarlock.log import logger

_END_BYTES = 1 << 16


def separate(job: Job, out: Path) -> Job:
    """The job without what runs have written among its data, and without held-out files among its training files.

    A key that loses a file becomes the list of those that remain. The others stay as they were written.
    """
    job = job.model_copy(deep=True)
    held_out: dict[File, str] = {}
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
        elif key == "valid" or patterns != job.data.train:  # Otherwise the user asks for scores on the training rows.
            held_out |= dict.fromkeys(files, f"data.{key}")
        if len(files) < len(matches):
            setattr(job.data, key, [file.name for file in files])
    return job


def _without(files: list[File], held_out: dict[File, str]) -> list[File]:
    """`held_out` gives the key that names each file. A link to one, or a copy, is that file too."""
    sizes = {file.size for file in held_out} & {file.size for file in files}
    keys = {_signature(file): key for file, key in held_out.items() if file.size in sizes}
    leaked = {file: key for file in files if file.size in sizes and (key := keys.get(_signature(file)))}
    if not leaked:
        return files
    names = listed([file.name for file in leaked], 3)
    owners = " and ".join(sorted(set(leaked.values())))
    if len(leaked) == len(files):
        raise ConfigError(
            f"every training file is also in {owners} ({names}), so the scores would mean nothing. "
            "Hold out other files, or a fraction of the rows, as in --set data.test=0.1"
        )
    logger.info("Not training on %s, held out as %s.", names, owners)
    return [file for file in files if file not in leaked]


def _signature(file: File) -> tuple[int, int]:
    """The size, and a digest of both ends."""
    with file.open() as stream:
        start = stream.read(_END_BYTES)
        stream.seek(max(file.size - _END_BYTES, 0))
        return file.size, xxhash.xxh3_64_intdigest(start + stream.read())


class _Runs:
    """Finds the folders of runs above files: this job's `out`, and those of earlier jobs."""

    def __init__(self, out: Path) -> None:
        self._out = out.resolve()
        self._above = functools.cache(self._find_above)

    def hide(self, file: File, pattern: str) -> bool:
        """A path that leads into a run's folder, as the demo's does, gives the user's files there. No other does."""
        if file.filesystem is not None and not file.name.startswith("file://"):
            return False
        path = Path(file.path).resolve()
        for run in self._above(path.parent):
            if run.owns(path) or not Path(os.path.realpath(pattern.removeprefix("file://"))).is_relative_to(run.path):
                return True
        return False

    def _find_above(self, folder: Path) -> list[RunFolder]:
        outer = self._above(folder.parent) if folder.parent != folder else []
        run = RunFolder(folder)
        return [*outer, run] if folder == self._out or run.has_job() else outer
