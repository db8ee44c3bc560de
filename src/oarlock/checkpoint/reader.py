"""Reading a model or a checkpoint. Every byte is checked before it is used."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from oarlock.checkpoint import disk, manifest, nesting
from oarlock.checkpoint.manifest import Manifest, Part
from oarlock.errors import NewerFormatError, StoreError, UnreadableError
from oarlock.overlap import overlapped
from oarlock.transport import storage


class Reader:
    """A stored folder, open for reading. Damage is a `StoreError` that names the file.

    Attributes:
        checksum: The manifest's, which covers every file, since the manifest has their checksums.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = storage.retrying(lambda: _stored_folder(Path(path)), path)
        text = self._read(manifest.NAME)
        where = self.path / manifest.NAME
        self.checksum = manifest.checksum(text)
        intact = self.checksum.encode() == self._read(manifest.CHECKSUM_NAME).strip()
        try:
            fields = nesting.parse_json(text)
            if intact and fields["version"] > manifest.VERSION:
                raise NewerFormatError(f"{path} has format version {fields['version']}; upgrade Oarlock to read it")
            self.manifest = Manifest.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise StoreError(f"{where} is damaged, or {manifest.CHECKSUM_NAME} is; restore them from a copy")

    @property
    def meta(self) -> dict[str, Any]:
        return self.manifest.meta

    def read_part(self, part: Part) -> bytes:
        data = self._read(part.file)
        if len(data) != part.bytes or manifest.checksum(data) != part.xxh128:
            fault = "its checksum is wrong" if len(data) == part.bytes else f"it has {len(data)} of {part.bytes} bytes"
            raise StoreError(f"{self.path / part.file} is damaged: {fault}")
        return data

    def pieces(self, parts: Sequence[Part]) -> Iterator[dict[str, NDArray[Any]]]:
        # All links of a chain are read side by side, so reading ahead in each would multiply the memory.
        each = overlapped if self.manifest.parent is None else map
        return each(lambda part: safetensors.numpy.load(self.read_part(part)), parts)

    def rows(self, name: str) -> Iterator[dict[str, NDArray[Any]]]:
        """A table's pieces. Those of a delta hold only the rows that have changed."""
        from oarlock.table import precision  # It needs Numba, which the launcher does without.

        table = self.manifest.tables[name]
        layout = {"ids": ("uint64",), "weight": (precision.STORED_AS[table.dtype], table.spec["dim"])}
        return (precision.widened(table.dtype, piece) for piece in self._checked(table.parts, layout))

    def removed(self, name: str) -> Iterator[dict[str, NDArray[Any]]]:
        """The ids that a delta takes out of a table."""
        return self._checked(self.manifest.tables[name].removed_parts, {"ids": ("uint64",)})

    def verify(self, after_part: Callable[[], None]) -> None:
        for _ in overlapped(lambda part: len(self.read_part(part)), self.manifest.parts()):
            after_part()

    def describe(self) -> dict[str, Any]:
        contents = self.manifest
        tables = {
            name: {"rows": table.rows, "waiting": table.waiting, "step": table.step}
            | ({"changed": table.changed, "removed": table.removed} if contents.parent else {})
            | {key: value for key, value in table.spec.items() if key != "name"}
            for name, table in contents.tables.items()
        }
        sizes = {"files": len(contents.parts()), "bytes": sum(part.bytes for part in contents.parts())}
        about = contents.model_dump(include={"version", "kind", "id", "parent", "inputs"})
        known = {key: value for key, value in about.items() if value is not None}
        return known | sizes | {"tables": tables, "meta": contents.meta}

    def _checked(self, parts: Sequence[Part], layout: dict[str, tuple[Any, ...]]) -> Iterator[dict[str, NDArray[Any]]]:
        """Pieces whose arrays fit `layout`. Other programs may write this format, and kernels check no bounds."""
        for part, piece in zip(parts, self.pieces(parts), strict=True):
            for name, (dtype, *tail) in layout.items():
                if name not in piece or (piece[name].dtype, piece[name].shape) != (dtype, (piece["ids"].size, *tail)):
                    raise StoreError(f"{self.path / part.file} is damaged: its {name!r} does not fit the table")
            yield piece

    def _read(self, name: str) -> bytes:
        try:
            return storage.retrying((self.path / name).read_bytes, self.path / name)
        except (FileNotFoundError, IsADirectoryError):
            raise StoreError(f"{self.path / name} is missing") from None
        except OSError as error:
            raise UnreadableError(f"cannot read {self.path / name}: {error.strerror}") from None


def _stored_folder(path: Path) -> Path:
    folder = disk.surviving(path)
    if not folder.is_dir():
        raise StoreError(f"{path} is not a folder; give the folder of a saved model or checkpoint")
    if not (folder / manifest.NAME).exists() and (folder / "model" / manifest.NAME).exists():
        raise StoreError(f"{path} is a run's folder; its model is {folder / 'model'}")
    return folder
