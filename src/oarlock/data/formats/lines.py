"""Cutting a stream of text into rows, which is all that a worker does with the rows of others."""

import contextlib
import mmap
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from oarlock.data.formats import Chunk
from oarlock.data.io.files import unreadable
from oarlock.data.io.streams import Stream, Undecodable
from oarlock.data.parsing.block import Block
from oarlock.data.parsing.faults import Faults
from oarlock.data.parsing.letters import HASH, NEWLINE, QUOTE, RETURN, SPACE
from oarlock.data.parsing.scan import AHEAD, MAX_LINE_BYTES, PADDING, Ints, Text, byte, find, is_space
from oarlock.errors import DataError
from oarlock.kernels.jit import helper, jit
from oarlock.table.hashing import prefetch

CHUNK_BYTES = (4 << 20) - 4 * PADDING  # With its padding, two huge pages.
CHUNK_ROWS = 16384
# A separator of several bytes is overwritten with this one, which UTF-8 never uses, and then spaces.
LONG_SEPARATOR = 0xFF

Parser = Callable[[Text, Ints, Ints], tuple[Block, Faults]]
"""Parses the rows `text[start:end]`. A newline follows each, and `PADDING` bytes lie on both sides of the text."""


class Rules(NamedTuple):
    """What makes a row. Bytes are given as integers.

    Attributes:
        separator: That of CSV, in which a quoted field may hold line breaks, and `# ` starts no comment.
        filler: A line of only this and white space is blank.
        skip: The lines before the first row.
        quote: -1 if there is no quoting.
        width: The fields in a row, by which two stray quotes with whole rows between them are told from a quoted
            field. With 0, quotes are always believed.
        any_hash: Whether a comment needs no space after its `#`.
    """

    separator: int | None = None
    filler: int = -1
    skip: int = 0
    quote: int = QUOTE
    width: int = 0
    any_hash: bool = False


class Dialect(NamedTuple):
    """How to read one text file. It is worked out once, from the file's start."""

    parser: Parser
    rules: Rules = Rules()
    long_separator: Text | None = None


class LineReader:
    """Cuts the streams of one pass into chunks.

    Where it is cheap, a chunk ends after a multiple of `batch_size` rows of the pass, since a batch that lies in two
    chunks has to be copied together.
    """

    def __init__(self, batch_size: int = 1) -> None:
        self._batch_size = batch_size
        self._rows = 0
        self._spare: list[mmap.mmap] = []

    def chunks(self, stream: Stream, dialect: Dialect) -> Iterator[Chunk]:
        """Read a whole stream."""
        parser, rules, long_separator = dialect
        rest = np.empty(0, np.uint8)
        line = 1
        ended = False
        done = 0.0
        while not ended:
            size = PADDING + len(rest)
            room = PADDING + max(CHUNK_BYTES, 2 * len(rest))
            text = self._buffer(room + 1 + PADDING)
            text[PADDING:size] = rest
            try:
                while size < room and not ended:
                    count = stream.readinto(text.data[size:room])
                    size += count
                    ended = count == 0
            except Undecodable as error:
                line += int(np.count_nonzero(text[PADDING:size] == NEWLINE)) + error.lines
                raise DataError(f"{stream.name}, line {line}: {error}") from None
            except OSError as error:
                line += int(np.count_nonzero(text[:size] == NEWLINE))
                raise unreadable(f"{stream.name}, line {line}", error) from error
            text[size : size + 1 + PADDING] = NEWLINE
            if long_separator is not None:
                _shorten(text, size, long_separator)
            if ended:
                size += 1  # The last line may lack its newline.
            at = PADDING
            before = done
            done = stream.fraction()
            full = True
            while full:
                found = np.empty((3, CHUNK_ROWS), np.int64)
                count, at, line, too_long = _split(text, at, size, line, ended, *rules, MAX_LINE_BYTES, found)
                full = count == CHUNK_ROWS
                extra = (self._rows + count) % self._batch_size
                if 0 < extra <= count // 3 and (full or not (ended or too_long)):
                    count -= extra
                    at, _, line = found[:, count].tolist()
                self._rows += count
                if count:
                    yield _chunk(stream.name, parser, text, found[:, :count], before + (done - before) * at / size)
                if too_long:
                    limit = f"{MAX_LINE_BYTES >> 20} MiB"
                    raise DataError(
                        f"{stream.name}, line {line}: expected a line of at most {limit}, found a longer one"
                    )
            rest = text[at:size]

    def _buffer(self, size: int) -> Text:
        """Memory that is reused during the pass and then returned. From malloc, it would stay with the thread."""
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) != size:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        text = np.frombuffer(memory, np.uint8)
        weakref.finalize(text, self._spare.append, memory)
        return text


def _chunk(name: str, parser: Parser, text: Text, found: Ints, fraction: float) -> Chunk:
    starts, ends, lines = found
    return Chunk(
        len(starts),
        fraction,
        lambda rows: parser(text, starts[rows], ends[rows]),
        lambda row: f"{name}, line {lines[row]}",
    )


@helper
def is_padding(letter: int, separator: int) -> bool:
    """White space around a field. A tab that separates fields is none."""
    return is_space(letter) & (letter != separator) & (letter != NEWLINE)


@helper
def ends_field(letter: int, separator: int) -> bool:
    """A separator of `SPACE` stands for any white space."""
    return (letter == separator) | (letter == NEWLINE) | ((separator == SPACE) & is_space(letter))


@helper
def closing_quote(text: Text, at: int, end: int) -> int:
    """The quote that closes the one at `at`, or `end`."""
    while True:
        at = int(find(text, at + 1, end, QUOTE))
        if at + 1 >= end or byte(text, at + 1) != QUOTE:
            return at
        at += 1


@jit
def _shorten(text: Text, size: int, separator: Text) -> None:
    """Overwrite each separator of several bytes with `LONG_SEPARATOR` and spaces."""
    for at in range(size - len(separator) + 1):
        matched = 0
        while matched < len(separator) and byte(text, at + matched) == separator[matched]:
            matched += 1
        if matched == len(separator):
            for k in range(matched):
                text[at + k] = SPACE if k else LONG_SEPARATOR


@helper
def _holds_rows(text: Text, at: int, end: int, separator: int, width: int) -> bool:
    """Whether quoted text has line breaks, and the separators that lie between two stray quotes in different rows."""
    breaks = 0
    separators = 0
    before = 0
    for place in range(at, end):
        letter = byte(text, place)
        breaks += (letter == NEWLINE) & (before != NEWLINE)
        separators += letter == separator
        before = before if letter == RETURN else letter
    # Prose has commas, but hardly ever both tabs and line breaks.
    return breaks > 0 and (separators == breaks * (width - 1) or (separator < SPACE and separators > 0))


@helper
def _record_end(text: Text, at: int, first_break: int, end: int, separator: int, width: int) -> int:
    """The newline that ends a row with quotes in it, `end` if the text ends first, or -1 if they are malformed."""
    while at < end:
        while at < end and is_padding(byte(text, at), separator):
            at += 1
        if at < end and byte(text, at) == QUOTE:
            opening = at
            at = closing_quote(text, at, end) + 1
            if width and first_break < at < end and _holds_rows(text, opening, at, separator, width):
                return -1
            while at < end and is_padding(byte(text, at), separator):
                at += 1
            if at < end and not ends_field(byte(text, at), separator):
                return -1
        while at < end and not ends_field(byte(text, at), separator):
            at += 1
        if at < end and byte(text, at) == NEWLINE:
            return at
        at += 1
    return end


@jit
def _split(
    text: Text,
    at: int,
    size: int,
    line: int,
    ended: bool,
    separator: int | None,
    filler: int,
    skip: int,
    quote: int,
    width: int,
    any_hash: bool,
    most: int,
    found: Ints,
) -> tuple[int, int, int, bool]:
    """Fill `found` with starts, ends and line numbers. Return how many, where to go on, and if a line is too long."""
    count = 0
    while at < size and count < found.shape[1]:
        limit = min(size, at + most + 1)
        end = find(text, at, limit, NEWLINE)
        if end == limit:
            return count, at, line, limit - at > most
        for ahead in range(at + AHEAD, end + AHEAD, 64):
            prefetch(text, ahead)
        lines = 1
        solid = -1  # A separator that makes a line a row, although it may be white space, as a tab is.
        if separator is not None:  # Numba compiles this branch only for CSV.
            solid = -1 if (separator == SPACE) | (separator == filler) else separator
            # A quote that never closes must cost one row, not swallow those after it.
            quoted = quote >= 0 and line > skip and find(text, at, end, quote) < end
            last = _record_end(text, at, end, limit, separator, width) if quoted else end
            if last == size and not ended and size - at <= most:
                break
            while end < last < limit:
                end = find(text, end + 1, limit, NEWLINE)
                lines += 1
        first = at
        while first < end and (is_space(byte(text, first)) or byte(text, first) == filler):
            if byte(text, first) == solid:
                break
            first += 1
        comment = separator is None and byte(text, first) == HASH and (any_hash or is_space(byte(text, first + 1)))
        if first < end and line > skip and not comment:
            found[0, count] = at
            found[1, count] = end
            found[2, count] = line
            count += 1
        at = end + 1
        line += lines
    return count, at, line, False
