"""CSV, with any separator.

The fields are split by a kernel of our own. PyArrow's reader cannot parse only one worker's rows, pad a
short row, or see a quote after a space, and it does not say on which line a bad value is.
"""

import dataclasses
import logging
from collections.abc import Iterator

import numpy as np

from oarlock.data import faults as fault
from oarlock.data.assemble import Plan
from oarlock.data.block import Block
from oarlock.data.cells import Cells, check_id_limit
from oarlock.data.faults import Faults, quoted, report
from oarlock.data.formats import Chunk, dialect, lines
from oarlock.data.formats.lines import closing_quote, ends_field, is_padding
from oarlock.data.names import Header, fields_of, fold, listed
from oarlock.data.scan import Ints, Text, borrowed, byte, skip_spaces
from oarlock.data.schema import Schema
from oarlock.data.streams import Stream
from oarlock.errors import ConfigError, DataError
from oarlock.kernels.jit import jit

_log = logging.getLogger("oarlock")


def chunks(stream: Stream, schema: Schema, scoring: bool) -> Iterator[Chunk]:
    """Read a CSV file."""
    stream.recode()
    wanted = (*schema.target_names, *schema.feature_names, *schema.keep_names)
    widths = [len(layout) for layout in _unnamed_layouts(schema, scoring)]
    table = dialect.sniff(stream.sample(), wanted, widths, list_separator=schema.list_separator)
    if not table.rows:
        return lines.chunks(stream, _Parser.refuse(stream.name), lines.Rules())
    header, body = _find_header(stream.name, table, schema, scoring, wanted)
    parser = _Parser(header, dataclasses.replace(table, rows=table.rows[body:]), schema, scoring)
    separator = ord(table.separator)
    # Spreadsheets leave rows of bare separators. Where there is no label to miss, such a row is a real one.
    filler = separator if schema.label_names and parser.plan.absent.isdisjoint(schema.label_names) else -1
    return lines.chunks(stream, parser, lines.Rules(separator, filler, table.lines[body - 1] if body else 0))


def _unnamed_layouts(schema: Schema, scoring: bool) -> list[list[str]]:
    """The fields that a file without a header may have. `name[n]` takes n fields, or one that holds a list."""
    try:
        order = schema.order()
    except ConfigError:
        return []
    unneeded = [(), schema.label_names, schema.target_names, (*schema.target_names, *schema.ignore_names)]
    orders = [
        [name for name in order if name not in dropped or name in schema.keep_names]
        for dropped in (unneeded if scoring else unneeded[:1])
    ]
    spread = [
        [field for name in order for field in fields_of(name, schema.dense_columns.get(name, 1))] for order in orders
    ]
    return spread + (orders if schema.list_separator else [])


def _find_header(
    file: str, table: dialect.Table, schema: Schema, scoring: bool, wanted: tuple[str, ...]
) -> tuple[Header, int]:
    """The names of the fields, and the first row of data."""
    top, hits = table.header_row(wanted)
    first = table.first_row()
    # A row of data may hold some columns' names by chance, above all if they are numbers.
    words = {fold(name) for name in wanted if not name.isdigit()}
    named = [k for k, field in enumerate(table.rows[top]) if fold(field) in words]
    recurs = any(row[k : k + 1] == [table.rows[top][k]] for row in table.rows[top + 1 : top + 100] for k in named)
    if hits == len(set(wanted)) or (named and not recurs and (top == first or 2 * hits > len(schema.feature_names))):
        names = table.rows[top]
        while not names[-1]:
            names = names[:-1]
        return Header(names, f"{file}, line {table.lines[top]}"), top + 1
    where, rows = f"{file}, line {table.lines[first]}", table.rows[first:]
    found = f"found {quoted(table.separator.join(rows[0]))}"
    layouts = _unnamed_layouts(schema, scoring)
    if not layouts:
        raise DataError(f"{where}: expected a header with {listed(wanted)}, {found}; if there is none, set `columns`")
    for width in (table.width, max(map(len, rows)), table.used):
        for layout in layouts:
            if len(layout) == width:
                return Header(layout, where), first
    if schema.pad_short_rows and table.width < len(layouts[0]):
        return Header(layouts[0], where), first
    raise DataError(
        f"{where}: expected a header, or {len(layouts[0])} fields ({listed(layouts[0])}), {found} with "
        f"{len(rows[0])} field(s); `columns` names the fields of a file that has no header"
    )


class _Parser:
    def __init__(self, header: Header, table: dialect.Table, schema: Schema, scoring: bool) -> None:
        self.plan = plan = Plan.for_header(schema, scoring, header)
        self._names, self._separator = header.names, table.separator
        self._number_names: list[str] = []
        self._widths: list[int] = []
        for name, (_, width) in plan.numbers.items():
            fields = header.spread(name, width)
            self._number_names += fields
            self._widths += [width // len(fields)] * len(fields)
        self._numbers = np.array([header.find(name) for name in self._number_names], np.int64)
        self._slots = np.array([header.find(name) for name in schema.slot_names], np.int64)
        # The kernel leaves one more field, always empty, for the columns that are absent.
        places = [len(header.names) if name in plan.absent else header.find(name) for name in plan.texts]
        self._texts = np.array(places, np.int64)
        cells = [[row[k] for row in table.rows if k < len(row)] for k in self._numbers.tolist()]
        self._point = dialect.decimal_mark(table.separator, cells)
        self._most = max(len(header.names), table.width)
        self._pad = schema.pad_short_rows
        if self._pad is None:
            self._pad = dialect.strips_last_fields(table, table.rows, len(header.names))
            if self._pad:
                _log.info("%s: many rows are short, so their last fields are taken to be empty", header.where)

    @staticmethod
    def refuse(file: str) -> lines.Parser:
        """For a file whose start has no row to learn from."""

        def parse(text: Text, starts: Ints, ends: Ints) -> tuple[Block, Faults]:
            raise DataError(f"{file}, line 1: expected a header or a row of CSV, found neither at the file's start")

        return parse

    def __call__(self, text: Text, starts: Ints, ends: Ints) -> tuple[Block, Faults]:
        schema, faults, width = self.plan.schema, Faults(len(starts)), len(self._names)
        spans, table = np.zeros((2, len(starts), width + 1), np.int64), faults.table()
        _split_fields(text, starts, ends, ord(self._separator), 1 if self._pad else width, self._most, spans, table)
        faults.add_table(table, text, self._names)

        def cells(columns: Ints) -> Cells:
            first = np.arange(len(starts))[:, None] * (width + 1) + columns
            return Cells(text, spans[0].ravel(), spans[1].ravel(), first, first + 1)

        numbers = np.full((len(starts), self.plan.width), np.nan, np.float32)
        numbers[:, : sum(self._widths)] = cells(self._numbers).numbers(
            self._number_names, self._widths, schema.list_separator, self._point, faults
        )
        ids, counts = cells(self._slots).ids(schema.spaces, schema.list_separator)
        check_id_limit(counts, len(ids), faults)
        texts = text, spans[0][:, self._texts], spans[1][:, self._texts]
        return self.plan.block(numbers, ids, counts, texts, faults), faults


@jit
def _split_fields(
    text: Text, starts: Ints, ends: Ints, separator: int, least: int, most: int, spans: Ints, table: Ints
) -> None:
    """Find each field's text, without padding or quotes. Doubled quotes are undone in place."""
    text, width = borrowed(text), spans.shape[2] - 1
    for row in range(len(starts)):
        at, end, field, overflow = starts[row], ends[row], 0, False
        while at <= end:
            if separator == 32:
                at = skip_spaces(text, at, end)
                if at == end:
                    break
            while is_padding(byte(text, at), separator):
                at += 1
            start = stop = at
            if byte(text, at) == 34:
                close = closing_quote(text, at, end)
                at = min(close + 1, end)
                while is_padding(byte(text, at), separator):
                    at += 1
                if close == end or not ends_field(byte(text, at), separator):
                    report(table, row, fault.QUOTE, min(field, width - 1), start, end)
                    break
                source = start + 1
                while source < close:
                    text[stop] = byte(text, source)
                    source += 2 if byte(text, source) == 34 else 1
                    stop += 1
            else:
                while not ends_field(byte(text, at), separator):
                    at += 1
                stop = at
                while stop > start and is_padding(byte(text, stop - 1), separator):
                    stop -= 1
            if field < width:
                spans[0, row, field], spans[1, row, field] = start, stop
            else:
                overflow |= start < stop
            field += 1
            at += 1
        if table[row, 0] == 0 and (overflow or not least <= field <= most):
            report(table, row, fault.SHORT if field < least else fault.LONG, min(field, width - 1), width, field)
