"""Writing a model or a checkpoint."""

import contextlib
import glob
import itertools
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from oarlock.checkpoint import disk, manifest, nesting, redact
from oarlock.checkpoint.manifest import Manifest, Part
from oarlock.errors import ConfigError, PeerError, StoreError
from oarlock.overlap import overlapped
from oarlock.transport import storage

_OWN_FILE = re.compile(r"manifest\.(json|xxh128)|\w+(-removed)?-\d{5,}\.safetensors")


class Writer:
    """Fills a hidden folder, which takes the place of `path` only once it is complete and on disk."""

    def __init__(self, draft: Path, target: Path, contents: Manifest) -> None:
        self.draft = draft
        self.target = target
        self.manifest = contents

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, path: str | os.PathLike[str], kind: manifest.Kind, meta: Mapping[str, Any] | None = None
    ) -> Iterator["Writer"]:
        disk.check_local(Path(path))
        target = Path(path).resolve()
        if not isinstance(meta, Mapping | None):
            raise ConfigError(f"meta is {meta!r}; it must be a dict of JSON values")
        if nesting.too_deep(meta, nesting.LIMIT - 1):
            raise ConfigError(f"meta is nested {nesting.LIMIT} levels deep or more; flatten it")
        plain = redact.commands(manifest.plain(dict(meta or {}), "meta"))
        disk.check_claim(target)
        draft = disk.sibling(target, f"draft-{secrets.token_hex(4)}")
        try:
            _check_replaceable(target)
            for abandoned in target.parent.glob(f".{glob.escape(target.name)}.draft-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            draft.mkdir(parents=True)
            writer = cls(draft, target, Manifest(kind=kind, meta=plain))
            yield writer
            if any(table.dtype != "float32" or table.has_penalty for table in writer.manifest.tables.values()):
                writer.manifest.version = 2
            fields = writer.manifest.model_dump()
            if nesting.too_deep(fields):
                raise ConfigError(f"cannot write {path}: a state dict is nested too deeply; flatten it")
            text = json.dumps(fields, indent=1).encode()
            disk.write_synced(draft / manifest.NAME, text)
            disk.write_synced(draft / manifest.CHECKSUM_NAME, f"{manifest.checksum(text)}\n".encode())
            disk.replace_folder(draft, target)
        except OSError as error:
            fault = f"cannot write {path}: {error.strerror or error}. What was stored before is untouched"
            disk.check_claim(target)
            if storage.is_transient(error):
                raise PeerError(f"{fault}; check its storage, and run again") from None
            raise StoreError(f"{fault}; free some space or choose another place, and run again") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def add_part(self, stem: str, data: bytes) -> Part:
        return _write_part(self.draft, stem, data)

    def add_pieces(self, stem: str, pieces: Iterable[Mapping[str, NDArray[Any]]]) -> tuple[list[Part], int]:
        """Write a part for each piece of a table. Returns them and the number of ids."""
        added = list(write_pieces(self.draft, stem, pieces))
        return [part for part, _ in added], sum(count for _, count in added)


def write_pieces(
    draft: Path, stem: str, pieces: Iterable[Mapping[str, NDArray[Any]]], first: int = 0, stride: int = 1
) -> Iterator[tuple[Part, int]]:
    """Write parts `first`, `first + stride` and so on, and yield each with its number of ids."""

    def write(numbered: tuple[int, Mapping[str, NDArray[Any]]]) -> tuple[Part, int]:
        number, piece = numbered
        return _write_part(draft, f"{stem}-{number:05}", safetensors.numpy.save(dict(piece))), len(piece["ids"])

    return overlapped(write, zip(itertools.count(first, stride), pieces))


def _write_part(draft: Path, stem: str, data: bytes) -> Part:
    part = Part(file=f"{stem}.safetensors", bytes=len(data), xxh128=manifest.checksum(data))
    disk.write_synced(draft / part.file, data)
    return part


class Series:
    """Cuts and joins pieces of any size into parts of `part_bytes`, and a smaller last one."""

    def __init__(self, writer: Writer, stem: str, part_bytes: int) -> None:
        self._writer = writer
        self._stem = stem
        self._part_bytes = part_bytes
        self._held: list[Mapping[str, NDArray[Any]]] = []
        self._parts: list[Part] = []
        self._count = 0

    def add(self, piece: Mapping[str, NDArray[Any]]) -> None:
        while rows := len(piece["ids"]):
            full = max(self._part_bytes * rows // sum(array.nbytes for array in piece.values()), 1)
            taken = min(rows, full - self._count % full)
            self._held.append({name: array[:taken] for name, array in piece.items()})
            piece = {name: array[taken:] for name, array in piece.items()}
            self._count += taken
            if not self._count % full:
                self._flush()

    def close(self) -> tuple[list[Part], int]:
        """The parts, and the number of ids in them."""
        self._flush()
        return self._parts, self._count

    def _flush(self) -> None:
        if held := self._held:
            self._held = []
            data = safetensors.numpy.save({name: np.concatenate([piece[name] for piece in held]) for name in held[0]})
            self._parts.append(self._writer.add_part(f"{self._stem}-{len(self._parts):05}", data))


def _check_replaceable(target: Path) -> None:
    """Replacing a folder deletes it, so it must hold nothing but our own files."""
    if not target.exists():
        return
    names = [entry.name for entry in target.iterdir()] if target.is_dir() else [target.name]
    ours = (target / manifest.CHECKSUM_NAME).exists()
    if foreign := [name for name in names if not ours or not _OWN_FILE.fullmatch(name)]:
        raise StoreError(f"saving to {target} would delete {foreign[0]}, which is not Oarlock's; choose another path")
