"""Finding the files of a dataset."""

import dataclasses
import fnmatch
import functools
import glob
import io
import os
import posixpath
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, cast
from urllib.parse import unquote

import xxhash

from oarlock.data.io import frames, lakes, remote
from oarlock.data.io.reopening import ReopeningFile
from oarlock.errors import ConfigError, DataError, OarlockError, PeerError
from oarlock.transport import storage

FilesOrTable = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Any
"""One path or several, or a table in memory."""

_TAGS = ("ETag", "etag", "md5Hash", "crc32c", "content_md5", "sha", "blob_id")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modificationTime", "created")


@dataclasses.dataclass(frozen=True)
class File:
    """A local file, one on an fsspec filesystem, or a table in memory that stands for a Parquet file.

    Attributes:
        name: What to call it in a message.
        written: When it was last written, in the storage's own terms.
        tag: The storage's digest of its content, if it keeps one.
        partition: The columns that its folders or its table's log give it, with their text.
        kept_rows: Whether each row is still in its Delta table, if some are not.
        renamed: Its Delta table's name for each stored column, if it maps them.
    """

    name: str
    path: str
    size: int
    filesystem: Any = None
    written: str = ""
    tag: str = ""
    partition: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    kept_rows: Any = dataclasses.field(default=None, compare=False)
    renamed: dict[str, str] | None = dataclasses.field(default=None, compare=False)
    content: bytes | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def local(cls, path: Path) -> "File":
        status = path.stat()
        absolute = os.path.abspath(path)  # noqa: PTH100 (links keep their own names)
        return cls(
            str(path), absolute, status.st_size, written=str(int(status.st_mtime)), partition=_partition(absolute)
        )

    @classmethod
    def remote(cls, filesystem: Any, path: str, info: Mapping[str, Any]) -> "File":
        written = next((str(info[key]) for key in _TIMES if info.get(key)), "")
        tag = next((str(info[key]) for key in _TAGS if info.get(key)), "")
        return cls(
            filesystem.unstrip_protocol(path), path, info["size"] or 0, filesystem, written, tag, _partition(path)
        )

    @property
    def is_local(self) -> bool:
        return self.filesystem is None and self.content is None

    def open(self) -> BinaryIO:
        """Open the file's bytes as they are stored."""
        try:
            if self.content is not None:
                return io.BytesIO(self.content)
            if self.filesystem is None:
                return io.BufferedReader(ReopeningFile(self.path, self.name))
            return remote.open_file(self.filesystem, self.path, self.size, self.tag + self.written)
        except OSError as error:
            raise DataError(f"{self.name}: cannot be opened: {error.strerror or error}") from error


def find_files(paths: FilesOrTable, as_given: bool = False) -> list[File]:
    """Every file that some paths, folders, globs or URLs stand for, once each and in sorted order.

    With `as_given` that holds only within each of the paths, and they keep their order and their repeats.
    Tables in memory may stand in place of the paths.
    """
    is_one = isinstance(paths, str | os.PathLike) or frames.is_table(paths) or not isinstance(paths, Iterable)
    patterns: list[Any] = [paths] if is_one else list(cast(Any, paths))
    tables = [_in_memory(table, number) for number, table in enumerate(filter(frames.is_table, patterns))]
    if tables and len(tables) == len(patterns):
        return tables
    if not patterns or not all(isinstance(pattern, str | os.PathLike) and pattern != "" for pattern in patterns):
        raise ConfigError(
            "expected a file, a folder, a glob, a URL or a table in memory, or a list of either paths or tables, "
            f"not {reprlib.repr(paths)}"
        )
    found: list[File] = []
    for pattern in map(os.fspath, patterns):
        files = _listing(pattern, functools.partial(_matches, pattern))
        if not files:
            raise DataError(f"{pattern}: expected data files, found none (names that begin with . or _ are skipped)")
        found += _distinct(files)
    found = _listing(os.fspath(patterns[0]), functools.partial(_current, found))
    return found if as_given else _distinct(found)


def unreadable(where: str, error: BaseException) -> OarlockError:
    """The error for a file whose bytes ran out or made no sense."""
    if storage.is_transient(error):  # From a file of unknown size, which cannot be read again from where it failed.
        return PeerError(f"cannot read {where}: {error}. Check its storage, and run again")
    return DataError(f"{where}: expected more data, but the file is cut off or damaged ({error})")


def _matches(pattern: str) -> list[File]:
    return list(_remote(pattern) if re.match(r"[\w:+.-]+://", pattern) else _local(pattern))


def _listing(pattern: str, action: Callable[[], list[File]]) -> list[File]:
    try:
        return storage.retrying(action, pattern)
    except FileNotFoundError as error:
        raise DataError(f"{error.filename or pattern}: there is no such file or folder") from None
    except OSError as error:
        raise DataError(f"{pattern}: cannot be listed: {error}") from error


def _in_memory(table: Any, number: int) -> File:
    name = f"table {number + 1}" if number else "the table"
    content = frames.to_parquet(table, name)
    return File(name, name, len(content), tag=xxhash.xxh3_64_hexdigest(content), content=content)


def _partition(path: str) -> dict[str, str]:
    """The columns that Hive and Spark write as folders called `key=value`."""
    folders = (folder.partition("=") for folder in path.split("/")[:-1])
    values = {unquote(key): unquote(value) for key, equals, value in folders if key and equals}
    return {key: "" if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in values.items()}


def _current(files: list[File]) -> list[File]:
    """Drop the files that a Delta table has removed, and give its others what its log says about them."""
    # A link may lead into a table from outside it, or out of one.
    ways = {file: (file.path, file.path if file.filesystem else os.path.realpath(file.path)) for file in files}
    stored = [(file.filesystem, path) for file in files for path in ways[file]]
    parents = {(filesystem, posixpath.dirname(path)) for filesystem, path in stored if path.endswith(".parquet")}
    listed = {path for _, path in stored}
    for filesystem, root in lakes.delta_roots(parents):
        entries = lakes.read_log(filesystem, root)
        if missing := [path for path in entries if path not in listed and not lakes.exists(filesystem, path, root)]:
            raise DataError(f"{root}: the Delta table has {missing[0]}, which is not in its folder; restore or copy it")
        current = []
        for file in files:
            if found := [entries[path] for path in ways[file] if path in entries]:
                current.append(dataclasses.replace(file, **found[0]._asdict()))
            elif not any(path.startswith(f"{root}/") for path in ways[file]):
                current.append(file)
        files = current
        if not files:
            raise DataError(f"{root}: expected data files, found only some that the Delta table has removed")
    return files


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
    # As in Spark, `_key=value` is a partition.
    hidden = [part for part in PurePosixPath(path).parts if part[0] == "." or (part[0] == "_" and "=" not in part)]
    return not path.endswith((".crc", "_$folder$")) and all(
        any(fnmatch.fnmatchcase(part, own) for own in asked) for part in hidden
    )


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
    # fsspec keeps its listings for the life of the process, and an endless job must see what has arrived since.
    filesystem.invalidate_cache()
    filesystem.dircache.clear()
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
            if not name.endswith("/"):  # Object stores mark a folder with an empty object.
                yield File.remote(filesystem, name, info)
