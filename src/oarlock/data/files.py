"""Finding the files of a dataset."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, cast

import xxhash

from oarlock.errors import ConfigError, DataError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclasses.dataclass(frozen=True)
class File:
    """A local file, or one on an fsspec filesystem."""

    name: str
    path: str
    size: int
    filesystem: Any = None

    def open(self) -> BinaryIO:
        """Open the file's bytes as they are stored."""
        try:
            if self.filesystem is None:
                return Path(self.path).open("rb")
            return cast(BinaryIO, self.filesystem.open(self.path, "rb"))
        except OSError as error:
            raise DataError(f"{self.name}: cannot be opened: {error.strerror or error}") from error

    def sample_digest(self) -> str:
        """A digest of the first, middle and last 4 KiB."""
        state = xxhash.xxh64()
        with self.open() as file:
            for start in (0, self.size // 2, max(self.size - 4096, 0)):
                file.seek(start)
                state.update(file.read(4096))
        return state.hexdigest()


def find_files(paths: Paths) -> list[File]:
    """Every file that some paths, folders, globs or URLs stand for, once each and in sorted order."""
    patterns = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not patterns or not all(isinstance(pattern, str | os.PathLike) and pattern != "" for pattern in patterns):
        raise ConfigError(f"expected a file, a folder, a glob or a URL, or a list of them, not {paths!r}")
    found: dict[str, File] = {}
    for pattern in (os.fspath(each) for each in patterns):
        try:
            files = list(_remote(pattern) if re.match(r"[\w:+.-]+://", pattern) else _local(pattern))
        except FileNotFoundError as error:
            raise DataError(f"{error.filename or pattern}: there is no such file or folder") from None
        except OSError as error:
            raise DataError(f"{pattern}: cannot be listed: {error}") from error
        if not files:
            raise DataError(f"{pattern}: expected data files, found none (names that begin with . or _ are skipped)")
        found |= {file.path if file.filesystem is None else file.name: file for file in files}
    return [found[key] for key in sorted(found)]


def _is_data(relative: str) -> bool:
    """Whether a path below a folder is data, and not a marker, a checksum or a job's scratch space."""
    return not relative.endswith(".crc") and not any(part[0] in "._" for part in PurePosixPath(relative).parts)


def _local(pattern: str) -> Iterator[File]:
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (pathlib's raises on an unknown user)
    if path.is_dir():
        matches = [child for child in path.iterdir() if _is_data(child.name)]
    elif not path.exists() and glob.has_magic(pattern):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        matches = [match for match in matches if _is_data(match.name)]
    else:
        matches = [path]
    while matches:
        match = matches.pop()
        size = match.stat().st_size
        if match.is_dir():
            matches += [child for child in match.iterdir() if _is_data(child.name)]
        elif match.is_file():
            yield File(str(match), os.path.abspath(match), size)  # noqa: PTH100 (links keep their own names)
        else:
            raise DataError(f"{match}: is a pipe or a device, which can be read only once; save it to a file first")


def _remote(url: str) -> Iterator[File]:
    import fsspec

    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{url}: {error}") from error
    if glob.has_magic(path):
        matches = {name: info for name, info in filesystem.glob(path, detail=True).items() if _is_data(Path(name).name)}
    else:
        matches = {path: filesystem.info(path)}
    for match, about in matches.items():
        inside = {match: about}
        if about["type"] == "directory":
            below = filesystem.find(match, detail=True).items()
            inside = {name: info for name, info in below if _is_data(name.removeprefix(match).lstrip("/"))}
        for name, info in inside.items():
            yield File(filesystem.unstrip_protocol(name), name, info["size"] or 0, filesystem)
