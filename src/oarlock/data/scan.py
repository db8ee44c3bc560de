"""The pieces that every compiled parser is built from.

Text is a uint8 array with `PADDING` spare bytes at its end, so that eight bytes can be read at once
from any place in it. Under NUMBA_BOUNDSCHECK every read here is checked.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from oarlock.kernels.jit import helper, intrinsic

Text = NDArray[np.uint8]
Ints = NDArray[np.int64]
Floats = NDArray[np.float32]

PADDING = 16
POINT: Any = np.int64(ord("."))  # Not a Python integer: Numba would compile a helper again for the constant.
MAX_LINE_BYTES = 16 << 20
MAX_ROW_IDS = 1_000_000

_TENS = np.array([10**n for n in range(9)], np.uint64)
_ROOM = np.array([(2**64 - 1) // 10**n for n in range(9)], np.uint64)
_POWERS = np.array([float(10**n) for n in range(309)])
_FLOAT32_LIMIT = float(2**128 - 2**103)  # From here on a number rounds to infinity.
_MISSING = np.array(
    [
        int.from_bytes(bytes(letter | 0x20 for letter in spelling), "little")
        for spelling in (b"", b"?", b"na", b"n/a", b"nan", b"-nan", b"null", b"none", b"\\n", b"#n/a", b"<na>")
    ],
    np.uint64,
)


def padded(*parts: Any) -> Text:
    """Join bytes-like objects into text that the kernels may read."""
    return np.frombuffer(bytearray().join((*parts, bytes(PADDING))), np.uint8)


def _address(context: Any, builder: Any, kind: Any, text: Any, start: Any, size: Any) -> Any:
    array = context.make_array(kind)(context, builder, text)
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, start, array.nitems)
        cgutils.do_boundscheck(context, builder, builder.add(start, size), builder.add(array.nitems, size.type(1)))
    return builder.gep(array.data, [start])


@intrinsic
def byte(typing: Any, text: Any, at: Any) -> Any:
    """`text[at]`, without the cost of allowing a negative index."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(
            builder.load(_address(context, builder, text, args[0], args[1], args[1].type(1))), args[1].type
        )

    return types.int64(text, types.int64), build


@intrinsic
def word(typing: Any, text: Any, at: Any) -> Any:
    """Eight bytes as a little-endian integer."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, text, args[0], args[1], args[1].type(8))
        return builder.load(builder.bitcast(address, args[1].type.as_pointer()), align=1)

    return types.uint64(text, types.int64), build


@intrinsic
def find(typing: Any, text: Any, start: Any, end: Any, wanted: Any) -> Any:
    """The first place of a byte from `start` on, or `end`. Needs `start <= end`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = builder.sub(args[2], args[1])
        address = _address(context, builder, text, args[0], args[1], size)
        kind = ir.FunctionType(address.type, [address.type, ir.IntType(32), size.type])
        memchr = cgutils.get_or_insert_function(builder.module, kind, "memchr")
        hit = builder.call(memchr, [address, builder.trunc(args[3], ir.IntType(32)), size])
        distance = builder.sub(builder.ptrtoint(hit, size.type), builder.ptrtoint(address, size.type))
        return builder.select(cgutils.is_null(builder, hit), args[2], builder.add(args[1], distance))

    return types.int64(text, types.int64, types.int64, types.int64), build


@intrinsic
def _zero_bytes(typing: Any, value: Any) -> Any:
    """How many of the low bytes are zero."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.lshr(builder.cttz(args[0], cgutils.false_bit), args[0].type(3))

    return types.int64(types.uint64), build


@helper
def is_space(letter: int) -> bool:
    return (letter > 0) & (letter <= 32)


@helper
def skip_spaces(text: Text, at: int, end: int) -> int:
    while at < end and is_space(byte(text, at)):
        at += 1
    return at


@helper
def token_end(text: Text, at: int) -> int:
    """The next white space. Every line ends in some."""
    while True:
        eight = word(text, at)
        run: int = _zero_bytes((eight - np.uint64(0x2121212121212121)) & ~eight & np.uint64(0x8080808080808080))
        at += run
        if run < 8:
            if byte(text, at) != 0:
                return at
            at += 1


@helper
def lowered(text: Text, start: int, end: int) -> Any:
    """Up to seven letters as one integer, in lower case."""
    if end - start > 7:
        return ~np.uint64(0)
    mask = (np.uint64(1) << np.uint64(8 * (end - start))) - np.uint64(1)
    return (word(text, start) | np.uint64(0x2020202020202020)) & mask


@helper
def digest(text: Text, start: int, end: int) -> int:
    """FNV-1a, to tell short names and labels apart."""
    state = np.uint64(0xCBF29CE484222325)
    for at in range(start, end):
        state = (state ^ np.uint64(byte(text, at))) * np.uint64(0x100000001B3)
    return np.int64(state)  # type: ignore[return-value]


@helper
def read_id(text: Text, at: int) -> tuple[Any, int, bool]:
    """Read an integer from -2^63 to 2^64-1, eight digits at a time. Return its bits, its end, and success."""
    sign = byte(text, at)
    if sign == 45 or sign == 43:
        at += 1
    start, value, overflow = at, np.uint64(0), False
    while True:
        digits = word(text, at) ^ np.uint64(0x3030303030303030)
        run = _zero_bytes(((digits + np.uint64(0x7676767676767676)) | digits) & np.uint64(0x8080808080808080))
        half = np.uint64(32 - 4 * run)  # Two shifts, because one of 64 bits is undefined.
        part = digits << half << half
        part = (part * np.uint64(2561) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
        part = (part * np.uint64(6553601) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
        part = part * np.uint64(42949672960001) >> np.uint64(32)
        overflow |= value > _ROOM[np.uint64(run)]
        value = value * _TENS[np.uint64(run)] + part
        overflow |= value < part
        at += run
        if run < 8:
            break
        if overflow:
            return np.int64(0), at, False
    valid = at > start and not overflow
    if sign == 45:
        valid &= value <= np.uint64(1 << 63)
        value = np.uint64(0) - value
    if byte(text, at) == 46:
        at += 1
        while byte(text, at) == 48:
            at += 1
    return np.int64(value), at, valid


@helper
def read_number(text: Text, at: int, end: int, point: int) -> tuple[float, int, bool]:
    """Read a decimal that fits a float32. Return it, its end, and success. `point` 0 allows `.` and `,`."""
    sign = byte(text, at)
    if sign == 45 or sign == 43:
        at += 1
    mantissa, scale, digits, fraction = 0, 0, 0, 0
    while at < end:
        letter = byte(text, at)
        if 48 <= letter <= 57:
            digits += 1
            if mantissa < 100_000_000_000_000_000:
                mantissa = mantissa * 10 + letter - 48
                scale -= fraction
            else:
                scale += 1 - fraction
        elif fraction == 0 and (letter == point if point else letter | 2 == 46):
            fraction = 1
        else:
            break
        at += 1
    if at + 1 < end and byte(text, at) | 32 == 101:
        direction = byte(text, at + 1)
        at += 2 if direction == 45 or direction == 43 else 1
        start, exponent = at, 0
        while at < end and 48 <= byte(text, at) <= 57:
            exponent = min(exponent * 10 + byte(text, at) - 48, 1 << 40)
            at += 1
        scale += -exponent if direction == 45 else exponent
        digits = digits if at > start else 0
    power = _POWERS[np.uint64(min(abs(scale), 308))]
    value = mantissa / power if scale < 0 else mantissa * power
    return -value if sign == 45 else value, at, digits > 0 and value < _FLOAT32_LIMIT


@helper
def is_missing(text: Text, start: int, end: int) -> bool:
    """Whether this is one of the usual ways to write that a number is missing."""
    spelling, found = lowered(text, start, end), False
    for k in range(len(_MISSING)):
        found |= spelling == _MISSING[k]
    return found
