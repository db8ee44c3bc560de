"""Rows from all through some files as columns of text, read without a schema."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

from oarlock.data.formats import dialect, jsonl
from oarlock.data.formats.headers import SEPARATOR_HINT
from oarlock.data.infer.kinds import Kind
from oarlock.data.io.excerpts import Share, spread
from oarlock.data.io.files import File
from oarlock.data.io.frames import is_list
from oarlock.data.names import Header, check_width, fold, listed
from oarlock.data.parsing import values
from oarlock.data.parsing.faults import quoted
from oarlock.data.schema import Schema
from oarlock.errors import ConfigError, DataError

JOINER = "\x1f"
"""What divides the cells of a column whose type is that of lists."""

_MOST_CELLS = 2_000_000


@dataclasses.dataclass
class Sample:
    """Some columns, and what the format itself says about them.

    Attributes:
        cells: The text of each column, row by row.
        kinds: The columns whose kind needs no judging, with the reason.
        widths: How many numbers a column has, if more than one.
        lists: The columns whose cells are lists, divided by `JOINER`.
        categories: The columns whose type is that of categories, so that numbers in them are ids.
        optional: The columns that some of the files lack.
        unnamed: The columns in order, if the schema must give that.
        weight: The column of sample weights.
    """

    cells: dict[str, list[str]]
    kinds: dict[str, tuple[Kind, str]] = dataclasses.field(default_factory=dict)
    widths: dict[str, int] = dataclasses.field(default_factory=dict)
    lists: set[str] = dataclasses.field(default_factory=set)
    categories: set[str] = dataclasses.field(default_factory=set)
    optional: set[str] = dataclasses.field(default_factory=set)
    unnamed: list[str] = dataclasses.field(default_factory=list)
    weight: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def rows(self) -> int:
        return max(map(len, self.cells.values()), default=0)

    def extend(self, other: "Sample") -> None:
        """Add the rows of another file, whose columns may differ."""
        before = self.rows
        spelled = {fold(name): name for name in self.cells if name not in other.cells}
        names = {name: name if name in self.cells else spelled.get(fold(name), name) for name in other.cells}
        self.optional |= self.cells.keys() ^ set(names.values())
        self.optional |= {names[name] for name in other.optional}
        self.lists |= {names[name] for name in other.lists}
        self.categories |= {names[name] for name in other.categories}
        self.kinds |= {names[name]: kind for name, kind in other.kinds.items()}
        for name, cells in other.cells.items():
            self.cells.setdefault(names[name], [""] * before).extend(cells)
        for cells in self.cells.values():
            cells += [""] * (before + other.rows - len(cells))


def from_csv(
    file: str, text: str, rows: int, label: str, columns: Sequence[str], written: Schema, first: Sequence[str]
) -> Sample:
    """Sample a CSV file, with or without a header.

    `written` gives its separator and quoting, and `first` the columns of the dataset's first file, if this is not it.
    """
    table = dialect.sniff(text, written, [label, *columns, *first], [len(columns or first)], len(text))
    if not table.rows:
        return Sample({})
    check_width(file, table.width)
    top, hits = table.header_row(columns or first or [label])
    start = table.first_row()
    unnamed = []
    if hits and 2 * hits > len(columns) and (not label.isdigit() or _is_header(table.rows[top:])):
        names = table.names_at(top)
        start = top + 1
    elif first:
        names = list(first)
    elif not columns and _is_header(table.rows[start:]):
        names = table.names_at(start)
        start += 1
    else:
        width = max(map(len, table.rows[start:])) if table.separator == "\t" else table.width
        names = default_names(file, table.used if len(columns) == table.used else width, columns)
        unnamed = names
    if table.width == 1 and not written.separator and not first:
        found = quoted(table.rows[table.first_row()][0])
        raise DataError(f"{file}: expected a label and features, found one column, {found}. {SEPARATOR_HINT}")
    header = Header(names, file)
    for name in filter(None, names):
        header.find(name)  # Refuses a name that is there twice.
    body = table.rows[start:]
    # A stretch of the file may begin within a quoted value, which leaves pieces of rows.
    least = 0 if dialect.strips_last_fields(table, body, len(names)) and '"' not in text else len(names)
    body = [row for row in body if least <= len(row) <= max(len(names), table.width)] or body
    fields = itertools.zip_longest(names, *(body[k] for k in spread(len(body), rows)), fillvalue="")
    cells = {name: column for name, *column in itertools.islice(fields, len(names)) if name}
    notes = [f"Column {k} has no name, and is ignored." for k, name in enumerate(names, 1) if not name]
    return Sample(cells, unnamed=unnamed, notes=notes[:10])


def default_names(file: str, width: int, columns: Sequence[str]) -> list[str]:
    """The names of the columns of a file that gives none."""
    if columns and len(columns) != width:
        raise ConfigError(f"{file} has {width} columns, but `columns` names {len(columns)}: {listed(columns)}")
    return list(columns) or [f"column{k}" for k in range(1, width + 1)]


def from_jsonl(file: str, text: str, rows: int) -> Sample:
    """Sample a JSON Lines file."""
    lines = text.split("\n")
    records = jsonl.records(file, "\n".join(lines[k] for k in spread(len(lines), rows)))
    if not records:
        raise DataError(f"{file}, line 1: expected one whole JSON object on each line, found {quoted(lines[0])}")
    keys = list(dict.fromkeys(key for record in records for key in record))
    check_width(file, len(keys))
    records = records[:: len(records) * len(keys) // (5 * _MOST_CELLS) + 1]
    sample = Sample({})
    for key in filter(None, keys):
        found = [record.get(key) for record in records]
        if any(isinstance(value, list) for value in found):
            sample.lists.add(key)
        if not all(key in record for record in records):
            sample.optional.add(key)
        sample.cells[key] = list(map(_cell, found))
    return sample


def ignore_objects(sample: Sample) -> None:
    """A key that holds objects is no column, though where it has none, as in `"items": []`, it looks like one."""
    parents = {name[:at] for name in sample.cells for at, letter in enumerate(name) if letter == "."}
    for name in parents & sample.cells.keys():
        if not any(cell.replace("null", "").strip(JOINER) for cell in sample.cells[name]):
            sample.kinds[name] = "ignore", "objects, whose fields are the columns"


def from_parquet(file: File, share: Share, rows: int) -> Sample:
    """Sample a Parquet file."""
    from oarlock.data.formats.parquet import open_parquet

    with open_parquet(file) as parquet:
        names = parquet.header.names
        sample = Sample({name: [] for name in names})
        for columns in parquet.sample(share, min(rows, max(_MOST_CELLS // max(len(names), 1), 100))):
            for name, array in columns.items():
                sample.cells[name] += _texts(name, array, sample)
        sample.categories = parquet.categories()
    return sample


def _texts(name: str, array: Any, sample: Sample) -> list[str]:
    import pyarrow as pa

    if isinstance(array, pa.ExtensionArray) and pa.types.is_nested(array.storage.type):
        array = array.storage
    try:
        if not pa.types.is_nested(array.type):
            return [text.strip() for text in values.to_list(values.to_strings(values.to_text_column(array).items))]
        if is_list(array.type) and not pa.types.is_nested(array.type.value_type):
            sample.lists.add(name)
            if not pa.types.is_floating(array.type.value_type):
                sample.kinds[name] = "sparse", "lists"
            return list(map(_cell, array.to_pylist()))
        sample.kinds[name] = "ignore", "maps or lists of lists"
    except (DataError, OverflowError):
        sample.kinds[name] = "ignore", "neither numbers nor text"
    return [""] * len(array)


def _cell(value: object) -> str:
    if isinstance(value, list):
        return JOINER.join(_cell(item) or "null" for item in value)
    return "" if value is None else str(value).strip()


def _is_header(rows: list[list[str]]) -> bool:
    """Whether the first row has distinct words that no later row repeats, above at least one column of numbers."""
    names = [name for name in rows[0] if name]
    body = rows[1:200]
    repeated = any(a == b != "" for row in body for a, b in zip(rows[0], row, strict=False))
    numeric = sum(bool(re.fullmatch(r"[+-]?[\d.,]+", name)) for name in names)
    counting = names == [str(k) for k in range(len(names))] and len(names) > 2
    return counting or (not repeated and not numeric and len(set(names)) == len(names))
