"""A model as a base and the deltas that follow it."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from oarlock.checkpoint import merging
from oarlock.checkpoint.manifest import Parent, StoredTable
from oarlock.checkpoint.reader import Reader
from oarlock.checkpoint.writer import Series, Writer
from oarlock.errors import ConfigError, StoreError
from oarlock.table import precision
from oarlock.table.columns import Columns


class Chain:
    """What is stored at `path` and, if that is a delta, all that it rests on. A gap is a `StoreError`.

    Attributes:
        links: The base first, and `path` last.
        head: The last of them. It has the dense weights, whole.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.head = Reader(path)
        self.links = [self.head]
        seen = {self.head.path.resolve()}
        while (parent := self.links[0].manifest.parent) is not None:
            child = self.links[0].path
            place = _locate(self.links[0], parent)
            try:
                link = Reader(place)
            except StoreError as error:
                raise StoreError(f"{child} is a delta, and the chain has a gap at its parent: {error}") from None
            if link.manifest.id != parent.id or place in seen:
                raise StoreError(
                    f"{child} is a delta, and the chain has a gap: {place} is no longer the model that it was made "
                    "from. Put that one back, or save a new base"
                )
            seen.add(place)
            self.links.insert(0, link)

    def verify(self, after_part: Callable[[], None] = lambda: None) -> None:
        for link in self.links:
            link.verify(after_part)

    def rows(self, name: str) -> Iterator[Columns]:
        """A table's pieces, with every delta applied."""
        base, *deltas = [(link.rows(name), link.removed(name)) for link in self.links]
        return merging.applied(base[0], deltas, _empty(self.head.manifest.tables[name])) if deltas else base[0]

    def extend(self, writer: Writer) -> None:
        """Make what `writer` writes the next delta of this chain."""
        if self.head.manifest.id is None:
            raise ConfigError(f"{self.head.path} is not from fleet.save, so it cannot be a parent; save a base first")
        if writer.target in [link.path.resolve() for link in self.links]:
            raise ConfigError(f"a delta cannot replace {writer.target}, which it rests on; give each a path of its own")
        place = os.path.relpath(self.head.path.resolve(), writer.target.parent)
        writer.manifest.kind = "delta"
        writer.manifest.parent = Parent(path=place, id=self.head.manifest.id)
        writer.manifest.meta = self.head.meta | writer.manifest.meta


class Identity:
    """Digests what a model computes with, so that it has one id however it is cut into parts and deltas."""

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}

    def watch(self, name: str, pieces: Iterable[Columns]) -> Iterator[Columns]:
        """Pass a table's pieces on."""
        ids = xxhash.xxh3_128()
        weights = xxhash.xxh3_128()
        for piece in pieces:
            ids.update(piece["ids"].data)
            weights.update(piece["weight"].ravel().data)
            yield piece
        self._lines[name] = f"{name} {ids.hexdigest()} {weights.hexdigest()}"

    def seal(self, writer: Writer) -> None:
        """Put the id in the manifest, once the dense weights and every table have been written."""
        dense = writer.manifest.trees["dense"].model_dump_json()  # It has the checksums of the tensors.
        lines = [*(self._lines[name] for name in sorted(self._lines)), dense]
        writer.manifest.id = xxhash.xxh3_128_hexdigest("\n".join(lines).encode())


def write_delta(
    writer: Writer, stem: str, table: StoredTable, old: Iterable[Columns], new: Iterable[Columns], piece_bytes: int
) -> None:
    """Write the rows and ids by which `new` differs from `old`, and describe them in `table`."""
    size = piece_bytes // 8  # A reader holds a part of every link of a chain at once.
    changed = Series(writer, stem, size)
    removed = Series(writer, f"{stem}-removed", size)

    def counted() -> Iterator[Columns]:
        for piece in new:
            table.rows += len(piece["ids"])
            yield piece

    for rows, ids in merging.differences(old, counted(), _empty(table)):
        changed.add(precision.narrowed(table.dtype, rows))
        removed.add(ids)
    table.parts, table.changed = changed.close()
    table.removed_parts, table.removed = removed.close()


def _locate(delta: Reader, parent: Parent) -> Path:
    return (delta.path.resolve().parent / parent.path).resolve()


def _empty(table: StoredTable) -> Columns:
    return {"ids": np.empty(0, np.uint64), "weight": np.empty((0, table.spec["dim"]), np.float32)}
