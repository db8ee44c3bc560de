"""What tells some files from others, so that a run does not resume on other data. Folders may move."""

import functools
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import xxhash

from oarlock.checkpoint import redact
from oarlock.data.io.files import File
from oarlock.data.names import Header

CHECKS = "checks"
"""The key of the part of a fingerprint that older checkpoints lack. It is compared where both sides have it."""

_MOST_READ = 8 << 30  # Of more data than this, the largest files are known by when they were last written.
_SCRIPTS = (".py", ".sh", ".bash", ".awk", ".sed", ".pl", ".rb", ".js", ".jq", ".r", ".lua")


def fingerprint(files: Sequence[File], scripts: Sequence[Path] = ()) -> dict[str, Any]:
    """The fingerprint of some files, and of the `scripts` that filter them, as JSON."""
    sampled = files[:: -(-len(files) // 32)]
    return {
        # Models and checkpoints store this, and the path of a file on the web may end in a signature.
        "files": [PurePath(redact.url(file.path)).name for file in files],
        "sizes": [file.size for file in files],
        "content": xxhash.xxh64_hexdigest("".join(map(_sample_digest, sampled)).encode()),
        CHECKS: {
            "versions": _versions(files),
            "scripts": {path.name: _version(File.local(path), read=True) for path in scripts},
        },
    }


def table_digest(files: Sequence[File], columns: Header) -> str | None:
    """A digest of what the files' folders and logs say about `columns`, if they say anything."""
    facts = [[{key: text for key, text in file.partition.items() if key in columns}, file.renamed] for file in files]
    if not any(map(any, facts)) and all(file.kept_rows is None for file in files):
        return None
    state = xxhash.xxh3_64(json.dumps(facts, sort_keys=True).encode())
    for file in files:
        state.update(b"all" if file.kept_rows is None else file.kept_rows.tobytes())
    return state.hexdigest()


def changed_checks(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A line for each change that the checks of two fingerprints show."""
    if not before.get(CHECKS) or not now.get(CHECKS):
        return []
    old = before[CHECKS]
    new = now[CHECKS]
    lines = []
    if before["files"] == now["files"] and before["sizes"] == now["sizes"]:
        for name, was, is_now in zip(now["files"], old["versions"], new["versions"], strict=True):
            kind = was.partition(":")[0]
            if was != is_now and is_now.startswith(kind):  # Data that has moved to other storage has another kind.
                lines.append(f"{name} has a new date" if kind == "time" else f"the content of {name} has changed")
    for name, version in old["scripts"].items():
        if new["scripts"].get(name, version) != version:
            lines.append(f"{name}, which pipe_command uses, has changed")
    if not lines and old.get("table") != new.get("table") and before["files"] == now["files"]:
        lines.append("a partition's value has changed, or the table's log has deleted rows or renamed columns")
    if old.get("encoding") != new.get("encoding"):
        lines.append(f"the encoding was {old.get('encoding') or 'UTF-8'} and is now {new.get('encoding') or 'UTF-8'}")
    if not lines and old.get("output") != new.get("output") and before["content"] == now["content"]:
        lines.append("pipe_command writes other rows than it did")
    return lines


def scripts_of(command: str | None, folder: str | None) -> list[Path]:
    """The files that a filter's command names, and the scripts beside them that those name or import."""
    if not command:
        return []
    base = Path(folder or ".")
    inputs = re.sub(r"(>>?|\btee( +-a)?\b|--?(log|out)[\w-]*[= ]) *\S+", " ", command)  # It may write to these.
    try:
        words = shlex.split(inputs)
    except ValueError:
        words = []
    names = dict.fromkeys([*words, *_words(inputs)])
    found = [path for name in names for path in _meanings(base, name) if _is_input(path)]
    for script in found:  # It grows on the way.
        if script.suffix.lower() in _SCRIPTS and script.stat().st_size < 1 << 20:
            names = dict.fromkeys(_words(script.read_text(errors="replace")))
            paths = (path for name in names for place in (script.parent, base) for path in _meanings(place, name))
            for path in paths:
                if path.suffix.lower() in _SCRIPTS and path not in found and _is_input(path):
                    found.append(path)
    return found


def _words(text: str) -> list[str]:
    return re.findall(r"[\w~./-]*\w", text)


def _meanings(folder: Path, word: str) -> list[Path]:
    """A word may be a path or a Python module."""
    return [folder / os.path.expanduser(word), folder / f"{word.strip('.').replace('.', '/')}.py"]  # noqa: PTH111


def _is_input(path: Path) -> bool:
    """An interpreter is not one: it differs from host to host, and is upgraded."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113 (pathlib's raises on a long name)
        return False
    return path.parent.name != "bin" or path.suffix.lower() in _SCRIPTS


def _versions(files: Sequence[File]) -> list[str]:
    versions = [""] * len(files)
    room = _MOST_READ
    for number in sorted(range(len(files)), key=lambda number: files[number].size):
        file = files[number]
        room -= file.size * (16 if file.filesystem else 1)  # A network is slower.
        versions[number] = _version(file, read=room >= 0)
    return versions


def _version(file: File, read: bool) -> str:
    """Something that changes with any byte of a file."""
    if file.tag:
        return f"tag:{file.tag}"
    if not read:
        return f"time:{file.written}"
    if file.filesystem or file.size < 1 << 20:
        return _digest(file)
    status = Path(file.path).stat()
    return _remembered_digest(file, status.st_ino, status.st_ctime_ns)


def _digest(file: File) -> str:
    state = xxhash.xxh3_64()
    with file.open() as stored:
        while data := stored.read(1 << 20):
            state.update(data)
    return f"xxh3:{state.hexdigest()}"


@functools.lru_cache(maxsize=8192)
def _remembered_digest(file: File, inode: int, changed: int) -> str:
    return _digest(file)


def _sample_digest(file: File) -> str:
    """A digest of a small local file, or of stretches of any other. Checkpoints know a dataset's shuffle by it."""
    count, length = (3, 4096) if file.filesystem else (64, 16384)
    if file.filesystem is None and file.size <= 8 << 20:
        count = 1
        length = file.size
    state = xxhash.xxh3_64()
    with file.open() as stored:
        for k in range(count):
            stored.seek(max(file.size - length, 0) * k // max(count - 1, 1))
            state.update(stored.read(length))
    return state.hexdigest()
