"""Reading the numbers of a line eight at a time.

First `find_ends` finds where every token ends, so that no number waits for the length of the one before. Then
each lane of a vector reads one token. Only the usual spellings are read so, and `scan` reads the others. The
vectors are LLVM's own, which it fits to any CPU. The text needs `PADDING` bytes before it as well as after.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from oarlock.data.parsing.scan import AHEAD, Text, address_of
from oarlock.kernels.jit import helper, intrinsic
from oarlock.table.hashing import prefetch

Ends = NDArray[np.int32]

NUMBER_LETTERS = 16  # The most in a plain number, after its sign.

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F64 = ir.DoubleType()
_LANES = 8
_SPARE = 2 * _LANES  # Empty tokens after a line's last, which is as far as a vector reaches.


def _operator(name: str) -> Callable[["_Vector", Any], "_Vector"]:
    return lambda self, other: self.apply(name, other)


class _Vector:
    """An LLVM vector with Python's operators. A plain number stands for itself in every lane.

    A comparison gives lanes of all ones or all zeros, as most CPUs do.
    """

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = value

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")

    def __invert__(self) -> "_Vector":
        return self ^ -1

    def apply(self, name: str, other: Any) -> "_Vector":
        return _Vector(self.builder, getattr(self.builder, name)(self.value, self._like(other)))

    def equals(self, other: Any) -> "_Vector":
        return self._compare("==", other).cast("sext", self.value.type.element)

    def exceeds(self, other: Any) -> "_Vector":
        return self._compare(">", other).cast("sext", self.value.type.element)

    def bits(self) -> Any:
        """An integer with a bit for each lane that is not 0."""
        return self.builder.bitcast(self._compare("!=", 0).value, ir.IntType(self.value.type.count))

    def cast(self, how: str, element: Any, lanes: int = 0) -> "_Vector":
        kind = ir.VectorType(element, lanes or self.value.type.count)
        return _Vector(self.builder, getattr(self.builder, how)(self.value, kind))

    def view(self, element: Any) -> "_Vector":
        return self.cast("bitcast", element, self.value.type.count * self.value.type.element.width // element.width)

    def pick(self, lanes: Sequence[int], following: "_Vector | None" = None) -> "_Vector":
        order = ir.VectorType(_I32, len(lanes))(list(lanes))
        return _Vector(self.builder, self.builder.shuffle_vector(self.value, (following or self).value, order))

    def _compare(self, how: str, other: Any) -> "_Vector":
        return _Vector(self.builder, self.builder.icmp_signed(how, self.value, self._like(other)))

    def _like(self, other: Any) -> Any:
        if isinstance(other, _Vector):
            return other.value
        return self.value.type(other if isinstance(other, list) else [other] * self.value.type.count)


class _Tokens:
    """Eight tokens of a line, from the one after number `token`. With a `step` of 2 each follows a count of 1.

    Attributes:
        negative: Whether each has a minus sign, which counts in none of the others.
        size: How many letters it has.
        first: A word that starts with its first letters.
        high, low: Its last sixteen letters, as two words. A digit's byte is its value, and 0 fills up.
        wrong: Not 0 once something has been found that is not plain.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any, step: int) -> None:
        def load(array: int, start: Any, element: Any, lanes: int) -> _Vector:
            size = _I64(lanes * element.width // signature.args[array].dtype.bitwidth)
            address = address_of(context, builder, signature.args[array], args[array], start, size)
            kind = ir.VectorType(element, lanes)
            return _Vector(builder, builder.load(builder.bitcast(address, kind.as_pointer()), align=1))

        def ends(first: int, lanes: int) -> _Vector:
            return load(1, builder.add(args[2], _I64(first)), _I32, lanes)

        def gather(tokens: range, back: int, words: int) -> _Vector:
            """The words that start `back` bytes before the ends of some tokens. Few CPUs gather faster than this."""
            places = (builder.sext(builder.bitcast(ends(token, 1).value, _I32), _I64) for token in tokens)
            parts = [load(0, builder.sub(place, _I64(back)), _I64, words) for place in places]
            while len(parts) > 1:
                both = range(2 * parts[0].value.type.count)
                parts = [left.pick(both, right) for left, right in zip(parts[::2], parts[1::2], strict=True)]
            return parts[0]

        reach = _LANES * step
        gaps = ends(1, reach) - ends(0, reach)
        gaps = gaps.view(_I64) if step == 2 else gaps.cast("zext", _I64)
        opening = gather(range(step - 1, reach, step), 1, 1)  # The letter before each, white space, and its own.
        self.negative = (opening & 0xFF0000).equals(ord("-") << 16)
        self.first = opening >> 16 >> (self.negative & 8)
        self.size = (gaps >> 32 * (step - 1)) - 1 + self.negative
        self.wrong = (self.size - 1) >> 63
        if step == 2:
            self.wrong |= ((gaps & 0xFFFFFFFF) ^ 2) | ((opening & 0xFF) ^ ord("1"))
        even, odd = (gather(range(step * k, reach + 1, 2 * step), 16, 2) for k in (1, 2))
        sizes = self.size.view(_I8).pick([lane & -8 for lane in range(8 * _LANES)])

        def word(k: int) -> _Vector:
            letters = even.pick([(lane & -2) + k + lane % 2 * _LANES for lane in range(_LANES)], odd).view(_I8)
            places = [15 - 8 * k - lane % 8 for lane in range(8 * _LANES)]
            return ((letters ^ ord("0")) & sizes.exceeds(places)).view(_I64)

        self.high = word(0)
        self.low = word(1)

    def checked(self, digits: _Vector) -> _Vector:
        """Note the lanes that have any other letter than a digit."""
        self.wrong |= ((digits + 0x7676767676767676) | digits) & 0x8080808080808080
        return digits


def _fours(digits: _Vector) -> _Vector:
    """The value of the four digits in each half of a word."""
    return ((digits.view(_I16) * (10 << 8 | 1) >> 8).view(_I32) * (100 << 16 | 1) >> 16).view(_I64)


def _eights(digits: _Vector) -> _Vector:
    fours = _fours(digits)
    return (fours & 0xFFFFFFFF) * 10_000 + (fours >> 32)


def _ids(tokens: _Tokens) -> _Vector:
    """Up to 20 digits, from -2^63 to 2^64-1."""
    size = tokens.size
    negative = tokens.negative
    top = ((tokens.first ^ 0x30303030) << (size * -8 & 63)) & size.exceeds(16)  # The digits before the last sixteen.
    top, high, low = map(tokens.checked, (top, tokens.high, tokens.low))
    top = _fours(top) >> 32
    value = top * 10**16 + _eights(high) * 10**8 + _eights(low)
    # From 1844 * 10^16 on, a sum that has wrapped round is small.
    tokens.wrong |= size.exceeds(20) | top.exceeds((value >> 63) + 1843) | (negative & value & (value - 1)) >> 63
    return (value ^ negative) - negative


def _numbers(tokens: _Tokens) -> _Vector:
    """Digits and perhaps a point. One division of exact doubles rounds as Python does."""
    high = tokens.high
    low = tokens.low
    high_point, low_point = ((word.view(_I8).equals(ord(".") ^ ord("0")) & 1).view(_I64) for word in (high, low))
    early = low_point.equals(0)
    whole = (high_point | low_point).equals(0)
    tokens.wrong |= tokens.size.exceeds(NUMBER_LETTERS) | (tokens.size.equals(1) & low_point)

    def closed(word: _Vector, point: _Vector, stays: _Vector, before: Any) -> _Vector:
        """The digits once those before the first point have moved on by one, over it."""
        moved = ((point << 7) ^ ((point << 7) - 1)) & ~stays
        return tokens.checked(word ^ ((word ^ (word << 8 | before)) & moved))

    mantissa = _double(closed(high, high_point & early, whole, 0), closed(low, low_point, early, high >> 56))
    # Read as a 1 among zeros, the point is the power of ten to divide by.
    value = mantissa.apply("fdiv", _double(high_point, low_point | (whole & (1 << 56))))
    return (value.cast("bitcast", _I64) | tokens.negative << 63).cast("bitcast", _F64).cast("fptrunc", ir.FloatType())


def _double(*words: _Vector) -> _Vector:
    """The value of sixteen digits. Few CPUs convert vectors of int64, so each word's goes into the bits of 2^52."""
    high, low = ((_eights(word) | 0x433 << 52).cast("bitcast", _F64).apply("fsub", 2.0**52) for word in words)
    return high.apply("fmul", 1e8).apply("fadd", low)


@intrinsic
def _read_eight(typing: Any, text: Any, ends: Any, token: Any, step: Any, most: Any, into: Any, at: Any) -> Any:
    """Of the next eight tokens, write up to `most`, stopping at the first that is not plain. Return how many."""
    if not isinstance(step, types.IntegerLiteral):
        return None

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tokens = _Tokens(context, builder, signature, args, step.literal_value)
        values = (_ids if into.dtype == types.int64 else _numbers)(tokens).value
        others = builder.or_(builder.zext(tokens.wrong.bits(), _I64), builder.shl(_I64(1), args[4]))
        done = builder.cttz(others, cgutils.true_bit)
        mask = builder.trunc(builder.sub(builder.shl(_I64(1), done), _I64(1)), ir.IntType(_LANES))
        address = builder.bitcast(address_of(context, builder, into, args[5], args[6], done), values.type.as_pointer())
        operands = values, address, _I32(4), builder.bitcast(mask, ir.VectorType(ir.IntType(1), _LANES))
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        name = f"llvm.masked.store.v{_LANES}{values.type.element.intrinsic_name}.p0"
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)
        return done

    return types.int64(text, ends, types.int64, step, types.int64, into, types.int64), build


@helper
def read_list(text: Text, ends: Ends, token: int, most: int, into: NDArray[Any], at: int) -> int:
    """Read the tokens after number `token` into ids or floats, from `at` counted flat. Return how many were plain."""
    first = 0
    while True:  # An empty list gets a turn too, which is cheaper than a branch that cannot be predicted.
        wanted = min(most - first, _LANES)
        done: int = _read_eight(text, ends, token + first, 1, wanted, into, at + first)
        if done < wanted:
            return first + done
        first += _LANES
        if first >= most:
            return most


@helper
def read_singles(text: Text, ends: Ends, token: int, most: int, into: NDArray[Any], at: int) -> int:
    """As `read_list`, for values that each follow a count of 1."""
    for first in range(0, most, _LANES):
        wanted = min(most - first, _LANES)
        done: int = _read_eight(text, ends, token + 2 * first, 2, wanted, into, at + first)
        if done < wanted:
            return first + done
    return most


@intrinsic
def _spaces(typing: Any, text: Any, at: Any) -> Any:
    """A bit for each of the next 64 bytes that `is_space`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = address_of(context, builder, text, args[0], args[1], _I64(64))
        letters = builder.load(builder.bitcast(address, ir.VectorType(_I8, 64).as_pointer()), align=1)
        return (_Vector(builder, letters) + 95).exceeds(95).bits()  # 1 to 32 become the largest signed bytes.

    return types.uint64(text, types.int64), build


@intrinsic
def _count_ones(typing: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


def room_for_ends(longest: int) -> Ends:
    """An array for `find_ends` to fill from lines of up to `longest` bytes."""
    return np.empty(longest // 2 + 2 + _SPARE, np.int32)


@helper
def find_ends(text: Text, start: int, end: int, ends: Ends) -> None:
    """Write `start - 1`, and then where each token of a line ends. The last end is repeated, as empty tokens."""
    one = np.uint64(1)
    found = 1
    ends[0] = start - 1
    carry = one
    for at in range(start, end + 1, 64):
        prefetch(text, at + AHEAD)
        spaces = _spaces(text, at)
        bits = spaces & ~(spaces << one | carry)
        carry = spaces >> np.uint64(63)
        if end - at < 63:
            bits &= (np.uint64(2) << np.uint64(end - at)) - one
        into = found
        found += _count_ones(bits)
        while into < found:  # Eight at a time, since the end of a loop over each could not be predicted.
            for k in range(8):
                ends[np.uint64(into + k)] = at + np.int64(trailing_zeros(bits))
                bits &= bits - one
            into += 8
    last = ends[np.uint64(found - 1)]
    for k in range(_SPARE):
        ends[np.uint64(found + k)] = last


@helper
def end_of(ends: Ends, token: int) -> int:
    """Where a token ends. They count from 1."""
    return np.int64(ends[np.uint64(token)])  # type: ignore[return-value]
