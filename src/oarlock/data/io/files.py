"""Finding the files of a dataset."""

import dataclasses
import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, cast

from oarlock.errors import ConfigError, DataError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_TAGS = ("ETag", "etag", "md5Hash", "crc32c", "content_md5", "sha", "blob_id")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modificationTime", "created")


@dataclasses.dataclass(frozen=True)
class File:
    """A local file, or one on an fsspec filesystem.

    Attributes:
        name: What to call it in a message.
        written: When it was last written, in the storage's own terms.
        tag: The storage's digest of its content, if it keeps one.
    """

    name: str
    path: str
    size: int
    filesystem: Any = None
    written: str = ""
    tag: str = ""

    @classmethod
    def local(cls, path: Path) -> "File":
        status = path.stat()
        absolute = os.path.abspath(path)  # noqa: PTH100 (links keep their own names)
        return cls(str(path), absolute, status.st_size, written=str(int(status.st_mtime)))

    @classmethod
    def remote(cls, filesystem: Any, path: str, info: Mapping[str, Any]) -> "File":
        written = next((str(info[key]) for key in _TIMES if info.get(key)), "")
        tag = next((str(info[key]) for key in _TAGS if info.get(key)), "")
        return cls(filesystem.unstrip_protocol(path), path, info["size"] or 0, filesystem, written, tag)

    def open(self) -> BinaryIO:
        """Open the file's bytes as they are stored."""
        try:
            if self.filesystem is None:
                return Path(self.path).open("rb")
            return cast(BinaryIO, self.filesystem.open(self.path, "rb"))
        except OSError as error:
            raise DataError(f"{self.name}: cannot be opened: {error.strerror or error}") from error


def find_files(paths: Paths, as_given: bool = False) -> list[File]:
    """Every file that some paths, folders, globs or URLs stand for, once each and in sorted order.

    With `as_given` that holds only within each of the paths, and they keep their order and their repeats.
    """
    patterns = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not patterns or not all(isinstance(pattern, str | os.PathLike) and pattern != "" for pattern in patterns):
        raise ConfigError(f"expected a file, a folder, a glob or a URL, or a list of them, not {paths!r}")
    found: list[File] = []
    for pattern in (os.fspath(each) for each in patterns):
        try:
            files = list(_remote(pattern) if re.match(r"[\w:+.-]+://", pattern) else _local(pattern))
        except FileNotFoundError as error:
            raise DataError(f"{error.filename or pattern}: there is no such file or folder") from None
        except OSError as error:
            raise DataError(f"{pattern}: cannot be listed: {error}") from error
        if not files:
            raise DataError(f"{pattern}: expected data files, found none (names that begin with . or _ are skipped)")
        found += _distinct(files)
    return found if as_given else _distinct(found)


def _distinct(files: Iterable[File]) -> list[File]:
    """Sorted, with one name for each file: its own, if links lead to it too."""
    named = {file.name if file.filesystem else file.path: file for file in files}
    real = {name: name if file.filesystem else os.path.realpath(name) for name, file in named.items()}
    chosen: dict[str, str] = {}
    for name in sorted(named, key=lambda name: (name != real[name], name.count("/"), name)):
        chosen.setdefault(real[name], name)
    return [named[name] for name in sorted(chosen.values())]


def _is_data(path: str, pattern: str = "") -> bool:
    """Whether a path is data, and not a marker, a checksum or a job's scratch space.

    A name that begins with `.` or `_` counts only where a part of the glob `pattern` begins so and matches it.
    """
    asked = [part for part in PurePosixPath(pattern).parts if part[0] in "._"]
    hidden = [part for part in PurePosixPath(path).parts if part[0] in "._"]
    return not path.endswith(".crc") and all(any(fnmatch.fnmatchcase(part, own) for own in asked) for part in hidden)


def _local(pattern: str) -> Iterator[File]:
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (pathlib's raises on an unknown user)
    matches = [path]
    if not path.exists() and glob.has_magic(pattern):
        found = glob.glob(str(path), recursive=True)  # noqa: PTH207
        matches = [Path(match) for match in found if _is_data(match, str(path))]
    for match in matches:
        yield from _below(match, frozenset())


def _below(path: Path, parents: frozenset[Path]) -> Iterator[File]:
    file = File.local(path)
    if path.is_file():
        yield file
    elif not path.is_dir():
        raise DataError(f"{path}: is a pipe or a device, which can be read only once; save it to a file first")
    elif (real := path.resolve()) not in parents:  # A link may lead back up.
        for child in path.iterdir():
            if _is_data(child.name):
                yield from _below(child, parents | {real})


def _remote(url: str) -> Iterator[File]:
    import fsspec

    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{url}: {error}") from error
    if glob.has_magic(path):
        matches = {name: info for name, info in filesystem.glob(path, detail=True).items() if _is_data(name, path)}
    else:
        matches = {path: filesystem.info(path)}
    for match, about in matches.items():
        inside = {match: about}
        if about["type"] == "directory":
            below = filesystem.find(match, detail=True).items()
            inside = {name: info for name, info in below if _is_data(name.removeprefix(match).lstrip("/"))}
        for name, info in inside.items():
            yield File.remote(filesystem, name, info)
