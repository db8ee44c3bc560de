"""CSV, with any separator.

The fields are split by a kernel of our own. PyArrow's reader cannot parse only one worker's rows, pad a
short row, or see a quote after a space, and it does not say on which line a bad value is.
"""

import dataclasses
import logging
from collections.abc import Iterator

import numpy as np

from oarlock.data.formats import Chunk, dialect, headers, lines
from oarlock.data.formats.lines import LONG_SEPARATOR, closing_quote, ends_field, is_padding
from oarlock.data.io.streams import Stream
from oarlock.data.names import Header
from oarlock.data.parsing import faults as fault
from oarlock.data.parsing.block import Block
from oarlock.data.parsing.cells import Cells, check_id_limit
from oarlock.data.parsing.faults import Faults, report
from oarlock.data.parsing.plan import ParsePlan
from oarlock.data.parsing.scan import Ints, Text, byte, find, skip_spaces
from oarlock.data.parsing.spelling import Spelling
from oarlock.data.schema import Schema
from oarlock.errors import DataError
from oarlock.kernels.jit import helper, jit
from oarlock.kernels.runs import borrowed

_log = logging.getLogger("oarlock")


def sniff(stream: Stream, schema: Schema, scoring: bool) -> dialect.Preview:
    """The start of a file, split into fields."""
    widths = [len(layout) for layout in headers.unnamed_layouts(schema, scoring)]
    return dialect.sniff(stream.sample(), schema, headers.wanted_names(schema), widths)


def chunks(
    reader: lines.LineReader,
    stream: Stream,
    table: dialect.Preview,
    top: headers.Layout | None,
    schema: Schema,
    scoring: bool,
    spelling: Spelling,
) -> Iterator[Chunk]:
    """Read a CSV file that starts with `table`. Only one without rows there has no `top`."""
    if top is None:
        return reader.chunks(stream, _Parser.refuse(stream.name), lines.Rules())
    parser = _Parser(top.header, dataclasses.replace(table, rows=table.rows[top.body :]), schema, scoring, spelling)
    rules = lines.Rules(
        parser.separator,
        # Spreadsheets leave rows of bare separators. Where there is no label to miss, such a row is a real one.
        filler=parser.separator if schema.label_names and not scoring else -1,
        skip=table.lines[top.body - 1] if top.body else 0,
        quote=parser.quote,
        width=len(top.header.names) if schema.quoting is None else 0,
    )
    return reader.chunks(stream, parser, rules, parser.written if len(parser.written) > 1 else None)


class _Parser:
    def __init__(
        self, header: Header, table: dialect.Preview, schema: Schema, scoring: bool, spelling: Spelling
    ) -> None:
        self._spelling = spelling
        self.plan = plan = ParsePlan.for_header(schema, scoring, header)
        self._names = header.names
        self.quote = -1 if schema.quoting is False else 34
        self.written = np.frombuffer(bytearray(table.separator.encode()), np.uint8)
        self.separator = int(self.written[0]) if len(self.written) == 1 else LONG_SEPARATOR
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
        schema = self.plan.schema
        faults = Faults(len(starts))
        width = len(self._names)
        spans = np.zeros((2, len(starts), width + 1), np.int64)
        table = faults.table()
        least = 1 if self._pad else width
        _split_fields(text, starts, ends, self.separator, self.written, self.quote, least, self._most, spans, table)
        faults.add_table(table, text, self._names)

        def cells(columns: Ints) -> Cells:
            first = np.arange(len(starts))[:, None] * (width + 1) + columns
            return Cells(text, spans[0].ravel(), spans[1].ravel(), first, first + 1)

        numbers = np.full((len(starts), self.plan.width), np.nan, np.float32)
        numbers[:, : sum(self._widths)] = cells(self._numbers).numbers(
            self._number_names, self._widths, schema.list_separator, self._point, faults
        )
        ids, counts = self._spelling.ids(cells(self._slots), faults)
        check_id_limit(counts, len(ids), faults)
        texts = text, spans[0][:, self._texts], spans[1][:, self._texts]
        return self.plan.block(numbers, ids, counts, texts, faults), faults


@helper
def _restore(text: Text, at: int, end: int, written: Text) -> None:
    for place in range(at, end):
        if byte(text, place) == LONG_SEPARATOR:
            for k in range(len(written)):
                text[place + k] = written[k]


@jit
def _split_fields(
    text: Text,
    starts: Ints,
    ends: Ints,
    separator: int,
    written: Text,
    quote: int,
    least: int,
    most: int,
    spans: Ints,
    table: Ints,
) -> None:
    """Find each field's text, without padding or quotes. Within quotes, `""` and `written` are restored in place."""
    text = borrowed(text)
    written = borrowed(written)
    width = spans.shape[2] - 1
    for row in range(len(starts)):
        at = starts[row]
        end = ends[row]
        field = 0
        overflow = False
        while at <= end:
            if separator == 32:
                at = skip_spaces(text, at, end)
                if at == end:
                    break
            while is_padding(byte(text, at), separator):
                at += 1
            start = stop = at
            if byte(text, at) == quote:
                close = closing_quote(text, at, end)
                at = min(close + 1, end)
                while is_padding(byte(text, at), separator):
                    at += 1
                if close == end or not ends_field(byte(text, at), separator):
                    report(table, row, fault.QUOTE, min(field, width - 1), start, find(text, start, end, separator))
                    break
                source = start + 1
                if separator == LONG_SEPARATOR:
                    _restore(text, source, close, written)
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
                spans[0, row, field] = start
                spans[1, row, field] = stop
            else:
                overflow |= start < stop
            field += 1
            at += 1
        if table[row, 0] == 0 and (overflow or not least <= field <= most):
            report(table, row, fault.SHORT if field < least else fault.LONG, min(field, width - 1), width, field)
