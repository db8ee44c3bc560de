"""CSV, with any separator.

The fields are split by a kernel of our own. PyArrow's reader cannot parse only one worker's rows, pad a
short row, or see a quote after a space, and it does not say on which line a bad value is.
"""

import dataclasses
import logging

import numpy as np

from oarlock.data.formats import dialect, lines
from oarlock.data.formats.lines import LONG_SEPARATOR, closing_quote, ends_field, is_padding
from oarlock.data.names import Header
from oarlock.data.parsing import faults as fault
from oarlock.data.parsing.block import Block, offsets_of
from oarlock.data.parsing.cells import Cells, check_id_limit
from oarlock.data.parsing.faults import Faults, report
from oarlock.data.parsing.letters import QUOTE, SPACE
from oarlock.data.parsing.plan import ParsePlan
from oarlock.data.parsing.scan import Ints, Text, byte, find, find_near, padded, skip_spaces, token_end
from oarlock.data.parsing.spelling import Spelling
from oarlock.data.schema import Schema
from oarlock.errors import DataError
from oarlock.kernels.jit import helper, jit
from oarlock.kernels.runs import borrowed

_log = logging.getLogger("oarlock")


def prepare(
    table: dialect.Preview, header: Header, body: int, schema: Schema, scoring: bool, spelling: Spelling
) -> lines.Dialect:
    """How to read a CSV file that starts with `table`, in which the data begins at row number `body`."""
    parser = _Parser(header, dataclasses.replace(table, rows=table.rows[body:]), schema, scoring, spelling)
    rules = lines.Rules(
        parser.separator,
        # Spreadsheets leave rows of bare separators. Where there is no label to miss, such a row is a real one.
        filler=parser.separator if schema.label_names and not scoring else -1,
        skip=table.lines[body - 1] if body else 0,
        quote=parser.quote,
        width=len(parser.names) if schema.quoting is None else 0,
    )
    return lines.Dialect(parser, rules, parser.written if len(parser.written) > 1 else None)


def refuse(file: str) -> lines.Dialect:
    """For a file whose start has no row to learn from."""

    def parse(text: Text, starts: Ints, ends: Ints) -> tuple[Block, Faults]:
        raise DataError(f"{file}, line 1: expected a header or a row of CSV, found neither at the file's start")

    return lines.Dialect(parse)


class _Parser:
    def __init__(
        self, header: Header, table: dialect.Preview, schema: Schema, scoring: bool, spelling: Spelling
    ) -> None:
        self._spelling = spelling
        plan = ParsePlan.for_header(schema, scoring, header)
        self.plan = plan
        self.names = header.names[: len(header.names) - len(header.constants)]
        constants = [text.encode() for text in header.constants.values()]
        self._constants = b"".join(constants)
        self._constant_edges = offsets_of(np.array(list(map(len, constants)), np.int64))
        self.quote = -1 if schema.quoting is False else QUOTE
        self.written = np.frombuffer(bytearray(table.separator.encode()), np.uint8)
        self.separator = int(self.written[0]) if len(self.written) == 1 else LONG_SEPARATOR
        self._number_columns = plan.number_columns(header)
        self._numbers = np.array([header.find(column.name) for column in self._number_columns], np.int64)
        self._slots = np.array([header.find(name) for name in schema.slot_names], np.int64)
        # After the file's fields come the constants, and an empty field for the columns that are absent.
        places = [len(header.names) if name in plan.absent else header.find(name) for name in plan.texts]
        self._texts = np.array(places, np.int64)
        continuous = [header.find(name) for name in schema.continuous_names - plan.absent]
        cells = [[row[k] for row in table.rows if k < len(row)] for k in [*self._numbers.tolist(), *continuous]]
        self._point = dialect.decimal_mark(table.separator, cells)
        self._most = max(len(self.names), table.width)
        self._pad = schema.pad_short_rows
        if self._pad is None:
            self._pad = dialect.strips_last_fields(table, table.rows, len(self.names))
            if self._pad:
                _log.info("%s: many rows are short, so their last fields are taken to be empty", header.where)

    def __call__(self, text: Text, starts: Ints, ends: Ints) -> tuple[Block, Faults]:
        faults = Faults(len(starts))
        width = len(self.names)
        stride = width + len(self._constant_edges)
        spans = np.zeros((2, len(starts), stride), np.int64)
        table = faults.table()
        least = 1 if self._pad else width
        sizes = least, width, self._most
        _split_fields(text, starts, ends, self.separator, self.written, self.quote, sizes, spans, table)
        faults.add_table(table, text, self.names)
        if self._constants:
            spans[0, :, width:-1] = len(text) + self._constant_edges[:-1]
            spans[1, :, width:-1] = len(text) + self._constant_edges[1:]
            text = padded(text.data, self._constants)

        def cells(columns: Ints) -> Cells:
            first = np.arange(len(starts))[:, None] * stride + columns
            return Cells(text, spans[0].ravel(), spans[1].ravel(), first, first + 1)

        numbers = np.full((len(starts), self.plan.width), np.nan, np.float32)
        found = cells(self._numbers).numbers(self._number_columns, self._point, faults)
        numbers[:, : found.shape[1]] = found
        ids, counts = self._spelling.ids(cells(self._slots), faults)
        check_id_limit(counts, len(ids), faults)
        texts = text, spans[0][:, self._texts], spans[1][:, self._texts]
        return self.plan.block(numbers, ids, counts, texts, faults, point=self._point), faults


@helper
def _restore(text: Text, at: int, end: int, written: Text) -> None:
    """Put back a separator of several bytes, as it was `written`, where the line reader has overwritten it."""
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
    sizes: tuple[int, int, int],
    spans: Ints,
    table: Ints,
) -> None:
    """Find each field's text, without padding or quotes. Within quotes, `""` and `written` are restored in place."""
    text = borrowed(text)
    written = borrowed(written)
    least, width, most = sizes
    for row in range(len(starts)):
        at = starts[row]
        end = ends[row]
        field = 0
        overflow = False
        while at <= end:
            if separator == SPACE:
                at = skip_spaces(text, at, end)
                if at == end:
                    break
            while is_padding(byte(text, at), separator):
                at += 1
            start = at
            stop = at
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
                    source += 2 if byte(text, source) == QUOTE else 1
                    stop += 1
            else:
                at = token_end(text, at) if separator == SPACE else find_near(text, at, end, separator)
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
