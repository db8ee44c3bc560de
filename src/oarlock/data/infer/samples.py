"""The first rows of some files as columns of text, read without a schema."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

from oarlock.data.formats import dialect
from oarlock.data.formats.guess import count_groups, token_rows
from oarlock.data.formats.headers import SEPARATOR_HINT
from oarlock.data.infer.kinds import Kind
from oarlock.data.io.files import File
from oarlock.data.names import Header, fold, listed
from oarlock.data.parsing import values
from oarlock.data.parsing.faults import quoted
from oarlock.data.parsing.scan import MISSING
from oarlock.data.schema import Schema
from oarlock.errors import ConfigError, DataError

ROWS = 20_000


@dataclasses.dataclass
class Sample:
    """Some columns, and what the format itself says about them.

    Attributes:
        cells: The text of each column, row by row.
        kinds: The columns whose kind needs no judging, with the reason.
        widths: How many numbers a column has, if more than one.
        unnamed: Whether the schema must give the order of the columns.
    """

    cells: dict[str, Sequence[str]]
    kinds: dict[str, tuple[Kind, str]] = dataclasses.field(default_factory=dict)
    widths: dict[str, int] = dataclasses.field(default_factory=dict)
    unnamed: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)


def from_csv(file: str, text: str, label: str, columns: Sequence[str], written: Schema) -> Sample:
    """Sample a CSV file, with or without a header. `written` gives its separator and quoting."""
    table = dialect.sniff(text, written, [label, *columns], [len(columns)], ROWS)
    if not table.rows:
        raise DataError(f"{file}: expected rows, found none")
    top, hits = table.header_row(columns or [label])
    first = table.first_row()
    if hits and 2 * hits > len(columns) and (not label.isdigit() or _is_header(table.rows[top:])):
        names = table.rows[top]
        rows = table.rows[top + 1 :]
        unnamed = False
    elif not columns and _is_header(table.rows[first:]):
        names = table.rows[first]
        rows = table.rows[first + 1 :]
        unnamed = False
    else:
        rows = table.rows[first:]
        unnamed = True
        width = max(map(len, rows)) if table.separator == "\t" else table.width
        width = table.used if len(columns) == table.used else width
        names = _names(file, width, columns)
    if table.width == 1 and not written.separator:
        raise DataError(
            f"{file}: expected a label and features, found one column, {quoted(table.rows[first][0])}. {SEPARATOR_HINT}"
        )
    header = Header(names, file)
    for name in filter(None, names):
        header.find(name)  # Refuses a name that is there twice.
    rows = [row for row in rows if len(row) <= max(len(names), table.width)]
    fields = itertools.islice(itertools.zip_longest(names, *rows, fillvalue=""), len(names))
    return Sample({name: cells for name, *cells in fields if name}, unnamed=unnamed)


def _is_header(rows: list[list[str]]) -> bool:
    """Whether the first row has distinct words that no later row repeats, above at least one column of numbers."""
    names = [name for name in rows[0] if name]
    body = rows[1:200]
    repeated = any(a == b != "" for row in body for a, b in zip(rows[0], row, strict=False))
    numeric = sum(bool(re.fullmatch(r"[+-]?[\d.,]+", name)) for name in names)
    counting = names == [str(k) for k in range(len(names))] and len(names) > 2
    return counting or (not repeated and not numeric and len(set(names)) == len(names))


def _names(file: str, width: int, columns: Sequence[str]) -> list[str]:
    if columns and len(columns) != width:
        raise ConfigError(f"{file} has {width} columns, but `columns` names {len(columns)}: {listed(columns)}")
    return list(columns) or [f"column{k}" for k in range(1, width + 1)]


def from_parquet(file: File) -> Sample:
    """Sample a Parquet file, whose types settle some columns."""
    import pyarrow as pa

    from oarlock.data.formats.parquet import open_parquet

    with open_parquet(file) as parquet:
        batch = next(parquet.iter_batches(ROWS, use_threads=False), None)
    sample = Sample({})
    for name, array in zip(batch.schema.names, batch.columns, strict=True) if batch else ():
        if isinstance(array, pa.ExtensionArray) and pa.types.is_nested(array.storage.type):
            array = array.storage
        kind: Any = array.type
        is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
        sample.cells[name] = [""] * len(array)
        if not pa.types.is_nested(kind):
            try:
                sample.cells[name] = [text.strip() for text in _texts(array)]
            except DataError:
                sample.kinds[name] = "ignore", "neither numbers nor text"
        elif not is_list or pa.types.is_nested(kind.value_type):
            sample.kinds[name] = "ignore", "nested values"
        elif not pa.types.is_floating(kind.value_type):
            sample.kinds[name] = "sparse", "lists"
        elif len(widths := set(array.value_lengths().to_pylist()) - {None, 0}) == 1:
            sample.kinds[name] = ("dense", "lists of numbers")
            sample.widths[name] = widths.pop()
        else:
            sample.kinds[name] = "ignore", "lists of numbers that differ in length"
    return sample


def _texts(array: Any) -> list[str]:
    return values.to_list(values.to_strings(values.to_column(array).items))


def from_multislot(file: str, text: str, label: str, columns: Sequence[str]) -> Sample:
    """Sample a multislot file. It has no names, so a label of any name is looked for by its values."""
    rows = list(filter(None, map(count_groups, token_rows(text, 2000))))
    if not rows:
        raise DataError(f"{file}, line 1: expected multislot rows of `count value...`, found none")
    [(width, _)] = collections.Counter(map(len, rows)).most_common(1)
    groups: list[Any] = list(zip(*(row for row in rows if len(row) == width), strict=True))
    names = _names(file, width, columns)
    notes = []
    if not columns and fold(label) not in names and not label.isdigit():
        for k, cells in enumerate(groups):
            if {" ".join(cell) for cell in cells} in ({"0", "1"}, {"-1", "1"}):
                names[k] = label
                notes.append(f"The label is taken to be column {k + 1}, the first that has only 0s and 1s.")
                break
    return _from_lists(dict(zip(names, groups, strict=True)), Sample({}, unnamed=True, notes=notes))


def from_slots(text: str, reverse: bool) -> Sample:
    """Sample a file of `name:value` or `value:name`."""
    rows = token_rows(text, 2000)
    lists: dict[str, list[list[str]]] = collections.defaultdict(lambda: [[] for _ in rows])
    for number, row in enumerate(rows):
        for token in row:
            name, colon, value = token.rpartition(":")[::-1] if reverse else token.partition(":")
            if name and colon:
                lists[name][number] += [value] if value else []
    numbered = all(re.fullmatch(r"0|[1-9][0-9]*", name) for name in lists)
    order = _numbered(set(map(int, lists))) if numbered else list(lists)
    return _from_lists({name: lists[name] for name in order}, Sample({}))


def _from_lists(lists: dict[str, Sequence[list[str]]], sample: Sample) -> Sample:
    """In these formats a whole number is an id, unless some value in its column has a fraction."""
    for name, cells in lists.items():
        sample.cells[name] = texts = [" ".join(cell) for cell in cells]
        every = {value for cell in cells for value in cell}
        sizes = set(map(len, cells))
        others = {value for value in every if not re.fullmatch(r"[+-]?\d+", value)}
        if not others:
            # Real ids may all differ within the few rows of a sample, so only a row counter is dropped.
            counter = (
                sizes == {1} and len(cells) >= 20 and all(int(b) - int(a) == 1 for a, b in itertools.pairwise(texts))
            )
            sample.kinds[name] = ("ignore", "unique to each row") if counter else ("sparse", "whole numbers")
        elif not all(
            value.casefold() in MISSING or re.fullmatch(r"[+-]?\d*\.?\d*([eE][+-]?\d+)?", value) for value in others
        ):
            sample.kinds[name] = "ignore", "text, which this format cannot take as ids"
        elif len(sizes - {0}) == 1:
            sample.kinds[name] = ("dense", "numbers")
            sample.widths[name] = max(sizes)
        else:
            sample.kinds[name] = "ignore", "lists of numbers that differ in length"
    return sample


def from_numbered(text: str, label: str, format: str) -> Sample:
    """Sample a libsvm or libffm file."""
    rows = [list(itertools.takewhile(lambda token: token[0] != "#", row)) for row in token_rows(text, ROWS)]
    sample = Sample({label: [row[0] if row and ":" not in row[0] else "" for row in rows]})
    keys = [
        [int(key) for token in row if ":" in token and (key := token.partition(":")[0]).isdecimal()] for row in rows
    ]
    if format == "libffm":
        sample.kinds = dict.fromkeys(_numbered({key for row in keys for key in row}), ("sparse", "fields"))
    elif _has_fields(keys):
        sample.kinds = {
            f"field{k}": ("sparse", "one id each, in a range of its own") for k in range(1, len(keys[0]) + 1)
        }
    else:
        sample.kinds = {"ids": ("sparse", "all of a row's ids")}
    sample.cells |= dict.fromkeys(sample.kinds.keys() - {label}, ())
    sample.cells = {name: sample.cells[name] for name in (label, *sample.kinds)}
    return sample


def _numbered(seen: set[int]) -> list[str]:
    """Names for numbered slots. Small gaps are filled, since a rare slot may miss the sample."""
    close = seen and max(seen) - min(seen) < 2 * len(seen)
    return list(map(str, range(min(seen), max(seen) + 1) if close else sorted(seen)))


def _has_fields(rows: list[list[int]]) -> bool:
    if len(rows) < 20 or len(set(map(len, rows))) != 1 or len(rows[0]) < 2:
        return False
    ranges = sorted((min(column), max(column)) for column in zip(*rows, strict=True))
    return all(high < low for (_, high), (low, _) in itertools.pairwise(ranges))
