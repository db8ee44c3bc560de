"""Writing a model or a checkpoint."""

import contextlib
import glob
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from oarlock.errors import ConfigError, StoreError
from oarlock.store import disk, manifest
from oarlock.store.manifest import Manifest, Part


class Writer:
    """Fills a hidden folder, which takes the place of `path` only once it is complete and on disk."""

    def __init__(self, draft: Path, contents: Manifest) -> None:
        self._draft = draft
        self.manifest = contents

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, path: str | os.PathLike[str], kind: manifest.Kind, meta: Mapping[str, Any] | None = None
    ) -> Iterator["Writer"]:
        target = Path(path).resolve()
        try:
            json.dumps(meta)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"meta must be made of JSON values: {error}") from None
        draft = disk.sibling(target, f"draft-{secrets.token_hex(4)}")
        try:
            _check_replaceable(target)
            for abandoned in target.parent.glob(f".{glob.escape(target.name)}.draft-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            draft.mkdir(parents=True)
            writer = cls(draft, Manifest(kind=kind, meta=dict(meta or {})))
            yield writer
            text = json.dumps(writer.manifest.model_dump(), indent=1).encode()
            disk.write_synced(draft / manifest.NAME, text)
            disk.write_synced(draft / manifest.CHECKSUM_NAME, f"{manifest.checksum(text)}\n".encode())
            disk.replace_folder(draft, target)
        except OSError as error:
            raise StoreError(
                f"cannot write {path}: {error.strerror or error}. What was stored before is untouched; "
                "free some space or choose another place, and run again"
            ) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def add_part(self, stem: str, data: bytes) -> Part:
        part = Part(file=f"{stem}.safetensors", bytes=len(data), xxh128=manifest.checksum(data))
        disk.write_synced(self._draft / part.file, data)
        return part

    def add_pieces(self, stem: str, pieces: Iterable[Mapping[str, NDArray[Any]]]) -> tuple[list[Part], int]:
        """Write a part for each piece of a table. Returns them and the number of ids."""
        parts, count = [], 0
        for index, piece in enumerate(pieces):
            parts.append(self.add_part(f"{stem}-{index:05}", safetensors.numpy.save(dict(piece))))
            count += len(piece["ids"])
        return parts, count


def _check_replaceable(target: Path) -> None:
    """Replacing a folder deletes it, so it must hold nothing but our own files."""
    if not target.exists():
        return
    names = [entry.name for entry in target.iterdir()] if target.is_dir() else [target.name]
    ours = (target / manifest.CHECKSUM_NAME).exists()
    own_names = (manifest.NAME, manifest.CHECKSUM_NAME)
    if foreign := [name for name in names if not ours or (name not in own_names and not name.endswith(".safetensors"))]:
        raise StoreError(f"saving to {target} would delete {foreign[0]}, which is not Oarlock's; choose another path")
