"""JSON Lines: one object on each line.

A kernel of our own finds the values, which keep their text, as those of a CSV file do. PyArrow's reader rounds an id
above 2^63, refuses a key that holds a number in one row and text in the next, and fails a whole block for one bad row.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from oarlock.data.formats import lines
from oarlock.data.formats.keys import index_of, lookup
from oarlock.data.io.streams import Stream
from oarlock.data.names import Header
from oarlock.data.parsing import faults as fault
from oarlock.data.parsing.block import Block, gather, offsets_of
from oarlock.data.parsing.faults import Faults, report
from oarlock.data.parsing.letters import (
    BACKSLASH,
    CASE_BIT,
    CLOSE_BRACE,
    CLOSE_BRACKET,
    COLON,
    COMMA,
    DOT,
    LOWER_A,
    LOWER_F,
    LOWER_U,
    LOWER_Z,
    MINUS,
    NINE,
    OPEN_BRACE,
    OPEN_BRACKET,
    PLUS,
    QUESTION_MARK,
    QUOTE,
    UPPER_I,
    ZERO,
)
from oarlock.data.parsing.plan import ParsePlan
from oarlock.data.parsing.scan import NO_DIGEST, Ints, Text, byte, extend_digest, is_space, lowered, skip_spaces
from oarlock.data.parsing.spelling import ColumnError, Spelling
from oarlock.data.parsing.tables import needed_columns, parse_table
from oarlock.data.parsing.values import Column, Strings
from oarlock.data.schema import Schema
from oarlock.errors import DataError
from oarlock.kernels.jit import helper, jit
from oarlock.kernels.runs import borrowed

MAX_DEPTH = 64

# These words as `lowered` gives them. Python writes NaN, though JSON has none.
_NULL, _NAN, _TRUE, _FALSE = (
    np.uint64(int.from_bytes(word, "little")) for word in (b"null", b"nan", b"true", b"false")
)
_ESCAPES = np.zeros(256, np.uint8)
_ESCAPES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')


class Number(str):
    """The text of a JSON number."""


def records(file: str, sample: str) -> list[dict[str, Any]]:
    """The lines of a sample that are objects, with nested keys as `a.b`. The others are the kernel's to report."""
    found: list[dict[str, Any]] = []
    for line in sample.split("\n"):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line, parse_int=Number, parse_float=Number), dict):
                found.append(record)
    if (len(found) == 1 and _is_whole_table(found[0])) or re.match(r"\s*(\[|\{\s*\n)", sample):
        raise DataError(
            f"{file}: expected one JSON object on each line, found one document; "
            'write it as JSON Lines, as pandas does with to_json(orient="records", lines=True)'
        )
    return list(map(_flattened, found))


def header_of(stream: Stream) -> Header:
    """The keys in a file's first lines."""
    keys = (key for record in records(stream.name, stream.sample()) for key in record)
    return Header(list(dict.fromkeys(keys)), stream.name)


def mentions(stream: Stream, name: str) -> bool:
    """Whether a key occurs anywhere in a file. Writers leave out what is null, so a rare one may come late."""
    keys = {name, name.rpartition(".")[2]}
    written = {json.dumps(key, ensure_ascii=escaped) for key in keys for escaped in (True, False)}
    pattern = re.compile(f"({'|'.join(map(re.escape, written))})\\s*:".encode())
    buffer = memoryview(bytearray(1 << 20))
    text = b""
    while size := stream.readinto(buffer):
        text = text[-1024:] + buffer[:size]
        if pattern.search(text):
            return True
    return False


def prepare(header: Header, schema: Schema, scoring: bool, spelling: Spelling) -> lines.Dialect:
    """How to read a file. The `constants` of its header stand for a key only in the rows that lack it."""
    plan = ParsePlan.for_header(schema, scoring, header)
    sources = {name: header.names[place] for name, place in needed_columns(plan, header).items()}
    keys = list(dict.fromkeys(sources.values()))
    index = index_of(keys)
    numbers = {sources[column.name] for column in plan.number_columns(header)}
    is_number = np.array([key in numbers for key in keys])

    def parse(text: Text, starts: Ints, ends: Ints) -> tuple[Block, Faults]:
        rows = len(starts)
        faults = Faults(rows)
        table = faults.table()
        items = np.empty((int((ends - starts).sum()) // 2 + 1, 3), np.int64)  # An item and its comma take two bytes.
        items = items[: _scan(text, starts, ends, index, is_number, items, table)]
        faults.add_table(table, text, keys)
        cells, item_starts, item_ends = items[np.argsort(items[:, 0], kind="stable")].T
        bounds = offsets_of(np.bincount(cells, minlength=len(keys) * rows))
        found = {}
        for k, key in enumerate(keys):
            own = bounds[k * rows : (k + 1) * rows + 1]
            spans = item_starts[own[0] : own[-1]], item_ends[own[0] : own[-1]]
            found[key] = _column(text, *spans, own - own[0], header.constants.get(key, ""))
        try:
            return parse_table(
                plan, {name: found[key] for name, key in sources.items()}, rows, "jsonl", spelling, faults
            )
        except DataError as error:
            raise ColumnError(error) from None

    return lines.Dialect(parse)


def _is_whole_table(record: dict[str, Any]) -> bool:
    """Without `lines=True` pandas writes one object: of columns or rows, keyed by the index, or of `data` and names."""
    if "data" in record and not record.keys().isdisjoint(("columns", "schema")):
        return isinstance(record["data"], list)
    if not record or not all(isinstance(value, dict) and value for value in record.values()):
        return False
    return all(map(str.isdigit, record)) or all(key.isdigit() for value in record.values() for key in value)


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        for name, item, listed in _leaves(key, value, False):
            if listed:
                flat[name] = [*(flat[name] if isinstance(flat.get(name), list) else ()), *item]
            else:
                flat[name] = item
    return flat


def _leaves(name: str, value: Any, listed: bool) -> Iterator[tuple[str, Any, bool]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(f"{name}.{key}", inner, listed)
    elif isinstance(value, list) and any(isinstance(inner, dict | list) for inner in value):
        for inner in value:
            yield from _leaves(name, inner, True)
    elif isinstance(value, list):
        yield name, value, True
    else:
        yield name, [value] if listed else value, listed


def _column(text: Text, starts: Ints, ends: Ints, bounds: Ints, default: str) -> Column:
    """One key's values, which are lists only if some row has several."""
    edges = offsets_of(ends - starts)
    data = gather(text, starts, ends).tobytes()
    counts = np.diff(bounds)
    if counts.max(initial=0) > 1:
        return Column(Strings(data, edges[:-1], edges[1:]), bounds)
    filled = data + default.encode()
    first = np.where(counts, edges[bounds[:-1]], len(data))
    return Column(Strings(filled, first, np.where(counts, edges[bounds[1:]], len(filled))))


@helper
def _hex(text: Text, at: int) -> int:
    """The value of four hex digits, or a negative number."""
    value = 0
    for k in range(4):
        letter = byte(text, at + k)
        if ZERO <= letter <= NINE:
            value = value << 4 | (letter - ZERO)
        elif LOWER_A <= letter | CASE_BIT <= LOWER_F:
            value = value << 4 | ((letter | CASE_BIT) - LOWER_A + 10)
        else:
            return -1
    return value


@helper
def _write_utf8(text: Text, at: int, code: int) -> int:
    size = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    for k in range(size - 1, 0, -1):
        text[at + k] = 0x80 | (code & 63)
        code >>= 6
    text[at] = code | ((0xFF00 >> size) & 0xFF if size > 1 else 0)
    return at + size


@helper
def _string(text: Text, at: int, end: int) -> tuple[int, int]:
    """Unescape, in place, the string whose quote is before `at`. Return its new end, and what follows it or -1."""
    while at < end and byte(text, at) != QUOTE and byte(text, at) != BACKSLASH:
        at += 1
    stop = at
    while at < end and byte(text, at) != QUOTE:
        if byte(text, at) != BACKSLASH:
            text[stop] = byte(text, at)
            stop += 1
            at += 1
        elif _ESCAPES[byte(text, at + 1)]:
            text[stop] = _ESCAPES[byte(text, at + 1)]
            stop += 1
            at += 2
        else:
            code = _hex(text, at + 2) if byte(text, at + 1) == LOWER_U else -1
            if code < 0:
                return stop, -1
            at += 6
            low = _hex(text, at + 2) if byte(text, at) == BACKSLASH and byte(text, at + 1) == LOWER_U else -1
            if code >> 10 == 0x36 and low >> 10 == 0x37:  # A surrogate pair.
                code = 0x10000 + ((code & 1023) << 10 | (low & 1023))
                at += 6
            # Half a pair becomes `?`, as it does when Python encodes it.
            stop = _write_utf8(text, stop, QUESTION_MARK if code >> 11 == 0x1B else code)
    return stop, at + 1 if at < end else -1


@helper
def _word_end(text: Text, at: int) -> int:
    """The end of a number, or of a word such as `null`."""
    letter = byte(text, at)
    while ZERO <= letter <= NINE or LOWER_A <= letter | CASE_BIT <= LOWER_Z or letter in (PLUS, MINUS, DOT):
        at += 1
        letter = byte(text, at)
    return at


@jit
def _scan(text: Text, starts: Ints, ends: Ints, index: Ints, is_number: Any, items: Ints, table: Ints) -> int:
    """Write the cell, start and end of each wanted value, and return how many. Cells count column by column.

    Each turn of the inner loop reads a key, if within an object, and then a value or the opening of a nested one.
    `lists` counts the lists that are open: only within one may a column's key come again.
    """
    text = borrowed(text)
    index = borrowed(index)
    rows = len(starts)
    closers = np.zeros(MAX_DEPTH + 1, np.int64)  # For each depth: what closes it, and the digest of its path.
    paths = np.zeros(MAX_DEPTH + 1, np.uint64)
    last_rows = np.full(len(is_number), -1)
    total = 0
    for row in range(rows):
        end = ends[row]
        at = skip_spaces(text, starts[row], end)
        before = total
        depth = 0
        lists = 0
        column = -1
        code = 0 if byte(text, at) == OPEN_BRACE else fault.JSON
        while code == 0:
            path = paths[depth]
            if depth and closers[depth] == CLOSE_BRACE:
                stop, after = _string(text, at + 1, end) if byte(text, at) == QUOTE else (at, -1)
                if after < 0 or byte(text, skip_spaces(text, after, end)) != COLON:
                    code = fault.JSON
                    break
                path = extend_digest(path, text, at + 1, stop)
                at = skip_spaces(text, skip_spaces(text, after, end) + 1, end)
            column = lookup(index, np.int64(path)) if depth else -1  # type: ignore[arg-type]
            if column >= 0 and lists == 0:
                if last_rows[column] == row:
                    code = fault.TWICE
                    break
                last_rows[column] = row

            letter = byte(text, at)
            if letter in (OPEN_BRACE, OPEN_BRACKET):
                if depth == MAX_DEPTH or (letter == OPEN_BRACE and column >= 0):
                    code = fault.JSON if depth == MAX_DEPTH else fault.OBJECT
                    break
                if letter == OPEN_BRACE:
                    text[at] = DOT  # It joins the path and the keys within.
                    path = extend_digest(path, text, at, at + 1) if depth else NO_DIGEST
                    text[at] = letter
                depth += 1
                lists += letter == OPEN_BRACKET
                closers[depth] = letter + 2  # In ASCII, `]` and `}` come two after `[` and `{`.
                paths[depth] = path
                at = skip_spaces(text, at + 1, end)
                if byte(text, at) != closers[depth]:
                    continue
            else:
                start = at + (letter == QUOTE)
                if letter == QUOTE:
                    stop, after = _string(text, start, end)
                else:
                    stop = _word_end(text, at)
                    after = stop
                word = lowered(text, start, stop)
                is_numeric = letter in (MINUS, UPPER_I) or ZERO <= letter <= NINE  # Python writes `Infinity`.
                is_value = letter == QUOTE or is_numeric or word in (_NULL, _NAN, _TRUE, _FALSE)
                if after < 0 or not is_value:
                    code = fault.JSON
                    break
                if column >= 0:
                    if letter != QUOTE and word in (_NULL, _NAN):
                        stop = start
                    elif letter != QUOTE and is_number[column] and word in (_TRUE, _FALSE):
                        text[start] = ZERO + (word == _TRUE)
                        stop = start + 1
                    items[total, 0] = column * rows + row
                    items[total, 1] = start
                    items[total, 2] = stop
                    total += 1
                at = skip_spaces(text, after, end)

            while depth and byte(text, at) == closers[depth]:
                lists -= closers[depth] == CLOSE_BRACKET
                depth -= 1
                at = skip_spaces(text, at + 1, end)
            if depth == 0 and at == end:
                break
            if depth == 0 or byte(text, at) != COMMA:
                code = fault.JSON
            else:
                at = skip_spaces(text, at + 1, end)
        if code:
            while end > at and is_space(byte(text, end - 1)):
                end -= 1
            report(table, row, code, -1 if code == fault.JSON else column, at, end)
            total = before
    return total
