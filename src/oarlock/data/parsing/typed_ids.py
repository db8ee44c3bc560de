"""The hashed ids of typed values: those that the text in a CSV file would get, or an error if that text is lost."""

import contextlib
import dataclasses
import datetime
import decimal
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data.parsing import traits, values
from oarlock.data.parsing.block import by_row
from oarlock.data.parsing.faults import Faults
from oarlock.data.parsing.scan import Ints
from oarlock.data.parsing.spelling import AS_TEXT, Spelling, lost_digits
from oarlock.data.parsing.values import Binary, Coded, Column, Items, Strings, joined, to_cells, to_column
from oarlock.errors import DataError

MANY_ROWS = 1000  # With fewer rows than this, the cost is in the calls, so columns are handled together.

_PLAIN_TYPES = {str, int, bool, type(None)}


def hashed_ids(columns: list[Any], rows: int, spelling: Spelling, faults: Faults) -> tuple[Ints, NDArray[np.int32]]:
    """The ids of one column for each slot, row by row, and how many each cell has."""
    numeric = _NumericSlots(columns)
    if rows < MANY_ROWS or len(columns) < 2:
        converted = []
        with contextlib.suppress(DataError):  # One by one, the column at fault is named.
            converted = joined(columns)
        is_plain = all(_is_plain(column.items, spelling.has(slice(None), traits.EXPONENT)) for column in converted)
        if not converted or not is_plain:
            converted = [id_column(column, spelling, slot) for slot, column in enumerate(columns)]
        return spelling.ids(to_cells(converted, rows), faults, 0, numeric)
    # Long columns go one at a time, so that each stays in the processor's cache.
    found = [
        spelling.ids(to_cells([id_column(column, spelling, slot)], rows), faults, slot, numeric)
        for slot, column in enumerate(columns)
    ]
    return by_row(np.concatenate([ids for ids, _ in found]), np.concatenate([sizes for _, sizes in found]), rows)


def id_column(raw: Any, spelling: Spelling, slot: int) -> Column:
    """A slot's column, with the text that each of its values is hashed by."""
    try:
        items, bounds = to_column(raw)
        return Column(values.to_strings(_respelled(items, spelling, slot)), bounds)
    except DataError as error:
        raise DataError(f"column {spelling.slots[slot]!r}: {error}") from None


def plain_text(value: object) -> str:
    """The text that a value is hashed by, where nothing is known of its column."""
    return _text_of(value, Spelling([""], ("",), ("",), None), 0)


def restore_missing_words(name: str, column: Any, words: Sequence[str]) -> Any:
    """Put back the id, such as `NA`, that pandas has read as missing. `words` are all that it may have been."""
    series = sys.modules["pandas"].Series(column)
    if not series.hasnans:
        return column
    if len(words) > 1:
        raise DataError(
            f"column {name!r}: the training data has the ids {' and '.join(map(repr, words))}, and pandas has made a "
            'missing value of one. Read it with keep_default_na=False, or say which is meant, as with fillna("")'
        )
    return series.astype(object).where(series.notna(), words[0])


@dataclasses.dataclass
class _NumericSlots:
    """The slots whose columns hold numbers. It is rarely asked, so it looks only then."""

    columns: list[Any]

    def __contains__(self, slot: Any) -> bool:
        column = self.columns[slot]
        if "string" in str(getattr(column, "type", "")):  # Arrow's text.
            return False
        items = column.to_pylist() if hasattr(column, "to_pylist") else values.to_list(to_column(column).items)
        flat = (item for cell in items for item in (cell if isinstance(cell, list) else [cell]))
        return any(isinstance(item, numbers.Number) and not values.is_absent(item) for item in flat)


def _is_plain(items: Items, had_exponents: bool) -> bool:
    """Whether the values have one spelling."""
    if isinstance(items, np.ndarray) and items.dtype.kind == "f":
        return not (had_exponents or ((np.abs(items) >= _exact_below(items.dtype)) | (items % 1 > 0)).any())
    if isinstance(items, np.ndarray):
        return True
    return type(items) is Strings or (isinstance(items, list) and _PLAIN_TYPES.issuperset(map(type, items)))


def _respelled(items: Items, spelling: Spelling, slot: int) -> Items:
    if _is_plain(items, spelling.has(slot, traits.EXPONENT)):
        return items
    if isinstance(items, Binary):
        return _from_binary(items, spelling, slot)
    if isinstance(items, np.ndarray):
        distinct, which = np.unique(items, return_inverse=True)
        items = Coded(list(distinct), which)
    if isinstance(items, Coded):
        return Coded([_text_of(value, spelling, slot) for value in items.distinct], items.which)
    return [_text_of(value, spelling, slot) for value in items]


def _from_binary(items: Binary, spelling: Spelling, slot: int) -> Strings:
    text = items.as_text()
    if len(text.data) != (items.ends - items.starts).sum():
        spelling.respelled.add(spelling.slots[slot])
    return text if spelling.version > 1 else items


def _text_of(value: Any, spelling: Spelling, slot: int) -> str:
    if isinstance(value, str) or values.is_absent(value):
        return values.csv_text(value)
    if isinstance(value, bytes | bytearray):
        data, _, ends = _from_binary(Binary(value, np.array([0]), np.array([len(value)])), spelling, slot)
        return bytes(data[: ends[0]]).decode(errors="backslashreplace")
    if isinstance(value, np.datetime64):
        value = values.python_time(value)
    if isinstance(value, datetime.date):
        return spelling.date_text(slot, value)
    if isinstance(value, datetime.time) and spelling.has(slot, traits.NO_SECONDS):
        return str(value).removesuffix(":00")
    keeps_zeros = spelling.has(slot, traits.TRAILING_ZERO)
    if isinstance(value, decimal.Decimal):
        text = f"{value:f}"
        text = text.rstrip("0").rstrip(".") if "." in text and not keeps_zeros else text
        if text != str(value) and not str(value).rstrip("0").endswith("."):
            spelling.respelled.add(spelling.slots[slot])
        return text if spelling.version > 1 else str(value)
    if isinstance(value, float | np.floating):
        if is_rounded(value):
            raise DataError(lost_digits(str(value)))
        if keeps_zeros and not value.is_integer():
            raise DataError(
                f"found the number {value}, which the training data may have with zeros after it. {AS_TEXT}"
            )
        if spelling.has(slot, traits.EXPONENT) or (spelling.has(slot, traits.MORE_DIGITS) and not value.is_integer()):
            raise DataError(f"found the number {value}, which the training data may write in another way. {AS_TEXT}")
    return values.csv_text(value)


def is_rounded(value: Any) -> bool:
    """Whether this is a float that stands for more than one whole number."""
    return isinstance(value, float | np.floating) and _exact_below(type(value)) <= abs(float(value)) < np.inf


def _exact_below(kind: Any) -> float:
    """From here on, a float of this type stands for more than one whole number."""
    return float(2 ** (np.finfo(kind).nmant + 1))
