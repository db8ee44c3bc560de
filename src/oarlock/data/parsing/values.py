"""Columns of Python, NumPy, pandas or Arrow values, brought to one form. PyArrow is imported only for its own."""

import contextlib
import decimal
import itertools
import math
import sys
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from zoneinfo import ZoneInfoNotFoundError

import numpy as np
from numpy.typing import NDArray

from oarlock.data.parsing.block import offsets_of
from oarlock.data.parsing.cells import Cells
from oarlock.data.parsing.letters import MINUS, ZERO
from oarlock.data.parsing.respell import spell_binary
from oarlock.data.parsing.scan import Ints, Text, padded
from oarlock.errors import DataError
from oarlock.kernels.jit import jit

_LISTS = (list, tuple, np.ndarray)
_INTEGER_BYTES = 20
_UNREADABLE = (ValueError, ZoneInfoNotFoundError)  # Before version 25, pyarrow lets the second one through.


class Strings(NamedTuple):
    """String k is `data[starts[k]:ends[k]]`."""

    data: Any
    starts: Ints
    ends: Ints


class Binary(Strings):
    """Strings of bytes, which need not be text."""

    def as_text(self) -> Strings:
        """Each as it is if it is text, and otherwise as `0x` and hex."""
        text = np.empty(2 * int((self.ends - self.starts + 1).sum()), np.uint8)
        edges = np.zeros(len(self.starts) + 1, np.int64)
        spell_binary(padded(self.data), self.starts, self.ends, text, edges)
        return Strings(text[: edges[-1]].data, edges[:-1], edges[1:])


class Coded(NamedTuple):
    """Item k is the Python value `distinct[which[k]]`. Dates and decimals come so, to be spelled once each."""

    distinct: list[Any]
    which: Ints


Items = NDArray[Any] | Strings | Coded | list[Any]


class Column(NamedTuple):
    """Numbers, strings or other Python values. Cell k has the items from `bounds[k]` to `bounds[k + 1]`, or item k."""

    items: Items
    bounds: Ints | None = None

    @property
    def size(self) -> int:
        """The number of items."""
        return len(self.items[-1] if isinstance(self.items, Strings | Coded) else self.items)

    @property
    def edges(self) -> Ints:
        """`bounds`, also for one item a cell."""
        return np.arange(self.size + 1) if self.bounds is None else self.bounds


def to_column(values: Any, exact: bool = True) -> Column:
    """Bring one value for each row, or one list of values, to the common form. If not `exact`, floats will do."""
    if isinstance(values, Column):
        return values
    values = _without_pandas(values)
    if _is_arrow(values):
        return _from_arrow(values, exact)
    if not isinstance(values, list | tuple):
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
        bounds = None if array.ndim == 1 else np.arange(len(array) + 1) * math.prod(array.shape[1:])
        if array.dtype.kind in "biuf":
            return Column(array.reshape(-1), bounds)
        if array.dtype.kind == "M":
            distinct, which = np.unique(array.reshape(-1), return_inverse=True)
            return Column(Coded(list(distinct), which), bounds)
        values = array.tolist()
    kinds = set(map(type, values))
    bounds = None
    if any(issubclass(kind, _LISTS) for kind in kinds):
        cells = [cell if isinstance(cell, _LISTS) else () if is_absent(cell) else (cell,) for cell in values]
        bounds = offsets_of(np.fromiter(map(len, cells), np.int64, len(cells)))
        alike = kinds == {np.ndarray} and len({(cell.dtype, cell.ndim) for cell in values}) == 1
        if alike and values[0].dtype.kind in "iuf" and values[0].ndim == 1:  # How pandas holds a column of lists.
            return Column(np.concatenate(values), bounds)
        values = list(itertools.chain.from_iterable(cells))
        kinds = set(map(type, values))
    if bytes in kinds and kinds <= {bytes, type(None)}:
        values = [value or b"" for value in values]
        edges = offsets_of(np.fromiter(map(len, values), np.int64, len(values)))
        return Column(Binary(b"".join(values), edges[:-1], edges[1:]), bounds)
    if len(kinds) == 1 and issubclass(kind := kinds.pop(), int | float | np.integer | np.floating):
        for dtype in (np.int64, np.uint64) if kind is int else (kind,):
            try:
                return Column(np.array(values, dtype), bounds)
            except OverflowError:
                continue
    return Column(list(values), bounds)


def to_text_column(values: Any) -> Column:
    """As `to_column`, with bytes as they are shown."""
    items, bounds = to_column(values)
    return Column(items.as_text() if isinstance(items, Binary) else items, bounds)


def joined(columns: list[Any], exact: bool = True) -> list[Column]:
    """`to_column` for each, or once for all if they are of one kind. With few rows, the cost is in the calls."""
    if not {list, np.ndarray}.issuperset(map(type, columns)):
        columns = list(map(_without_pandas, columns))
    if len(columns) > 1 and len(set(map(type, columns))) == 1:
        first = columns[0]
        if type(first) in (list, tuple):
            columns = [list(itertools.chain.from_iterable(columns))]
        elif isinstance(first, np.ndarray) and len({(column.dtype, column.shape) for column in columns}) == 1:
            columns = [np.concatenate(columns)]
        elif _is_arrow(first):
            chunks = [chunk for column in columns for chunk in getattr(column, "chunks", [column])]
            with contextlib.suppress(TypeError):  # They differ in type, which Arrow notices faster than we can.
                columns = [sys.modules["pyarrow"].chunked_array(chunks, first.type)]
    return [to_column(column, exact) for column in columns]


def _is_arrow(values: object) -> bool:
    return type(values).__module__.startswith("pyarrow")


def is_pandas(values: object) -> bool:
    return type(values).__module__.startswith("pandas")


def _without_pandas(values: Any) -> Any:
    if not is_pandas(values):
        return values
    if getattr(values.dtype, "storage", None) == "pyarrow":
        return getattr(values, "array", values).__arrow_array__()
    return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.to_numpy(object, na_value=None)


def is_absent(value: object) -> bool:
    """None, NaN, and pandas' NA and NaT."""
    nan = isinstance(value, float | np.floating | np.datetime64 | decimal.Decimal) and value != value
    return value is None or bool(nan) or type(value).__name__ in ("NAType", "NaTType")


def to_cells(columns: Sequence[Column], rows: int) -> Cells:
    """The text of some columns of `rows` cells each. One `Column` may hold several, end to end."""
    if len(columns) == 1 and columns[0].bounds is None and columns[0].size == rows:
        data, *span = to_strings(columns[0].items)
        return Cells.single(padded(data), span[0][:, None], span[1][:, None])
    texts = []
    starts = []
    ends = []
    edges = []
    size = 0
    items = 0
    for column in columns:
        strings = to_strings(column.items)
        texts.append(strings.data)
        starts.append(strings.starts + size)
        ends.append(strings.ends + size)
        edges.append(column.edges[:-1] + items)
        size += len(strings.data)
        items += len(strings.starts)
    bounds = np.concatenate([*edges, np.array([items])])
    none = np.empty(0, np.int64)
    shape = ((len(bounds) - 1) // rows, rows) if rows else (len(columns), 0)
    first, last = (np.ascontiguousarray(edge.reshape(shape).T) for edge in (bounds[:-1], bounds[1:]))
    return Cells(padded(*texts), np.concatenate([none, *starts]), np.concatenate([none, *ends]), first, last)


def to_strings(items: Items) -> Strings:
    """The text that a CSV file would have for each item. A missing one is empty."""
    if isinstance(items, Strings):
        return items
    if isinstance(items, Coded):
        data, starts, ends = to_strings(items.distinct)
        return Strings(data, starts[items.which], ends[items.which])
    if isinstance(items, np.ndarray):
        if items.dtype.kind in "iu":
            return _from_integers(items)
        if items.dtype.kind == "f":
            missing = np.isnan(items)
            numbers = np.where(missing, 0, items).astype(np.float64)
            if ((np.abs(numbers) < 2.0**63) & (numbers == np.floor(numbers))).all():
                data, starts, ends = _from_integers(numbers.astype(np.int64))
                return Strings(data, np.where(missing, ends, starts), ends)
        distinct, which = np.unique(items, return_inverse=True)
        return to_strings(Coded(list(distinct), which))
    try:
        data = "\0".join(items).encode(errors="replace")
    except TypeError:
        items = list(map(csv_text, items))
        data = "\0".join(items).encode(errors="replace")
    ends = np.append(np.flatnonzero(np.frombuffer(data, np.uint8) == 0), len(data))
    if len(ends) != len(items):  # Some have a NUL of their own.
        ends = np.cumsum([len(item.encode(errors="replace")) + 1 for item in items], dtype=np.int64) - 1
    return Strings(data, np.append(0, ends[:-1] + 1)[: len(ends)], ends)


def to_list(items: Items) -> list[Any]:
    """The items as Python values."""
    if isinstance(items, Strings):
        data = bytes(items.data)
        return [data[start:end].decode(errors="replace") for start, end in zip(items.starts, items.ends, strict=True)]
    if isinstance(items, Coded):
        return [items.distinct[k] for k in items.which.tolist()]
    return items if isinstance(items, list) else list(items.tolist())


def csv_text(value: object) -> str:
    """The text that a CSV file would have for one value."""
    if isinstance(value, str):
        return value
    if is_absent(value):
        return ""
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    if isinstance(value, np.datetime64):
        return str(python_time(value))
    if isinstance(value, dict | set | list | tuple | np.ndarray):
        raise DataError(f"expected a number or text, found a {type(value).__name__}")
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def python_time(value: np.datetime64) -> Any:
    """A date or a datetime, or text if Python's types cannot hold it."""
    coarse = value.astype("datetime64[us]") if np.datetime_data(value.dtype)[0] == "ns" else value
    return coarse.item() if coarse == value and not isinstance(coarse.item(), int) else str(value).replace("T", " ")


def _from_arrow(array: Any, exact: bool) -> Column:
    import pyarrow as pa

    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if isinstance(array, pa.ExtensionArray):
        if array.type.extension_name == "arrow.uuid":
            return _from_distinct(array.storage, lambda value: uuid.UUID(bytes=value.as_py()))
        is_boolean = array.type.extension_name == "arrow.bool8"
        return _from_arrow(array.storage.cast(pa.bool_()) if is_boolean else array.storage, exact)
    if isinstance(array, pa.DictionaryArray):
        return _from_arrow(array.dictionary_decode(), exact)
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        inner = _from_arrow(array.flatten(), exact)
        bounds = offsets_of(array.value_lengths().fill_null(0).to_numpy())
        return Column(inner.items, bounds if inner.bounds is None else inner.bounds[bounds])
    if pa.types.is_fixed_size_binary(array.type) or pa.types.is_binary_view(array.type):
        array = array.cast(pa.large_binary())
    if pa.types.is_string_view(array.type):
        array = array.cast(pa.large_string())
    if isinstance(array, pa.BooleanArray) and not exact:
        array = array.cast(pa.int8())
    if isinstance(array, pa.FloatingPointArray | pa.IntegerArray):
        if not (exact and array.null_count) or isinstance(array, pa.FloatingPointArray):
            return Column(array.to_numpy(zero_copy_only=False))
        data, starts, ends = _from_integers(array.fill_null(0).to_numpy())  # As floats, large ids would be rounded.
    elif not len(array) or pa.types.is_nested(array.type) or pa.types.is_null(array.type):
        try:
            return to_column(array.to_pylist())
        except (OverflowError, *_UNREADABLE) as error:
            raise DataError(f"expected numbers or text, found {array.type}") from error
    elif isinstance(array, pa.StringArray | pa.BinaryArray | pa.LargeStringArray | pa.LargeBinaryArray):
        _, offsets, text = array.buffers()
        large = isinstance(array, pa.LargeStringArray | pa.LargeBinaryArray)
        edges = np.frombuffer(offsets, np.int64 if large else np.int32, array.offset + len(array) + 1)[array.offset :]
        data = memoryview(text or b"")[edges[0] : edges[-1]]
        edges = edges.astype(np.int64) - int(edges[0])
        starts = edges[:-1]
        ends = edges[1:]
    else:
        return _from_distinct(array, _python_value)
    if array.null_count:
        valid = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")[array.offset :]
        ends = np.where(valid[: len(array)], ends, starts)
    is_binary = isinstance(array, pa.BinaryArray | pa.LargeBinaryArray)
    return Column((Binary if is_binary else Strings)(data, starts, ends))


def _from_distinct(array: Any, convert: Callable[[Any], object]) -> Column:
    """Dates, decimals and the like are spelled by Python, each distinct value once."""
    try:
        encoded = array.dictionary_encode()
        distinct = list(map(convert, encoded.dictionary))
    except (NotImplementedError, *_UNREADABLE) as error:
        raise DataError(f"expected numbers or text, found {array.type}, which cannot be read ({error})") from error
    which = encoded.indices.cast("int64").fill_null(len(distinct)).to_numpy()
    return Column(Coded([*distinct, None], which))


def _python_value(scalar: Any) -> object:
    try:
        return scalar.as_py()
    except OverflowError:  # Python's dates end with the year 9999, and databases write "never" beyond it.
        return f"{scalar.type} {scalar.value}"


def _from_integers(values: NDArray[Any]) -> Strings:
    text = np.empty(len(values) * _INTEGER_BYTES, np.uint8)
    starts = np.empty(len(values), np.int64)
    _spell(values.astype(np.int64), values.dtype.kind == "i", text, starts)
    return Strings(text.data, starts, np.arange(1, len(values) + 1) * _INTEGER_BYTES)


@jit
def _spell(values: Ints, signed: bool, text: Text, starts: Ints) -> None:
    """Write each integer in decimal at the right of its own stretch of `text`."""
    for k in range(len(values)):
        negative = signed and values[k] < 0
        at = (k + 1) * _INTEGER_BYTES
        rest = np.uint64(-values[k] if negative else values[k])
        while True:
            at -= 1
            text[np.uint64(at)] = np.uint64(ZERO) + rest % np.uint64(10)
            rest //= np.uint64(10)
            if rest == 0:
                break
        if negative:
            at -= 1
            text[at] = MINUS
        starts[k] = at
