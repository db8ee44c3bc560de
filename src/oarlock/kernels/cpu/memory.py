"""Loads and stores of one vector at any stride, which touch only its first `width` lanes.

Addresses and strides are 64-bit integers, in bytes. Partial vectors go through functions of their own, so that
they cost the common loop neither registers nor compile time.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from oarlock.kernels.cpu.vectors import I32, I64, Vector, call, suffix
from oarlock.kernels.runs import splat

LANES = 16
# The hardware's prefetcher stops at every page. Asking for memory past a tensor's end is harmless.
# These are bytes ahead and LLVM's locality: a whole block into the second cache, and a little into the first.
_AHEAD = ((16384, 2), (512, 3))


def read(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def write(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def first_lanes(builder: Any, width: Any) -> Vector:
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    return builder.icmp_signed("<", lanes, splat(builder, builder.trunc(width, I32), LANES))


def load(builder: Any, element: Any, size: int, address: Any, stride: Any, width: Any) -> Vector:
    kind = ir.VectorType(element, LANES)
    result = cgutils.alloca_once(builder, kind)
    with _if_equal(builder, width, LANES) as (whole, partial):
        with whole, _if_equal(builder, stride, size) as (dense, other):
            with dense:
                builder.store(read(builder, kind, address), result)
                _prefetch(builder, size, address)
            with other, _if_equal(builder, stride, 0) as (repeated, strided):
                with repeated:
                    builder.store(splat(builder, read(builder, element, address), LANES), result)
                with strided:
                    builder.store(_lane_by_lane(builder, kind, address, [stride] * LANES), result)
        with partial:
            builder.store(_outlined(builder, _load_part, kind, size, kind, [address, stride, width]), result)
    return builder.load(result)


def store(builder: Any, vector: Vector, size: int, address: Any, stride: Any, width: Any) -> None:
    with _if_equal(builder, width, LANES) as (whole, partial):
        with whole, _if_equal(builder, stride, size) as (dense, strided):
            with dense:
                write(builder, vector, address)
                _prefetch(builder, size, address)
            with strided:
                place = address
                for lane in range(LANES):
                    write(builder, builder.extract_element(vector, I32(lane)), place)
                    place = builder.add(place, stride)
        with partial:
            _outlined(builder, _store_part, vector.type, size, ir.VoidType(), [vector, address, stride, width])


def _if_equal(builder: Any, value: Any, number: int) -> Any:
    return builder.if_else(builder.icmp_signed("==", value, I64(number)), likely=True)


def _prefetch(builder: Any, size: int, address: Any) -> None:
    for distance, locality in _AHEAD:
        for line in range(0, LANES * size, 64):
            ahead = builder.inttoptr(builder.add(address, I64(distance + line)), cgutils.voidptr_t)
            call(builder, "llvm.prefetch.p0", ir.VoidType(), [ahead, I32(0), I32(locality), I32(1)])


def _outlined(builder: Any, body: Callable[..., None], kind: Any, size: int, result: Any, arguments: list[Any]) -> Any:
    name = f"{body.__name__}.{suffix(kind)}"
    if name not in builder.module.globals:
        function = ir.Function(builder.module, ir.FunctionType(result, [a.type for a in arguments]), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        body(ir.IRBuilder(function.append_basic_block()), kind, size, *function.args)
    return builder.call(builder.module.globals[name], arguments)


def _masked(builder: Any, kind: Any, address: Any, width: Any) -> list[Any]:
    """The pointer, alignment and mask of a masked load or store."""
    return [builder.inttoptr(address, kind.as_pointer()), I32(1), first_lanes(builder, width)]


def _load_part(builder: Any, kind: Any, size: int, address: Any, stride: Any, width: Any) -> None:
    if size >= 4:  # AVX2 cannot mask narrower elements.
        with builder.if_then(builder.icmp_signed("==", stride, I64(size))):
            arguments = [*_masked(builder, kind, address, width), ir.Constant(kind, None)]
            builder.ret(call(builder, f"llvm.masked.load.{suffix(kind)}.p0", kind, arguments))
    with builder.if_then(builder.icmp_signed("==", stride, I64(0))):
        builder.ret(splat(builder, read(builder, kind.element, address), LANES))
    # Lanes past the end read the last element again.
    moves = [builder.select(builder.icmp_signed("<", I64(lane + 1), width), stride, I64(0)) for lane in range(LANES)]
    builder.ret(_lane_by_lane(builder, kind, address, moves))


def _lane_by_lane(builder: Any, kind: Any, address: Any, moves: list[Any]) -> Vector:
    vector = ir.Constant(kind, None)
    for lane, move in enumerate(moves):
        vector = builder.insert_element(vector, read(builder, kind.element, address), I32(lane))
        address = builder.add(address, move)
    return vector


def _store_part(builder: Any, kind: Any, size: int, vector: Vector, address: Any, stride: Any, width: Any) -> None:
    if size >= 4:
        with builder.if_then(builder.icmp_signed("==", stride, I64(size))):
            arguments = [vector, *_masked(builder, kind, address, width)]
            call(builder, f"llvm.masked.store.{suffix(kind)}.p0", ir.VoidType(), arguments)
            builder.ret_void()
    for lane in range(LANES):
        with builder.if_then(builder.icmp_signed("==", width, I64(lane))):
            builder.ret_void()
        write(builder, builder.extract_element(vector, I32(lane)), address)
        address = builder.add(address, stride)
    builder.ret_void()
