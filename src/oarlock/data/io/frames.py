"""Tables in memory: pandas, Polars, Arrow, or a dict of columns. PyArrow is imported only once there is one."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from oarlock.errors import DataError

_CATEGORIES = b"oarlock.categories"


class Leaf(NamedTuple):
    """A column, or a field within one. `path` is what to ask a Parquet file for to get it."""

    name: str
    path: str
    array: Any


def is_table(value: object) -> bool:
    if isinstance(value, str | os.PathLike):
        return False
    kind = type(value)
    if kind.__module__.startswith(("pandas", "polars")):  # A Series may be a list of paths.
        return kind.__name__.endswith("Frame")
    return isinstance(value, Mapping) or hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__dataframe__")


def to_arrow(table: Any, name: str) -> Any:
    """Any table as Arrow's."""
    import pyarrow as pa

    if type(table).__name__ == "LazyFrame":
        table = table.collect()
    if type(table).__module__.startswith("polars"):
        table = {column.name: _from_polars(column) for column in table}
    elif hasattr(type(table), "to_arrow"):
        return table.to_arrow()
    if hasattr(type(table), "reset_index"):  # pandas. An index with a name is a column, as in its Parquet files.
        named = [level for level in table.index.names if level is not None and level not in table.columns]
        table = table.reset_index(named) if named else table
    elif not isinstance(table, Mapping):
        return pa.table(table)
    names = []
    arrays = []
    try:
        for key, column in table.items():
            names.append(str(key))
            arrays.append(to_array(column))
            if len(arrays[-1]) != len(arrays[0]):
                raise DataError(f"expected {len(arrays[0])} values, as in the first column, found {len(arrays[-1])}")
    except DataError as error:
        raise DataError(f"{name}, column {names[-1]!r}: {error}") from None
    return pa.table(arrays, names)


def to_array(column: Any) -> Any:
    """One column as Arrow's. Values of mixed types become the text that a CSV file would have."""
    import pyarrow as pa

    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
        raise DataError(f"expected a list with one value for each row, found {column!r}")
    column = column.detach().cpu().numpy() if hasattr(column, "detach") else column
    column = list(column) if getattr(column, "ndim", 1) > 1 else column
    try:
        array = pa.array(column, from_pandas=True)
        kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if not getattr(kind, "extension_name", "").startswith("pandas."):  # Periods and intervals.
            return array
    except (pa.ArrowException, OverflowError):
        pass
    from oarlock.data.parsing.typed_ids import plain_text

    cells = list(column)
    if any(isinstance(cell, list | tuple | np.ndarray) for cell in cells):
        lists = (cell if isinstance(cell, list | tuple | np.ndarray) else [cell] for cell in cells)
        return pa.array([list(map(plain_text, items)) for items in lists], pa.list_(pa.string()))
    return pa.array([str(cell) if isinstance(cell, dict | set) else plain_text(cell) for cell in cells], pa.string())


def _from_polars(column: Any) -> Any:
    """To Arrow, Polars gives an object's address, and has no type for the 128 bits that it reads unsigned ids into."""
    if str(column.dtype) == "Object":
        return column.to_list()
    return (column.cast(str) if str(column.dtype).endswith("Int128") else column).to_arrow()


def to_parquet(table: Any, name: str) -> bytes:
    """A snapshot of a table. As Parquet it is read, sampled and fingerprinted like any file, with the same ids."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    try:
        table = to_arrow(table, name)
        categories = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
        table = table.replace_schema_metadata({_CATEGORIES: json.dumps(categories)} if categories else None)
        pq.write_table(table, sink, row_group_size=1 << 17, compression="none", write_statistics=False)
    except pa.ArrowException as error:
        raise DataError(f"{name}: expected columns of numbers, text or lists ({error})") from None
    return bytes(sink.getvalue())


def categories(schema: Any) -> set[str]:
    """The columns of a Parquet file that its writer had as categories. Only those of text come back as such."""
    import pyarrow as pa

    found = {field.name for field in schema if pa.types.is_dictionary(field.type)}
    with contextlib.suppress(ValueError, KeyError, TypeError):  # Anyone may write anything in these notes.
        found.update(json.loads((schema.metadata or {}).get(_CATEGORIES, "[]")))
        found.update(each["name"] for each in schema.pandas_metadata["columns"] if each["pandas_type"] == "categorical")
    return found


def leaves(name: str, array: Any, path: str | None = None) -> Iterator[Leaf]:
    """The column itself, or else its fields as `name.field`. A field of a list of structs is a list."""
    import pyarrow as pa

    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if isinstance(array, pa.StructArray):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from leaves(f"{name}.{field.name}", child, path)
    elif is_list(array.type) and pa.types.is_struct(array.type.value_type):
        offsets = np.append(0, array.value_lengths().fill_null(0).to_numpy().cumsum())
        for leaf in leaves(name, array.flatten(), path or name):
            yield leaf._replace(array=pa.LargeListArray.from_arrays(offsets, leaf.array))
    else:
        yield Leaf(name, path or name, array)


def is_list(kind: Any) -> bool:
    """Whether an Arrow type is that of lists."""
    import pyarrow as pa

    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))
