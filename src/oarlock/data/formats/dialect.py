"""Working out how a CSV file is written: its separator, its header, its decimal mark."""

import collections
import csv
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

from oarlock.data.names import fold, spellings
from oarlock.data.schema import Schema

# In order of preference: a comma may be a decimal mark, and a bar may divide a list.
_SEPARATORS = ("\t", "\x01", ";", ",", "::", "|", " ")
_TITLE_ROWS = 30
_STAND_IN = "\uffff"  # Python's reader takes a separator of one character only.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,]\d{3})+")

NO_MARK = "\n"  # No number holds one.


@dataclasses.dataclass(frozen=True)
class Preview:
    """The start of a CSV file, split at one separator.

    Attributes:
        separator: A space stands for any run of white space.
        rows: The rows that are not blank, with their fields trimmed.
        lines: The line on which each row ends.
    """

    separator: str
    rows: list[list[str]]
    lines: list[int]

    @functools.cached_property
    def width(self) -> int:
        """The most common number of fields."""
        counts = collections.Counter(map(len, self.rows))
        return max(counts, key=lambda width: (counts[width], width), default=0)

    @property
    def used(self) -> int:
        """The number of fields up to the last that is not empty in some row."""
        return max((k + 1 for row in self.rows for k, field in enumerate(row) if field), default=0)

    def header_row(self, names: Collection[str]) -> tuple[int, int]:
        """The early row that has the most of these names, and how many it has."""
        wanted = set(map(fold, names))
        best = 0
        most = 0
        for number, row in enumerate(self.rows[:_TITLE_ROWS]):
            hits = len(wanted & set().union(*map(spellings, set(row))))
            if hits > most:
                best = number
                most = hits
            if hits == len(wanted):
                break
        return best, most

    def names_at(self, top: int) -> list[str]:
        """The names in a row that is the header. R leaves out the name of its first column, that of the rows' names."""
        names = self.rows[top]
        body = self.rows[top + 1 :]
        has_one_more = all(len(row) == len(names) + 1 for row in body) and any(row[-1] for row in body)
        if has_one_more and len({row[0] for row in body}) == len(body) > 2:
            return ["", *names]
        while not names[-1]:
            names = names[:-1]
        return names

    def first_row(self) -> int:
        """The first row that is not a title: a comment, or one cell of words above a wider table."""
        wide = self.width > 1
        for k, row in enumerate(self.rows[:_TITLE_ROWS]):
            alone = wide and not any(row[1:]) and (len(row) == 1 or self.width > 2)
            comment = row[0].startswith("#") and (len(row) != self.width or alone)
            if not (comment or row[0].startswith("sep=") or (alone and re.search(r"[^\W\d].*[\w`]|``", row[0]))):
                return k
        return 0


def split(sample: str, separator: str, most: int, quoting: bool | None) -> Preview:
    """Split the first rows of a sample."""
    if separator == " ":
        sample = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t\r]+", " ", sample))
    delimiter = separator if len(separator) == 1 else _STAND_IN
    text = io.StringIO(sample.replace(separator, delimiter).replace("\r", " "), newline="\n")
    quotes: Any = csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, quoting=quotes)
    rows = []
    lines = []
    try:
        for row in itertools.islice(reader, most):
            if any(fields := [field.replace(delimiter, separator).strip() for field in row]):
                rows.append(fields)
                lines.append(reader.line_num)
    except csv.Error:
        pass  # A huge field ends the sample. The real parser has its own limits and messages.
    return Preview(separator, rows, lines)


def sniff(sample: str, schema: Schema, names: Collection[str], widths: Collection[int], most: int = 500) -> Preview:
    """Split a sample at the schema's separator, or the one that best finds `names` or gives one of `widths`."""

    def merit(table: Preview) -> tuple[int, bool, bool, float]:
        body = [len(row) for row in table.rows[table.first_row() :]]
        steady = body.count(table.width) / max(len(body), 1)
        # Stripped last fields make rows uneven, but leave a tab in every one.
        if table.separator in "\t\x01" and min(body, default=0) > 1:
            steady = 1.0
        fits = any(width in widths for width in (table.width, max(body, default=0), table.used))
        return table.header_row(names)[1], fits, table.width > 1, round(steady, 1)

    # Python's reader refuses a very long field, and only a field's start matters here.
    if max(map(len, sample.split("\n"))) > 100_000:
        inside = f'[^\\n"\\t\\x01;,{re.escape(schema.separator or "")}]+'
        sample = re.sub(inside, lambda field: field[0][:100_000], sample)
    if schema.separator:
        return split(sample, schema.separator, most, schema.quoting)
    start = "\n".join(sample.split("\n", 60)[:60])
    # The comma is always tried, since it also fits a file of one column, whose phrases must not be split at spaces.
    separators = [mark for mark in _SEPARATORS if mark == "," or (mark in start and mark != schema.list_separator)]
    best = max((split(start, mark, 60, schema.quoting) for mark in separators), key=merit)
    return split(sample, best.separator, most, schema.quoting)


def decimal_mark(separator: str, columns: Sequence[Sequence[str]]) -> str:
    """The decimal mark that some columns of numbers use: "" if either may follow, `NO_MARK` if neither may.

    `1,234` and `1.234` can also be whole numbers. Where they may well be, the reader must refuse them.
    """
    marked = [cell for column in columns for cell in column if "," in cell or "." in cell]
    clear = [cell for cell in marked if not _GROUPED.fullmatch(cell)]
    if clear:
        return "," if 2 * sum("," in cell and "." not in cell for cell in clear) > len(clear) else "."
    if separator != ";":
        return "."
    for column in columns:
        whole = [cell.lstrip("+-") for cell in column if cell.lstrip("+-").isdigit()]
        if whole and max(map(len, whole)) <= 3 and sum(bool(_GROUPED.fullmatch(cell)) for cell in column) >= 3:
            return NO_MARK
    if not marked:
        return ""
    return "," if "," in marked[0] else "."


def strips_last_fields(table: Preview, rows: list[list[str]], width: int) -> bool:
    """Whether short rows are this file's way to write empty last fields, and not damage.

    Such a file never ends a row with a separator, and has short rows as a habit.
    """
    short = sum(len(row) < width for row in rows)
    if short < 2 or any(not row[-1] for row in rows):
        return False
    return short >= 0.05 * len(rows) or (table.separator == "\t" and any("" in row for row in rows))
