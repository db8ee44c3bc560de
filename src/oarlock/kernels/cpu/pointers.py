"""The operations that the driver uses, on int64s and pointers to them.

Numba's arrays, `//`, `min` and helpers in Python would do the same, but take over a second more to compile.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from oarlock.kernels.cpu.vectors import I64
from oarlock.kernels.jit import intrinsic

POINTER = types.CPointer(types.int64)


@intrinsic
def move(_: Any, addresses: Any, start: Any, strides: Any, by: Any, tensors: Any) -> Any:
    """`addresses = start + by * strides`, for each tensor."""
    signature = types.void(POINTER, POINTER, POINTER, types.int64, types.int64)
    return signature, lambda _, builder, __, values: _emit_move(builder, *values)


def _emit_move(builder: Any, addresses: Any, starts: Any, strides: Any, by: Any, tensors: Any) -> None:
    with cgutils.for_range(builder, tensors) as loop:
        address, start, stride = (builder.gep(pointer, [loop.index]) for pointer in (addresses, starts, strides))
        builder.store(builder.add(builder.load(start), builder.mul(by, builder.load(stride))), address)


@intrinsic
def locate(_: Any, addresses: Any, axes: Any, count: Any, index: Any, tensors: Any) -> Any:
    """Move `addresses` to the `index`th position of `count` axes. Returns that position along the last of them."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        addresses, axes, count, index, tensors = values
        position = cgutils.alloca_once_value(builder, index)
        rest = cgutils.alloca_once_value(builder, index)
        with cgutils.for_range(builder, count) as axis:
            row = builder.gep(axes, [builder.mul(axis.index, builder.add(tensors, I64(1)))])
            here = builder.urem(builder.load(rest), builder.load(row))
            builder.store(builder.udiv(builder.load(rest), builder.load(row)), rest)
            builder.store(here, position)
            _emit_move(builder, addresses, addresses, builder.gep(row, [I64(1)]), here, tensors)
        return builder.load(position)

    return types.int64(POINTER, POINTER, types.int64, types.int64, types.int64), emit


@intrinsic
def divide(_: Any, a: Any, b: Any) -> Any:
    return types.int64(types.int64, types.int64), lambda _, builder, __, values: builder.udiv(*values)


@intrinsic
def least(_: Any, a: Any, b: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.select(builder.icmp_signed("<", *values), *values)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def stack(_: Any, size: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        space = builder.alloca(ir.IntType(8), values[0])
        space.align = 64
        return builder.bitcast(space, I64.as_pointer())

    return POINTER(types.int64), emit


@intrinsic
def skip(_: Any, pointer: Any, index: Any) -> Any:
    return POINTER(POINTER, types.int64), lambda _, builder, __, values: builder.gep(values[0], values[1:])


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    return types.int64(POINTER), lambda _, builder, __, values: builder.ptrtoint(values[0], I64)


@intrinsic
def pointer_to(_: Any, address: Any) -> Any:
    return POINTER(types.int64), lambda _, builder, __, values: builder.inttoptr(values[0], I64.as_pointer())


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit
