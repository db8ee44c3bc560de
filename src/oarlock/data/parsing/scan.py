"""The pieces that every compiled parser is built from.

Text is a uint8 array with `PADDING` spare bytes at its end, so that 64 bytes can be read at once
from any place in it. Under NUMBA_BOUNDSCHECK every read here is checked.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from oarlock.data.parsing.letters import CASE_BIT, DOT, LOWER_E, MINUS, PLUS, SPACE, ZERO
from oarlock.kernels.jit import helper, intrinsic
from oarlock.kernels.runs import splat

Text = NDArray[np.uint8]
Ints = NDArray[np.int64]
Floats = NDArray[np.float32]

PADDING = 64
AHEAD = 4096  # How far ahead to ask for text. The hardware's prefetcher stops at every page.
POINT: Any = np.int64(ord("."))  # Not a Python integer: Numba would compile a helper again for the constant.
NO_DIGEST = np.uint64(0xCBF29CE484222325)
MAX_LINE_BYTES = 16 << 20
MAX_ROW_IDS = 1_000_000
MISSING = ("", "?", "na", "n/a", "nan", "-nan", "null", "none", "\\n", "#n/a", "<na>")  # In lower case.

_EIGHT: Any = np.int64(8)
_POWERS = np.array([float(10**n) for n in range(309)])
_FLOAT32_LIMIT = float(2**128 - 2**103)  # From here on a number rounds to infinity.
_MISSING = np.array(
    [int.from_bytes(bytes(letter | 0x20 for letter in spelling.encode()), "little") for spelling in MISSING], np.uint64
)


def padded(*parts: Any) -> Text:
    """Join bytes-like objects into text that the kernels may read."""
    return np.frombuffer(bytearray().join((*parts, bytes(PADDING))), np.uint8)


def address_of(context: Any, builder: Any, kind: Any, text: Any, start: Any, size: Any) -> Any:
    """For intrinsics: where `size` elements from `start` on lie."""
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
            builder.load(address_of(context, builder, text, args[0], args[1], args[1].type(1))), args[1].type
        )

    return types.int64(text, types.int64), build


@intrinsic
def word(typing: Any, text: Any, at: Any) -> Any:
    """Eight bytes as a little-endian integer."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = address_of(context, builder, text, args[0], args[1], args[1].type(8))
        return builder.load(builder.bitcast(address, args[1].type.as_pointer()), align=1)

    return types.uint64(text, types.int64), build


@intrinsic
def find(typing: Any, text: Any, start: Any, end: Any, wanted: Any) -> Any:
    """The first place of a byte from `start` on, or `end`. Needs `start <= end`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = builder.sub(args[2], args[1])
        address = address_of(context, builder, text, args[0], args[1], size)
        kind = ir.FunctionType(address.type, [address.type, ir.IntType(32), size.type])
        memchr = cgutils.get_or_insert_function(builder.module, kind, "memchr")
        hit = builder.call(memchr, [address, builder.trunc(args[3], ir.IntType(32)), size])
        distance = builder.sub(builder.ptrtoint(hit, size.type), builder.ptrtoint(address, size.type))
        return builder.select(cgutils.is_null(builder, hit), args[2], builder.add(args[1], distance))

    return types.int64(text, types.int64, types.int64, types.int64), build


@intrinsic
def _run(typing: Any, text: Any, at: Any, low: Any, spread: Any) -> Any:
    """How many of the next 32 bytes in a row are from `low` to `low + spread`, modulo 256. One vector comparison."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 32)
        lows, spreads = (splat(builder, builder.trunc(value, vector.element), 32) for value in args[2:])
        address = address_of(context, builder, text, args[0], args[1], args[1].type(32))
        letters = builder.load(builder.bitcast(address, vector.as_pointer()), align=1)
        outside = builder.icmp_unsigned(">", builder.sub(letters, lows), spreads)
        return builder.zext(builder.cttz(builder.bitcast(outside, ir.IntType(32)), cgutils.false_bit), args[1].type)

    return types.int64(text, types.int64, types.int64, types.int64), build


@helper
def is_space(letter: int) -> bool:
    return (letter > 0) & (letter <= SPACE)


@helper
def skip_spaces(text: Text, at: int, end: int) -> int:
    while at < end and is_space(byte(text, at)):
        at += 1
    return at


@helper
def token_end(text: Text, at: int) -> int:
    """The next white space. Every line ends in some."""
    while True:
        run: int = _run(text, at, 33, 223)  # Every byte above `SPACE`, and NUL.
        at += run
        if run < 32:
            return at


@helper
def find_near(text: Text, at: int, end: int, wanted: int) -> int:
    """As `find`, and faster if the byte is near."""
    while at < end:
        run: int = _run(text, at, wanted + 1, 254)  # Every byte but `wanted`.
        at += run
        if run < 32:
            break
    return min(at, end)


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
    return np.int64(extend_digest(NO_DIGEST, text, start, end))  # type: ignore[return-value]


@helper
def extend_digest(state: Any, text: Text, start: int, end: int) -> Any:
    """The digest, as uint64, once more text has followed."""
    for at in range(start, end):
        state = (state ^ np.uint64(byte(text, at))) * np.uint64(0x100000001B3)
    return state


@helper
def _decimal(letters: Any, count: int) -> Any:
    """The value of the first 0 to 8 digits in a word."""
    half = np.uint64(32 - 4 * count)  # Two shifts, because one of 64 bits is undefined.
    part = (letters & np.uint64(0x0F0F0F0F0F0F0F0F)) << half << half
    part = (part * np.uint64(2561) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
    part = (part * np.uint64(6553601) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
    return part * np.uint64(42949672960001) >> np.uint64(32)


@helper
def digit_run(text: Text, at: int) -> int:
    """How many digits follow, up to 32."""
    run: int = _run(text, at, ZERO, 9)
    return run


@helper
def _digits_value(text: Text, at: int, run: int) -> tuple[Any, bool]:
    """The value of `run` digits, and whether there are any and they fit 64 bits."""
    if run <= 8:
        return _decimal(word(text, at), run), run > 0
    value = _decimal(word(text, at + run - 8), _EIGHT)
    if run <= 16:
        return value + _decimal(word(text, at), run - 8) * np.uint64(10**8), True
    top = _decimal(word(text, at), min(run - 16, 8))
    value += _decimal(word(text, at + run - 16), _EIGHT) * np.uint64(10**8) + top * np.uint64(10**16)
    # From 1844 * 10^16 on, a sum that has wrapped round is small.
    return value, top + np.uint64(value < np.uint64(1 << 63)) <= np.uint64(1844)


@helper
def read_id(text: Text, at: int) -> tuple[Any, int, bool]:
    """Read an integer from -2^63 to 2^64-1. Return its bits, its end, and success."""
    run = digit_run(text, at)
    sign = 0
    if run == 0 or run > 20:  # Looking for a sign only now keeps it off the path from one id to the next.
        sign = byte(text, at)
        at += (sign == MINUS) | (sign == PLUS)
        while byte(text, at) == ZERO and digit_run(text, at) > 1:
            at += 1
        run = digit_run(text, at)
    value, valid = _digits_value(text, at, run)
    at += run
    if sign == MINUS:
        valid &= value <= np.uint64(1 << 63)
        value = np.uint64(0) - value
    if byte(text, at) == DOT:
        zeros = _run(text, at + 1, ZERO, 0)
        at += 1 + zeros
        # One zero is how a float is written, and one this large has lost its last digits.
        valid &= zeros != 1 or (np.uint64(0) - value if sign == MINUS else value) < np.uint64(1 << 53)
    return np.int64(value), at, valid and run <= 20


@helper
def read_number(text: Text, at: int, end: int, point: int) -> tuple[float, int, bool]:
    """Read a decimal that fits a float32. Return it, its end, and success. `point` 0 allows `.` and `,`."""
    run = digit_run(text, at)
    sign = byte(text, at)
    if run == 0 and at < end and (sign == MINUS) | (sign == PLUS):
        at += 1
        run = digit_run(text, at)
    mantissa = 0.0
    scale = 0
    digits = 0
    fraction = 0
    while True:
        run = min(run, min(end - at, 8))
        if mantissa < 1e30:
            mantissa = mantissa * _POWERS[np.uint64(run)] + np.int64(_decimal(word(text, at), run))
            scale -= run * fraction
        else:
            scale += run * (1 - fraction)
        at += run
        digits += run
        if run < 8:
            # `| 2` turns a comma into a dot.
            if fraction or at == end or (byte(text, at) != point if point else byte(text, at) | 2 != DOT):
                break
            at += 1
            fraction = 1
        run = digit_run(text, at)
    if at + 1 < end and byte(text, at) | CASE_BIT == LOWER_E:
        direction = byte(text, at + 1)
        at += 2 if (direction == MINUS) | (direction == PLUS) else 1
        run = min(digit_run(text, at), min(end - at, 8))
        exponent: Any = np.int64(_decimal(word(text, at), run))
        at += run
        digits *= run  # An exponent without digits makes the number invalid.
        scale += -exponent if direction == MINUS else exponent
    power = _POWERS[np.uint64(min(abs(scale), 308))]
    value = mantissa / power if scale < 0 else mantissa * power
    return -value if sign == MINUS else value, at, digits > 0 and value < _FLOAT32_LIMIT


@helper
def is_missing(text: Text, start: int, end: int) -> bool:
    """Whether this is one of the usual ways to write that a number is missing."""
    spelling = lowered(text, start, end)
    found = False
    for k in range(len(_MISSING)):
        found |= spelling == _MISSING[k]
    return found
