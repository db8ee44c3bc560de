"""Writing a checkpoint's tables. Every worker that can see the folder writes some of the parts.

A part is a range of hashes, with its rows from all the shards, so that the files are the same on any layout.
"""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock.checkpoint.manifest import Part, StoredTable
from oarlock.checkpoint.writer import write_pieces
from oarlock.runtime import comm
from oarlock.table import columns, precision
from oarlock.table.api import Table
from oarlock.transport import deadlines

_WHAT = "the writing of a checkpoint's tables"


def describe(name: str, table: Table) -> StoredTable:
    """A table's entry in a manifest, as yet without parts."""
    return StoredTable(spec=table.spec.to_json() | {"name": name}, step=table.sizes().step, rows=0, parts=[])


def write(draft: Path, tables: Mapping[str, Table]) -> dict[str, StoredTable]:
    """Every worker calls this, and raises `OSError` if any cannot write. Worker 0 has made the folder `draft`."""
    # Its name is random, so a worker that finds it has worker 0's file system.
    sees_draft = comm.all_gather_json(comm.index() == 0 or os.access(draft, os.W_OK), _WHAT)
    writers = [worker for worker, sees in enumerate(sees_draft) if sees]
    described = {}
    for index, (name, table) in enumerate(tables.items()):
        stored = describe(name, table)
        described[name] = stored
        stored.parts, stored.rows = _write(draft, f"table{index}", table, columns.FULL, writers)
        stored.waiting_parts, stored.waiting = _write(draft, f"waiting{index}", table, columns.WAITING, writers)
    return described


def _write(draft: Path, stem: str, table: Table, names: Sequence[str], writers: list[int]) -> tuple[list[Part], int]:
    """All workers' parts in order, and the number of ids in them."""
    own: Iterator[tuple[Part, int]] = iter(())
    if comm.index() in writers:
        first = writers.index(comm.index())
        pieces = (precision.narrowed(table.spec.dtype, piece) for piece in table.export(names, first, len(writers)))
        own = write_pieces(draft, stem, pieces, first, len(writers))
    written = []
    done = False
    while not done:
        reports = comm.all_gather_json(_work_for_a_while(own), _WHAT)
        for report in reports:
            if "error" in report:
                raise OSError(*report["error"])
            written += report["written"]
        done = all(report["done"] for report in reports)
    parts = [Part(**part) for part, _ in written]
    parts.sort(key=lambda part: (len(part.file), part.file))  # By number, even if that outgrows its leading zeros.
    return parts, sum(count for _, count in written)


def _work_for_a_while(parts: Iterator[tuple[Part, int]]) -> dict[str, Any]:
    """Stop in time to report, so that a large table does not run into the deadline of those who wait."""
    stop = time.monotonic() + deadlines.timeout() / 10
    written = []
    try:
        for part, count in parts:
            written.append((part.model_dump(), count))
            if time.monotonic() > stop:
                return {"written": written, "done": False}
    except OSError as error:
        return {"error": [error.errno, error.strerror or str(error)]}
    return {"written": written, "done": True}
