"""Parsing tables of typed values: Parquet's, and those already in memory."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data.names import Header, fields_of
from oarlock.data.parsing import values
from oarlock.data.parsing.block import Block, by_row, offsets_of
from oarlock.data.parsing.cells import NumberColumn, check_id_limit, unbracketed
from oarlock.data.parsing.faults import Faults, quoted
from oarlock.data.parsing.plan import ParsePlan
from oarlock.data.parsing.respell import has_lost_digits
from oarlock.data.parsing.scan import Floats, Ints
from oarlock.data.parsing.spelling import Spelling
from oarlock.data.parsing.typed_ids import MANY_ROWS, hashed_ids, is_rounded
from oarlock.data.parsing.values import Column, joined, to_cells, to_column
from oarlock.data.schema import HASHED, WEIGHTED, Schema
from oarlock.errors import DataError


def needed_columns(plan: ParsePlan, header: Header) -> dict[str, int]:
    """The place of each column to read. `name[n]` is one column of lists, or n columns `name[0]`, `name[1]`..."""
    numbers = [column.name for column in plan.number_columns(header)]
    texts = [name for name in plan.texts if name not in plan.absent]
    return {name: header.find(name) for name in (*numbers, *plan.schema.slot_names, *texts)}


def parse_table(
    plan: ParsePlan,
    columns: Mapping[str, Any],
    rows: int,
    format: str,
    spelling: Spelling,
    faults: Faults | None = None,
) -> tuple[Block, Faults]:
    """Parse the `needed_columns`, each of `rows` values, to what a file of this format would give."""
    schema = plan.schema
    faults = faults or Faults(rows)
    numbers = np.full((rows, plan.width), np.nan, np.float32)
    remaining = {} if _plain_numbers(plan, columns, rows, numbers) else plan.numbers
    for name, (place, width) in remaining.items():
        fields = {name: width} if name in columns else dict.fromkeys(fields_of(name, width), 1)
        for k, (field, size) in enumerate(fields.items()):
            with _naming([field]):
                column = to_column(columns[field], exact=False)
                shape = NumberColumn(field, size, schema.list_separator_of(name), schema.origin_of(name))
                numbers[:, place + k : place + k + size] = _numbers(column, shape, faults)
    slots = [columns[name] for name in schema.slot_names]
    weights = None
    if format in HASHED and rows:
        ids, counts = hashed_ids(slots, rows, spelling, faults)
    else:
        with _naming(schema.slot_names):
            if format in WEIGHTED:
                slots, weights = _without_weights(slots, rows)
            ids, counts = _written_ids(joined(slots), rows, schema.slot_names, faults)
    check_id_limit(counts, len(ids), faults)
    if not plan.texts:
        nowhere = np.empty((rows, 0), np.int64)
        return plan.block(numbers, ids, counts, (np.empty(0, np.uint8), nowhere, nowhere), faults, weights), faults
    with _naming(plan.texts):
        texts = [_one_text(columns.get(name, [""] * rows), schema.list_separator_of(name)) for name in plan.texts]
        cells = to_cells(texts, rows)
    spans = cells.text, cells.starts[cells.first], cells.ends[cells.first]
    return plan.block(numbers, ids, counts, spans, faults, weights), faults


def split_features(schema: Schema, cells: Any) -> dict[str, list[Any]]:
    """The columns of libsvm rows that are given whole: one for each dense feature, and the slot with the others."""
    rows = [_pairs(cell) for cell in (cells.to_pylist() if hasattr(cells, "to_pylist") else cells)]
    columns: dict[str, list[Any]] = {name: [0] * len(rows) for name in schema.dense_widths}
    others: list[list[Any]] = [[] for _ in rows]
    for number, row in enumerate(rows):
        for key, value in row:
            if (name := values.csv_text(key).strip()) in columns:
                columns[name][number] = value
            else:
                others[number].append((key, value))
    return columns | {schema.slot_names[0]: others}


@contextlib.contextmanager
def _naming(columns: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        which = f"column {columns[0]!r}" if len(columns) == 1 else f"one of the columns {', '.join(columns)}"
        raise DataError(f"{which}: {error}") from None


def _plain_numbers(plan: ParsePlan, columns: Mapping[str, Any], rows: int, numbers: Floats) -> bool:
    """Fill `numbers` in one step if a short table has many plain columns of them, and say whether it had."""
    if rows >= MANY_ROWS or len(plan.numbers) < 2 or any(width > 1 for _, width in plan.numbers.values()):
        return False
    [(items, bounds), *others] = joined([columns[name] for name in plan.numbers], exact=False)
    if others or bounds is not None or not isinstance(items, np.ndarray) or not _fit_float32(items):
        return False
    table = items.reshape(len(plan.numbers), rows).T
    if plan.schema.origins:
        table = table - np.array(list(map(plan.schema.origin_of, plan.numbers)), np.float64)
    numbers[:, : len(plan.numbers)] = table
    return True


def _fit_float32(numbers: NDArray[Any]) -> bool:
    return not (np.abs(numbers) > np.finfo(np.float32).max).any()


def _numbers(column: Column, shape: NumberColumn, faults: Faults) -> NDArray[Any]:
    width = shape.width
    rows = len(faults.bad)
    items = column.items
    if isinstance(items, np.ndarray) and len(items) == rows * width:
        even = column.bounds is None or (np.diff(column.bounds) == width).all()
        if even and _fit_float32(items):
            return (items - np.float64(shape.origin) if shape.origin else items).reshape(rows, width)
    # Text, ragged lists and bad values take the way that a CSV cell takes, and get its messages.
    return to_cells([column], rows).numbers([shape], ".", faults)


def _one_text(raw: Any, separator: str) -> Column:
    """One string for each row. A list is joined."""
    column = values.to_text_column(raw)
    if column.bounds is None:
        return column
    items = [values.csv_text(item) for item in values.to_list(column.items)]
    separator = unbracketed(separator) or " "
    return Column([separator.join(items[start:end]) for start, end in itertools.pairwise(column.bounds)])


def _written_ids(
    columns: list[Column], rows: int, names: Sequence[str], faults: Faults
) -> tuple[Ints, NDArray[np.int32]]:
    """Ids that are used as they are written, row by row, and how many each cell has."""
    if not rows or not columns:
        return np.empty(0, np.int64), np.empty((rows, len(names)), np.int32)
    [(plain, bounds), *others] = columns
    if not others and bounds is None and isinstance(plain, np.ndarray) and plain.dtype.kind in "iu":
        return plain.reshape(-1, rows).T.astype(np.int64, "C").ravel(), np.ones((rows, len(names)), np.int32)
    parts: list[Ints] = []
    sizes: list[Ints] = []
    for column in columns:
        edges = column.edges
        if isinstance(column.items, np.ndarray) and column.items.dtype.kind in "iu":
            parts.append(column.items.astype(np.int64))
        else:
            is_array = isinstance(column.items, np.ndarray)
            items = list(column.items) if is_array else values.to_list(column.items)  # A float32 stays one.
            numbers = [_written_id(item) for item in items]
            if -1 in numbers:
                item = numbers.index(-1)
                slot, row = divmod(sum(map(len, sizes)) + int(edges.searchsorted(item, "right")) - 1, rows)
                reason = f"column {names[slot]!r}: expected a whole number from -2^63 to 2^64-1 (and not as a float "
                reason += f"that has lost digits), found {quoted(str(items[item]))}"
                faults.add(np.arange(rows) == row, lambda _, reason=reason: reason)  # type: ignore[misc]
            parts.append(
                np.array([max(number, 0) for number in numbers if number is not None], np.uint64).view(np.int64)
            )
            edges = offsets_of(np.array([number is not None for number in numbers]))[edges]
        sizes.append(np.diff(edges))
    return by_row(np.concatenate(parts), np.concatenate(sizes), rows)


def _written_id(item: object) -> int | None:
    """The id as an unsigned number, None if it is missing, and -1 if it is no id."""
    text = values.csv_text(item).strip()
    match = re.fullmatch(r"([+-]?[0-9]{1,30})(\.0*)?", text)
    rounded = is_rounded(item) or has_lost_digits(text)
    if not match or not -(2**63) <= int(match[1]) < 2**64 or rounded:
        return -1 if text else None
    return int(match[1]) % 2**64


def _without_weights(slots: list[Any], rows: int) -> tuple[list[Any], Floats]:
    """Take apart cells that map ids to weights or list `(id, weight)` pairs. A plain id weighs 1."""
    columns = []
    weights = []
    sizes = list[int]()
    for slot in slots:
        cells = [_pairs(cell) for cell in (slot.to_pylist() if hasattr(slot, "to_pylist") else slot)]
        columns.append([[pair[0] for pair in cell] for cell in cells])
        weights += [pair[1] for cell in cells for pair in cell]
        sizes += map(len, cells)
    if not all(isinstance(weight, int | float | np.number) and abs(float(weight)) < 3e38 for weight in weights):
        raise DataError("expected a finite number as the weight of each id")
    flat = np.array(weights, np.float32)
    return columns, by_row(flat, np.array(sizes, np.int64), rows)[0] if rows and slots else flat


def _pairs(cell: Any) -> list[tuple[Any, Any]]:
    if isinstance(cell, Mapping):
        cell = list(cell.items())
    items = cell if isinstance(cell, list | tuple | np.ndarray) else [cell]
    pairs = [(item[0], item[1]) if isinstance(item, list | tuple) and len(item) == 2 else (item, 1) for item in items]
    return [pair for pair in pairs if values.csv_text(pair[0]).strip()]
