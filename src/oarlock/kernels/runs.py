"""Arithmetic on short runs of float32, such as a table's rows, for other kernels to call.

LLVM vectorises a loop of unknown length only behind checks for overlap, and for 32 elements or more, so it
would do a row of 16 one at a time. These take eight at once, in an order that is the same on every CPU.

A run is `count` elements of a contiguous array from `start`, counted flat. Two runs must not overlap.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from oarlock.kernels.jit import intrinsic

_LANES = 8
_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, _LANES)


@intrinsic
def borrowed(typing: Any, array: Any) -> Any:
    """A kernel's argument without its reference count, which Numba would update atomically at each helper call."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = context.make_array(array)(context, builder, args[0])
        view.meminfo = cgutils.get_null_value(view.meminfo.type)
        return view._getvalue()

    return array(array), build


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    """For intrinsics: a vector with `scalar` in every lane."""
    one = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(one, one, ir.VectorType(cgutils.int32_t, lanes)(None))


def _start(context: Any, builder: Any, kind: Any, array: Any, start: Any, count: Any) -> Any:
    view = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        with builder.if_then(builder.icmp_signed(">", count, count.type(0))):
            cgutils.do_boundscheck(context, builder, start, view.nitems)
            cgutils.do_boundscheck(context, builder, builder.add(start, builder.sub(count, count.type(1))), view.nitems)
    return builder.gep(view.data, [start])


def _walk(builder: Any, count: Any, starts: list[Any], body: Callable[..., None]) -> None:
    """Call `body` with pointers into each run: to vectors while there are enough elements, then to single ones."""
    whole = builder.and_(count, count.type(-_LANES))
    for kind, first, last, step in ((_VECTOR, count.type(0), whole, _LANES), (_FLOAT, whole, count, 1)):
        with cgutils.for_range_slice(builder, first, last, count.type(step)) as (index, _):
            # It has no effect but to keep LLVM from unrolling or vectorising a loop that runs twice.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
            body(kind, *(builder.bitcast(builder.gep(start, [index]), kind.as_pointer()) for start in starts))


def _scaled(into: Any, source: Any, *, add: bool) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        factor, count = args[4:]
        factors = splat(builder, factor, _LANES)

        def body(kind: Any, to: Any, of: Any) -> None:
            value = builder.fmul(factors if kind is _VECTOR else factor, builder.load(of, align=4))
            builder.store(builder.fadd(builder.load(to, align=4), value) if add else value, to, align=4)

        runs = (into, args[0], args[1]), (source, args[2], args[3])
        _walk(builder, count, [_start(context, builder, *run, count) for run in runs], body)

    return types.void(into, types.int64, source, types.int64, types.float32, types.int64), build


@intrinsic
def set_scaled(_: Any, into: Any, at: Any, source: Any, start: Any, factor: Any, count: Any) -> Any:
    """Set one run to `factor` times another."""
    return _scaled(into, source, add=False)


@intrinsic
def add_scaled(_: Any, into: Any, at: Any, source: Any, start: Any, factor: Any, count: Any) -> Any:
    """Add `factor` times one run to another."""
    return _scaled(into, source, add=True)


@intrinsic
def copy(_: Any, into: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    """Copy the bits of one run to another. Their elements may be of any 32-bit type."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        runs = (into, args[0], args[1]), (source, args[2], args[3])
        starts = [_start(context, builder, *run, args[4]) for run in runs]
        _walk(builder, args[4], starts, lambda _, to, of: builder.store(builder.load(of, align=4), to, align=4))

    return types.void(into, types.int64, source, types.int64, types.int64), build


@intrinsic
def sum_of_squares(_: Any, array: Any, start: Any, count: Any) -> Any:
    """The sum of a run's squares."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = {kind: cgutils.alloca_once_value(builder, kind(None)) for kind in (_VECTOR, _FLOAT)}

        def body(kind: Any, of: Any) -> None:
            value = builder.load(of, align=4)
            builder.store(builder.fadd(builder.load(sums[kind]), builder.fmul(value, value)), sums[kind])

        _walk(builder, args[2], [_start(context, builder, array, *args)], body)
        lanes = builder.load(sums[_VECTOR])
        for distance in (4, 2, 1):
            partners = ir.VectorType(cgutils.int32_t, _LANES)([lane ^ distance for lane in range(_LANES)])
            lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, partners))
        return builder.fadd(builder.extract_element(lanes, cgutils.int32_t(0)), builder.load(sums[_FLOAT]))

    return types.float32(array, types.int64, types.int64), build
