"""One spelling for the texts that tools write for one value. Stored models depend on every detail."""

import contextlib
import datetime
import decimal
import functools
import re
import unicodedata

import numpy as np

from oarlock.data.parsing.letters import DELETE, LOWER_X, SPACE, ZERO
from oarlock.data.parsing.scan import Ints, Text, byte
from oarlock.kernels.jit import helper, jit

_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?)(?:\.(\d+))? ?(Z|UTC|[+-]\d\d(?::?\d\d){0,2})?", re.A)
_SCIENTIFIC = re.compile(r"-?[1-9](?:\.(\d+)[eE]\+?|[eE]\+)(\d{1,2})", re.A)
_WHOLE_FLOAT = re.compile(r"-?([1-9]\d{15,40})\.0", re.A)
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


@functools.lru_cache(maxsize=1 << 16)
def usual_spelling(text: str) -> str:
    """Text in NFC, a time in UTC without what is zero at its end, and a whole number without an exponent."""
    if match := _TIMESTAMP.fullmatch(text):
        with contextlib.suppress(ValueError, OverflowError):  # `0000-00-00 00:00:00` is an id like any other.
            return _usual_time(*match.groups(""))
    if _SCIENTIFIC.fullmatch(text) and (number := decimal.Decimal(text)) == int(number):
        return str(int(number))
    return unicodedata.normalize("NFC", text)


def has_lost_digits(text: str) -> bool:
    """Whether this is a whole number that went through a float too small for it, or through a spreadsheet."""
    if match := _WHOLE_FLOAT.fullmatch(text):
        return int(match[1]) >= 2**53
    if match := _SCIENTIFIC.fullmatch(text):
        # A spreadsheet rounds a number of twelve digits or more to six, and saves it so.
        return abs(float(text)) >= 2**53 or ("E+" in text and int(match[2]) >= 11 and len(match[1] or "") <= 5)
    return False


def _usual_time(clock: str, fraction: str, zone: str) -> str:
    time = datetime.datetime.fromisoformat(clock + zone.replace("UTC", "Z"))
    if time.tzinfo:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    if fraction := fraction.rstrip("0"):
        return f"{time}.{fraction}"
    return str(time).removesuffix(" 00:00:00")


@jit
def spell_binary(data: Text, starts: Ints, ends: Ints, text: Text, edges: Ints) -> None:
    """Copy the values that are plain UTF-8 text, and write the others as `0x` and hex. Value k ends at `edges[k + 1]`.

    Old writers store text as binary, so it must keep its id. A key that is no text must not be trimmed or divided.
    """
    at = 0
    for k in range(len(starts)):
        if _is_text(data, starts[k], ends[k]):
            for place in range(starts[k], ends[k]):
                text[at] = data[place]
                at += 1
        else:
            text[at] = ZERO
            text[at + 1] = LOWER_X
            at += 2
            for place in range(starts[k], ends[k]):
                text[at] = _DIGITS[data[place] >> 4]
                text[at + 1] = _DIGITS[data[place] & 15]
                at += 2
        edges[k + 1] = at


@helper
def _is_text(data: Text, start: int, end: int) -> bool:
    awaited = 0  # The bytes that the current character still needs.
    for at in range(start, end):
        letter = byte(data, at)
        if letter < SPACE or letter == DELETE or letter > 0xF4 or (letter >> 6 == 2) != (awaited > 0):
            return False
        awaited = awaited - 1 if awaited else (letter >= 0xC0) + (letter >= 0xE0) + (letter >= 0xF0)
    return start == end or (awaited == 0 and byte(data, start) != SPACE and byte(data, end - 1) != SPACE)
