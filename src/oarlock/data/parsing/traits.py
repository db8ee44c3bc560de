"""What the hashing kernel notices about each id: traits that a number or a date would lose, and unusual spellings.

A slot's traits are the bits of one integer. Bit k is set once any of its ids has had the trait `NAMES[k]`.
"""

from typing import Any

import numpy as np

from oarlock.data.parsing.letters import (
    CASE_BIT,
    COLON,
    DOT,
    HASH,
    LESS_THAN,
    LOWER_E,
    LOWER_N,
    MINUS,
    NINE,
    PLUS,
    SPACE,
    ZERO,
)
from oarlock.data.parsing.scan import Text, byte, digit_run, word
from oarlock.kernels.jit import helper

# Text that pandas reads as a missing value.
MISSING_WORDS = ("NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "None", "<NA>", "#N/A", "#NA")
LONGEST = 21  # Longer ids count as this long. No 64-bit integer is.

NAMES = (
    *(f"length {size}" for size in range(LONGEST + 1)),
    *(f"padded to {size}" for size in range(LONGEST + 1)),  # `007` or `+49`.
    "trailing zero",  # `1.50`.
    "more digits",  # `0.000021`, for which a float has an exponent, or a fraction too long for one.
    "exponent",  # `2e3`.
    "no seconds",  # `01:30`.
    "ISO date",
    "empty",
    *MISSING_WORDS,
)
PADDED = NAMES.index("padded to 0")
TRAILING_ZERO = NAMES.index("trailing zero")
MORE_DIGITS = NAMES.index("more digits")
EXPONENT = NAMES.index("exponent")
NO_SECONDS = NAMES.index("no seconds")
ISO_DATE = NAMES.index("ISO date")
EMPTY = NAMES.index("empty")
FIRST_WORD = NAMES.index(MISSING_WORDS[0])
UNUSUAL = 62  # Set for one id, and never kept for its slot: it may have another spelling, which Python works out.
LENGTHS = (1 << PADDED) - 1  # The bits of `length 0` and on, or after a shift by `PADDED`, those of `padded to 0`.

_WORDS = np.array([int.from_bytes(text.encode(), "little") for text in MISSING_WORDS], np.uint64)
_MIDNIGHT = np.uint64(int.from_bytes(b"00:00:00", "little"))
_HIGH_BITS = np.uint64(0x8080808080808080)


@helper
def traits_of(text: Text, start: int, end: int) -> Any:
    """The traits of one id. The usual id takes no branch that is hard to predict."""
    size = end - start
    first = byte(text, start)
    after_digits = start + 1 + digit_run(text, start + 1)
    padded = ((first == ZERO) | (first == PLUS)) & (size > 1) & (after_digits >= end)
    traits = 1 << (min(size, LONGEST) + PADDED * padded)
    mark = byte(text, after_digits)
    has_short_tail = (after_digits + 2 <= end) & (end <= after_digits + 3)  # One or two bytes follow the mark.
    ends_in_digit = np.uint64(byte(text, end - 1) - ZERO) < 10
    traits |= np.int64(has_short_tail & ends_in_digit & (mark | CASE_BIT == LOWER_E) & (first <= NINE)) << EXPONENT
    traits |= np.int64((mark == COLON) & (size == 5)) << NO_SECONDS
    if (after_digits < end) & ((mark == DOT) | (mark == MINUS) | (byte(text, after_digits + 1) == PLUS)):
        traits |= _date_traits(text, start, end) if mark == MINUS else _number_traits(text, start, after_digits, end)
    if (size <= 4) & (((first | CASE_BIT) == LOWER_N) | (first == HASH) | (first == LESS_THAN)):
        letters = word(text, start) & np.uint64((1 << 8 * size) - 1)
        for k in range(len(_WORDS)):
            traits |= np.int64(letters == _WORDS[k]) << (FIRST_WORD + k)
    every = word(text, start)
    for at in range(start + 8, end, 8):
        every |= word(text, at)
    if every & _HIGH_BITS and _may_compose(text, start, end):
        traits |= 1 << UNUSUAL
    return traits


@helper
def _date_traits(text: Text, start: int, end: int) -> int:
    if end - start < 10 or digit_run(text, start) != 4 or byte(text, start + 7) != MINUS:
        return 0
    is_usual_time = end - start == 19 and byte(text, start + 10) == SPACE and word(text, start + 11) != _MIDNIGHT
    if end - start == 10 or is_usual_time:
        return 1 << ISO_DATE
    return 1 << ISO_DATE | 1 << UNUSUAL


@helper
def _number_traits(text: Text, start: int, point: int, end: int) -> int:
    """For text whose first digits end at `point`, with a decimal point or an exponent."""
    if not (ZERO <= byte(text, start) <= NINE or byte(text, start) == MINUS):
        return 0
    after = point + 1 + digit_run(text, point + 1) if byte(text, point) == DOT else point
    if after < end:
        return 1 << UNUSUAL if byte(text, after) | CASE_BIT == LOWER_E else 0
    last = end - 1
    while byte(text, last) == ZERO:
        last -= 1
    if last > point:
        first = start + (byte(text, start) == MINUS)
        leading = 0  # The zeros that count for nothing, and the point among them.
        while byte(text, first + leading) in (DOT, ZERO):
            leading += 1
        has_more = leading > 5 or end - first - leading - (first + leading < point) > 17
        return int(last < end - 1) << TRAILING_ZERO | int(has_more) << MORE_DIGITS
    return 1 << UNUSUAL if point - start >= 16 else 0


@helper
def _may_compose(text: Text, start: int, end: int) -> bool:
    """Whether NFC might change the text. It changes nothing below U+0300, or among the usual Chinese characters."""
    found = False
    for at in range(start, end):
        letter = byte(text, at)
        found |= (letter >= 0xCC) & ((letter < 0xE4) | (letter > 0xE9))
    return found
