"""Tables whose folders hold more than their rows. Delta Lake's log is read, and Iceberg and Hudi are refused."""

import collections
import contextlib
import functools
import glob
import json
import posixpath
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from oarlock.errors import ConfigError, DataError

_LOG = "_delta_log"
_MOST_ASKED = 4
# A file that shows the folder two levels above it to be a Delta, Hudi or Iceberg table.
_TABLE_MARK = re.compile(rf"(.*)/({_LOG}/[^/]+|\.hoodie/[^/]+|metadata/[^/]*\.metadata\.json[^/]*)")


class Entry(NamedTuple):
    """What a Delta table's log says about one of its files. These are fields of `File`."""

    partition: dict[str, str]
    kept_rows: Any
    renamed: dict[str, str] | None


def delta_roots(folders: Iterable[tuple[Any, str]]) -> list[tuple[Any, str]]:
    """The Delta tables that some folders lie in. An Iceberg or Hudi table is an error.

    Each folder and each table comes with its fsspec filesystem, or None for the local one.
    """
    roots = []
    seen = set()
    asked = collections.Counter[str]()
    tables_matching = functools.cache(_tables_matching)
    for filesystem, folder in sorted(folders, key=lambda pair: pair[1]):
        while folder.strip("/") and (filesystem, folder) not in seen:
            seen.add((filesystem, folder))
            # `key=value` may be a table, or one of thousands of partitions. Asking about a remote folder costs
            # requests, so after the first few, one listing answers for all that differ only in their values.
            pattern = re.sub("=[^/]*", "=*", glob.escape(folder))
            is_cheap = filesystem is None or asked[pattern] < _MOST_ASKED
            may_be_table = is_cheap or folder in tables_matching(filesystem, pattern)
            if may_be_table and _is_delta(_or_local(filesystem), folder):
                roots.append((filesystem, folder))
                break
            asked[pattern] += 1
            folder = posixpath.dirname(folder)
    return roots


def exists(filesystem: Any, path: str, root: str) -> bool:
    """Whether a file that the log names is in the table's folder. Those of a shallow clone are not."""
    return path.startswith(f"{root}/") and bool(_or_local(filesystem).exists(path))


def read_log(filesystem: Any, root: str) -> dict[str, Entry]:
    """The files that a Delta table has now, by their paths."""
    try:
        import deltalake
    except ImportError:
        raise ConfigError(f"{root} is a Delta Lake table; to read it, run: pip install 'oarlock[delta]'") from None
    import pyarrow as pa

    try:
        with _on_disk(filesystem, root) as folder:
            table = deltalake.DeltaTable(folder)
            files = pa.table(table.get_add_actions())
            masks = {}
            if "deletionVectors" in (table.protocol().reader_features or ()):
                if filesystem is not None:
                    _copy(filesystem, root, filesystem.glob(f"{root}/**/deletion_vector_*.bin"), folder)
                uris, vectors = pa.table(table.deletion_vectors()).columns
                for uri, vector in zip(uris.to_pylist(), vectors, strict=True):
                    masks[posixpath.basename(unquote(uri))] = vector.values.to_numpy(zero_copy_only=False)
    except deltalake.exceptions.DeltaError as error:
        raise DataError(f"{root}: the log of this Delta table cannot be read: {error}") from None
    renamed = None
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        renamed = dict(_mapped_names(json.loads(table.schema().to_json()), "", ""))
    entries = {}
    for file in files.select([name for name in ("path", "partition") if name in files.column_names]).to_pylist():
        path = unquote(file["path"])
        values = {key: "" if value is None else str(value) for key, value in (file.get("partition") or {}).items()}
        whole_path = _or_local(filesystem)._strip_protocol(path) if ":/" in path else posixpath.join(root, path)
        entries[whole_path] = Entry(values, masks.get(posixpath.basename(path)), renamed)
    return entries


def _or_local(filesystem: Any) -> Any:
    import fsspec

    return filesystem or fsspec.filesystem("file")


def _tables_matching(filesystem: Any, pattern: str) -> set[str]:
    """The folders that match a glob and are tables of any kind.

    The dataset's own files cannot tell: they leave out hidden folders, and whatever the user's glob does not match.
    """
    marks = map(_TABLE_MARK.fullmatch, filesystem.glob(f"{pattern}/*/*"))
    return {mark[1] for mark in marks if mark}


def _is_delta(filesystem: Any, folder: str) -> bool:
    """Whether a folder is a Delta table. It raises if the folder is a table of another kind."""
    if filesystem.isdir(f"{folder}/{_LOG}"):
        return True
    kind = None
    if filesystem.isdir(f"{folder}/.hoodie"):
        kind = "Hudi"
    elif filesystem.isdir(f"{folder}/metadata") and filesystem.glob(f"{folder}/metadata/*.metadata.json*"):
        kind = "Iceberg"
    if kind:
        raise DataError(
            f"{folder}: is an Apache {kind} table, which is not read: its folder also holds rows that have been "
            "deleted or replaced. Export the table to Parquet, or give the dataset its rows as an Arrow table"
        )
    return False


@contextlib.contextmanager
def _on_disk(filesystem: Any, root: str) -> Iterator[str]:
    """A local folder with the table's log. deltalake has neither fsspec's protocols nor its credentials."""
    if filesystem is None:
        yield root
        return
    start = ""
    with contextlib.suppress(FileNotFoundError, ValueError):
        start = f"{json.loads(filesystem.cat_file(f'{root}/{_LOG}/_last_checkpoint'))['version']:020}"
    names = {path: posixpath.basename(path) for path in filesystem.find(f"{root}/{_LOG}")}
    with tempfile.TemporaryDirectory(prefix="oarlock-delta-") as folder:
        _copy(
            filesystem,
            root,
            [path for path, name in names.items() if not (name[:20].isdigit() and name < start)],
            folder,
        )
        yield folder


def _copy(filesystem: Any, root: str, paths: list[str], folder: str) -> None:
    for path in paths:
        target = Path(folder, posixpath.relpath(path, root))
        if path.endswith("/") or not target.resolve().is_relative_to(Path(folder).resolve()):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(filesystem.cat_file(path))


def _mapped_names(kind: Any, stored: str, shown: str) -> Iterator[tuple[str, str]]:
    """The stored name of each column and field, and the name that the table shows."""
    while isinstance(kind, dict) and kind["type"] == "array":
        kind = kind["elementType"]
    if not isinstance(kind, dict) or kind["type"] != "struct":
        yield stored[1:], shown[1:]
        return
    for field in kind["fields"]:
        physical = field["metadata"]["delta.columnMapping.physicalName"]
        yield from _mapped_names(field["type"], f"{stored}.{physical}", f"{shown}.{field['name']}")
