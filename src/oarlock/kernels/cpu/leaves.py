"""The part of a kernel that knows its functors and dtypes: loops over one block of one tile.

A tile is `width` columns, and a block is `count` steps down each. A fold keeps a state for each column.
Everything around the block is in `driver`, which is compiled once, so a new operator or dtype compiles only this.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from oarlock.kernels import functors, programs
from oarlock.kernels.cpu import memory, vectors
from oarlock.kernels.cpu.memory import LANES, read, write
from oarlock.kernels.cpu.vectors import I64, Arithmetic, Vector, element_type, pick
from oarlock.kernels.jit import callback, intrinsic
from oarlock.kernels.programs import Program, state_names

Inputs = dict[str, Vector]

# What a call asks of a leaf. A map has no states, so its leaf knows only INNER and OUTER.
CLEAR, INNER, OUTER, MERGE, FINISH = range(5)

# A core draws more from memory when it reads in several places at once.
_STREAMS = 4


@functools.cache
def compile_leaf(program: Program, dtypes: tuple[torch.dtype, ...]) -> int:
    """The address of `leaf(action, states, at, strides, width, count, n)`, whose arguments are all int64.

    `at` points to each tensor's address, or for MERGE is that of the other states. `strides` points to each
    tensor's stride from column to column, followed by each one's from step to step.
    """

    @intrinsic
    def body(_: Any, arguments: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
            _Leaf(builder, program, dtypes, *cgutils.unpack_tuple(builder, values[0])).emit()

        return types.void(arguments), emit

    def leaf(action: int, states: int, at: int, strides: int, width: int, count: int, n: int) -> None:
        body((action, states, at, strides, width, count, n))

    signature = types.void(*[types.int64] * 7)
    return callback(leaf, signature, key=repr((program, dtypes)), sources=[functors, programs, memory, vectors])


class _Leaf:
    def __init__(self, builder: Any, program: Program, dtypes: Sequence[torch.dtype], *arguments: Any) -> None:
        self._builder = builder
        self._program = program
        self._dtypes = dtypes
        self._action, self._states, self._at, self._strides, self._width, self._count, self._n = arguments
        self._dtype = program.arithmetic_dtype(dtypes)
        self._full = Arithmetic(builder, self._dtype, LANES)

    def emit(self) -> None:
        actions = {INNER: self._inner, OUTER: self._outer}
        if self._program.fold is not None:
            self._fold = self._program.fold
            actions |= {CLEAR: self._clear, MERGE: self._merge, FINISH: self._finish}
        for code, action in actions.items():
            with self._builder.if_then(self._builder.icmp_signed("==", self._action, I64(code))):
                action()

    def _inner(self) -> None:
        """Lanes run down one column at a time, and a fold's then collapse into its state."""
        builder = self._builder
        at, across, down = self._geometry()
        stream = builder.and_(builder.udiv(self._count, I64(_STREAMS)), I64(-LANES))
        streamed = builder.mul(stream, I64(_STREAMS))
        with self._range(self._width) as column:
            top = self._moved(at, across, column)
            total = self._accumulator()
            shared = self._load(top, [I64(0)] * len(top), I64(LANES), per_slice=True)
            with self._range(stream, LANES) as step, self._range(I64(_STREAMS)) as which:
                addresses = self._moved(top, down, builder.add(step, builder.mul(which, stream)))
                self._visit(total, shared, addresses, down, I64(LANES))
            with self._vectors(builder.sub(self._count, streamed)) as (step, width):
                self._visit(total, shared, self._moved(top, down, builder.add(streamed, step)), down, width, pad=True)
            if state := [builder.load(slot) for slot in total]:
                while (half := state[0].type.count // 2) > 0:
                    low = [pick(builder, part, range(half)) for part in state]
                    high = [pick(builder, part, range(half, 2 * half)) for part in state]
                    state = self._combine(low, high)
                self._absorb(column, state)

    def _outer(self) -> None:
        """Each lane has a column of its own."""
        at, across, down = self._geometry()
        with self._vectors(self._width) as (column, width):
            top = self._moved(at, across, column)
            total = self._accumulator()
            shared = self._load(top, across, width, per_slice=True)
            with self._range(self._count) as step:
                self._visit(total, shared, self._moved(top, down, step), across, width)
            if total:
                self._absorb(column, [self._builder.load(slot) for slot in total])

    def _visit(
        self, total: list[Any], shared: Inputs, addresses: list[Any], strides: list[Any], width: Any, pad: bool = False
    ) -> None:
        """Transform one vector, and store it or add it to `total`. With `pad`, lanes past `width` add nothing."""
        builder = self._builder
        inputs = shared | self._load(addresses, strides, width, per_slice=False)
        values = self._program.transform.evaluate(self._full, inputs | {"n": self._full.count(self._n)})
        if not total:
            self._store(values, addresses, strides, width)
            return
        if pad:
            real = memory.first_lanes(builder, width)
            values = [builder.select(real, *pair) for pair in zip(values, self._identity(), strict=True)]
        for slot, part in zip(total, self._combine([builder.load(slot) for slot in total], values), strict=True):
            builder.store(part, slot)

    def _clear(self) -> None:
        with self._vectors(self._width) as (column, _):
            self._write_state(column, self._identity())

    def _merge(self) -> None:
        with self._vectors(self._width) as (column, _):
            self._absorb(column, self._read_state(self._at, column, self._full.type))

    def _finish(self) -> None:
        at, across, _ = self._geometry()
        with self._vectors(self._width) as (column, width):
            state = _named("a", self._read_state(self._states, column, self._full.type))
            result = self._fold.finish.evaluate(self._full, state | {"n": self._full.count(self._n)})
            self._store(result, self._moved(at, across, column), across, width)

    def _load(self, addresses: list[Any], strides: list[Any], width: Any, *, per_slice: bool) -> Inputs:
        """Load the operands that have one value for a slice, or else the others.

        The first kind is loaded before the loop down the slice, so LLVM hoists what depends only on them.
        """
        inputs = {}
        for name, dtype, address, stride in zip(self._program.operands, self._dtypes, addresses, strides, strict=False):
            if (name in self._program.per_slice) == per_slice:
                stored = memory.load(self._builder, element_type(dtype), dtype.itemsize, address, stride, width)
                inputs[name] = self._full.widen(stored, dtype)
        return inputs

    def _store(self, result: list[Vector], addresses: list[Any], strides: list[Any], width: Any) -> None:
        dtype = self._dtypes[-1]
        stored = self._full.narrow(result[0], dtype)
        memory.store(self._builder, stored, dtype.itemsize, addresses[-1], strides[-1], width)

    def _identity(self) -> list[Vector]:
        return self._fold.identity.evaluate(self._full, {}) if self._program.fold else []

    def _combine(self, a: list[Vector], b: list[Vector]) -> list[Vector]:
        arithmetic = Arithmetic(self._builder, self._dtype, a[0].type.count)
        return self._fold.combine.evaluate(arithmetic, _named("a", a) | _named("b", b))

    def _accumulator(self) -> list[Any]:
        return [cgutils.alloca_once_value(self._builder, part) for part in self._identity()]

    def _absorb(self, column: Any, state: list[Vector]) -> None:
        self._write_state(column, self._combine(self._read_state(self._states, column, state[0].type), state))

    def _read_state(self, states: Any, column: Any, kind: ir.VectorType) -> list[Vector]:
        return [read(self._builder, kind, address) for address in self._places(states, column)]

    def _write_state(self, column: Any, state: list[Vector]) -> None:
        for part, address in zip(state, self._places(self._states, column), strict=True):
            write(self._builder, part, address)

    def _places(self, states: Any, column: Any) -> list[Any]:
        """Each group of LANES columns has one vector for each part of the state."""
        builder = self._builder
        parts = self._program.state_size
        size = self._dtype.itemsize
        group = builder.and_(column, I64(-LANES))
        lane = builder.and_(column, I64(LANES - 1))
        first = builder.add(states, builder.mul(builder.add(builder.mul(group, I64(parts)), lane), I64(size)))
        return [builder.add(first, I64(part * LANES * size)) for part in range(parts)]

    def _geometry(self) -> list[list[Any]]:
        """Each tensor's address, its stride across the columns, and its stride down the steps."""
        builder = self._builder
        tensors = len(self._dtypes)
        return [
            [read(builder, I64, builder.add(table, I64(8 * (skip + index)))) for index in range(tensors)]
            for table, skip in ((self._at, 0), (self._strides, 0), (self._strides, tensors))
        ]

    def _moved(self, addresses: list[Any], strides: list[Any], by: Any) -> list[Any]:
        return [self._builder.add(a, self._builder.mul(s, by)) for a, s in zip(addresses, strides, strict=True)]

    @contextlib.contextmanager
    def _range(self, stop: Any, step: int = 1) -> Iterator[Any]:
        with cgutils.for_range_slice(self._builder, I64(0), stop, I64(step)) as (index, _):
            yield index

    @contextlib.contextmanager
    def _vectors(self, count: Any) -> Iterator[tuple[Any, Any]]:
        """Loop over `count` elements, giving each vector's first one and its width."""
        with self._range(count, LANES) as first:
            left = self._builder.sub(count, first)
            yield first, self._builder.select(self._builder.icmp_signed("<", left, I64(LANES)), left, I64(LANES))


def _named(prefix: str, state: list[Vector]) -> Inputs:
    return dict(zip(state_names(prefix, len(state)), state, strict=True))
