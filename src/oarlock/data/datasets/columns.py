"""Batches and ids from values that are already in memory."""

import functools
from collections.abc import Callable, Mapping, Sized
from typing import Any

import numpy as np
import torch

from oarlock.data.batch import Batch
from oarlock.data.datasets.batching import whole
from oarlock.data.io import frames
from oarlock.data.names import Header
from oarlock.data.parsing.faults import Faults
from oarlock.data.parsing.plan import ParsePlan
from oarlock.data.parsing.spelling import Spelling
from oarlock.data.parsing.tables import needed_columns, parse_table, split_features
from oarlock.data.parsing.typed_ids import id_column, restore_missing_words
from oarlock.data.parsing.values import Column, is_pandas, to_cells
from oarlock.data.schema import WEIGHTED, Schema, check_format
from oarlock.errors import ConfigError, DataError


def hash_ids(space: str, values: Any, *, hash_version: int | None = None) -> torch.Tensor:
    """The ids that a CSV or Parquet column gives these values, as int64 with the bits of the uint64.

    An id is the XXH64 of a value's trimmed UTF-8 text, seeded with the XXH64 of `space`: the column's name in
    the schema, or the first name of its `shared` list. `7`, `7.0` and `"7"` are one id. A missing value gives 0.
    The result has the shape of `values`. `hash_version` is as for datasets.

    Examples:
        >>> ids = oarlock.hash_ids("user", [7, "7.0", "007"]).tolist()
        >>> ids[0] == ids[1], ids[0] == ids[2]
        (True, False)
        >>> from xxhash import xxh64_intdigest
        >>> ids[0] % 2**64 == xxh64_intdigest(b"7", seed=xxh64_intdigest(b"user"))
        True
    """
    if not isinstance(space, str):
        raise ConfigError(f"the space of a hash is a column's name, not {space!r}")
    if isinstance(values, str | bytes) or not isinstance(values, Sized) or getattr(values, "ndim", 1) == 0:
        return hash_ids(space, [values.item() if hasattr(values, "item") else values], hash_version=hash_version)[0]
    spelling = Spelling([space], (space,), ("",), hash_version)
    column = id_column(values, spelling, 0)
    shape = tuple(getattr(values, "shape", [len(values)]))
    if column.bounds is not None and len(shape) == 1:
        sizes = set(np.diff(column.bounds).tolist())
        if len(sizes) > 1:
            raise DataError("hash_ids needs lists of one length; pad them with None, or hash them end to end")
        shape = (len(values), *sizes)
    faults = Faults(column.size)
    ids, counts = spelling.ids(to_cells([Column(column.items)], column.size), faults)
    _refuse_bad_rows(faults)
    result = np.zeros(column.size, np.int64)
    result[counts[:, 0] > 0] = ids
    return torch.from_numpy(result.reshape(shape))


def from_columns(schema: Schema, columns: Any, format: str, spelling: Spelling | None = None) -> Batch:
    """One batch from a table or a dict of columns, with the ids that a file of `format` would give.

    `spelling` is that of the model that the batch is for.
    Only the features are needed. A cell may be a list, and for libsvm and libffm a dict from id to weight.
    """
    check_format(format)
    keys, column_at = _names_and_getter(columns)
    names = tuple(map(str, keys))
    if structs := _structs(schema, names):
        plain = {name: column_at(place) for place, name in enumerate(names) if place not in structs}
        fields = {
            leaf.name: leaf.array for k in structs for leaf in frames.leaves(names[k], frames.to_array(column_at(k)))
        }
        if fields.keys() - set(names):
            return from_columns(schema, plain | fields, format, spelling)
    if format == "libsvm" and schema.dense and len(schema.slot_names) == 1:
        [slot] = schema.slot_names
        if slot in names and schema.dense_widths.keys().isdisjoint(names):
            given = {name: column_at(place) for place, name in enumerate(names)}
            return from_columns(schema, given | split_features(schema, given[slot]), format, spelling)
    plan, places = _plan(schema, names)
    chosen = {name: column_at(place) for name, place in places.items() if place < len(names)}
    rows = None
    for name, column in chosen.items():
        if not _is_sequence(column):
            raise DataError(f"column {name!r}: expected a list with one value for each row, found {column!r}")
        if rows not in (None, len(column)):
            raise DataError(
                f"column {name!r}: expected {rows} values, as the columns before it have, found {len(column)}"
            )
        rows = len(column)
    chosen |= {name: [None] * (rows or 0) for name in places.keys() - chosen.keys()}
    spelling = spelling or Spelling.of(schema)
    for name, words in spelling.missing_words().items():
        if is_pandas(columns) or is_pandas(chosen[name]):
            chosen[name] = restore_missing_words(name, chosen[name], words)
    block, faults = parse_table(plan, chosen, rows or 0, format, spelling)
    _refuse_bad_rows(faults)
    return whole(block, plan.schema, format in WEIGHTED)


def _refuse_bad_rows(faults: Faults) -> None:
    if faults.bad.any():
        row = int(faults.bad.argmax())
        raise DataError(f"row {row} (counting from 0), {faults.explain(row)}")


def _names_and_getter(table: Any) -> tuple[list[Any], Callable[[int], Any]]:
    """A table's column names, and a function that gives a column by its place."""
    if hasattr(type(table), "_get_column_array"):  # To make a Series, pandas takes longer than we take to parse it.
        return table.columns.tolist(), table._get_column_array
    if type(table).__module__.startswith("polars"):
        table = frames.to_arrow(table, "the table")
    if isinstance(table, Mapping):
        keys = list(table)
    elif type(table).__module__.startswith("pyarrow") and hasattr(table, "columns"):
        return table.schema.names, table.column
    elif hasattr(table, "columns"):
        keys = list(getattr(table, "column_names", None) or table.columns)
    else:
        raise DataError(
            f"expected a dict of columns, or a pandas, Polars or Arrow table, found a {type(table).__name__}"
        )
    return keys, lambda place: table[keys[place]]


def _is_sequence(column: object) -> bool:
    if type(column) is list:
        return True
    if (dimensions := getattr(column, "ndim", None)) is not None:
        return bool(dimensions)
    return isinstance(column, Sized) and not isinstance(column, str | bytes | Mapping)


@functools.lru_cache(maxsize=64)
def _structs(schema: Schema, names: tuple[str, ...]) -> list[int]:
    """The places of the columns whose fields the schema names, as `column.field`."""
    wanted = [name for name in set(schema.read_names) - set(names) if "." in name]
    parents = {name[:at] for name in wanted for at, letter in enumerate(name) if letter == "."}
    return [place for place, name in enumerate(names) if name in parents]


@functools.lru_cache(maxsize=64)
def _plan(schema: Schema, names: tuple[str, ...]) -> tuple[ParsePlan, dict[str, int]]:
    header = Header(names, "the input")
    header = Header(names, header.where, {name: "" for name in sorted(schema.optional_names) if not header.holds(name)})
    schema = schema.replace(keep=[name for name in schema.keep_names if name in header])
    plan = ParsePlan.for_header(schema, True, header)
    return plan, needed_columns(plan, header)
