"""What is wrong with the rows of a chunk, and the words for it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data.parsing.respell import has_lost_digits
from oarlock.data.parsing.scan import MAX_ROW_IDS, Ints, Text
from oarlock.kernels.jit import helper

# NumPy integers, because Numba compiles a helper again for each Python constant that it is called with.
_CODES: Sequence[Any] = list(np.arange(1, 17))
COUNT, ID, NUMBER, WIDTH, LEFTOVER, TOO_MANY, PAIR, FIELD, ID_COUNT, SHORT, LONG, QUOTE, CUT, JSON, OBJECT, TWICE = (
    _CODES
)

_MESSAGES = {
    COUNT: f"expected a count from 0 to {MAX_ROW_IDS:,}, found {{text}}",
    ID: "expected an id (a whole number from -2^63 to 2^64-1), found {text}",
    NUMBER: "expected a finite number, found {text}",
    WIDTH: "expected {wanted} value(s), found {got}",
    LEFTOVER: "expected the end of the line after this column, found {text}",
    TOO_MANY: f"expected at most {MAX_ROW_IDS:,} ids in a row, found more",
    PAIR: "expected {shape}, found {text}",
    FIELD: "expected one of the schema's fields, which count from 0, found {text}",
    ID_COUNT: "expected one id for each of the {wanted} slots, found {got}; name one slot to pool all ids",
    SHORT: "expected {wanted} fields, found {got}; if empty last fields were stripped, set pad_short_rows = true",
    LONG: "expected {wanted} fields, found {got}; a value that holds the separator needs quotes",
    QUOTE: "expected a closing quote and then a separator, found {text}; if quotes are ordinary text here, set "
    "quoting = false (--no-quoting), and if quoted values span lines that look like rows, quoting = true (--quoting)",
    CUT: "expected as many values as the count says, found fewer; the line ends too soon",
    JSON: "expected one whole JSON object on each line, found {text}",
    OBJECT: "expected a value or a list, found an object; name its fields as `column.field`",
    TWICE: "expected this key once, found it twice",
}


@helper
def report(table: Ints, row: int, code: int, column: int, first: int, second: int) -> None:
    """Record a row's fault. `first` and `second` are the span of the text at fault, or the counts wanted and found."""
    table[row, 0] = code
    table[row, 1] = column
    table[row, 2] = first
    table[row, 3] = second


def decode(data: bytes) -> str:
    """Part of some text, for a message or a kept column. It may be cut anywhere, or come from a binary column."""
    return data.decode(errors="backslashreplace")


def quoted(text: str) -> str:
    """What was found, for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...") if text else "nothing"


class Faults:
    """The bad rows among those parsed. Messages are written only when asked for."""

    def __init__(self, rows: int) -> None:
        self.bad = np.zeros(rows, np.bool_)
        self._found: list[tuple[NDArray[np.bool_], Callable[[int], str]]] = []

    def add(self, bad: NDArray[np.bool_], describe: Callable[[int], str]) -> None:
        """Mark rows as bad. `describe(row)` says why."""
        if bad.any():
            self.bad |= bad
            self._found.append((bad, describe))

    def table(self) -> Ints:
        """A table for a kernel to `report` to."""
        return np.zeros((len(self.bad), 4), np.int64)

    def add_table(self, table: Ints, text: Text, columns: Sequence[str], shape: str = "") -> None:
        """Mark the rows that a kernel reported. `shape` is how the format writes a token."""

        def describe(row: int) -> str:
            code, column, first, second = table[row].tolist()
            found = decode(text[first:second][:400].tobytes())
            message = _MESSAGES[code].format(text=quoted(found), wanted=first, got=second, shape=shape)
            if code in (COUNT, ID, NUMBER) and not found:
                message += "; the line ends too soon"
            elif code == QUOTE and '\\"' in found:
                message = f"""found {quoted(found)}; write a quote within quotes as "", as Spark does with escape='"'"""
            elif code == ID and has_lost_digits(found):
                message += ", a float that has lost its last digits"
            elif code == NUMBER and found.strip("+-0123456789,.") == "" and found.strip("+-0123456789"):
                message += "; write numbers with one kind of decimal mark and no thousands separators"
            return f"column {columns[column]!r}: {message}" if column >= 0 else message

        self.add(table[:, 0] != 0, describe)

    def explain(self, row: int) -> str:
        """The first thing wrong with a bad row."""
        return next(describe(row) for bad, describe in self._found if bad[row])
