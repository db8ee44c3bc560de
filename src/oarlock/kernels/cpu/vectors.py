"""A functor's arithmetic on LLVM vectors.

The vectors are explicit, so the order of a sum is fixed here and not by the optimizer or the host.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from oarlock.kernels.functors import as_dtype
from oarlock.kernels.runs import splat

Vector = Any

I32 = ir.IntType(32)
I64 = ir.IntType(64)

# ln 2 in two parts. The first has few bits, so that its product with an exponent is exact.
_LN2 = {
    torch.float32: (0.693359375, -2.12194440e-4),
    torch.float64: (6.93147180369123816490e-1, 1.90821492927058770002e-10),
}


def element_type(dtype: torch.dtype) -> Any:
    """How `dtype` lies in memory. Halves travel as their bits."""
    return {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}.get(dtype, ir.IntType(8 * dtype.itemsize))


def call(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def suffix(vector: Any) -> str:
    """A vector type, as the names of LLVM's intrinsics spell it."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def pick(builder: Any, vector: Vector, lanes: Sequence[int]) -> Vector:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


class Arithmetic:
    """Emits operations on vectors of `lanes` numbers of `dtype`."""

    def __init__(self, builder: Any, dtype: torch.dtype, lanes: int) -> None:
        self._builder = builder
        self._dtype = dtype
        self._lanes = lanes
        self._floats = dtype.is_floating_point
        self.type = ir.VectorType(element_type(dtype), lanes)
        self._bits = ir.VectorType(ir.IntType(8 * dtype.itemsize), lanes)
        self._mantissa = 23 if dtype == torch.float32 else 52
        self._bias = 127 if dtype == torch.float32 else 1023
        self.where = builder.select
        self.and_ = builder.and_
        self.or_ = builder.or_
        self.invert = builder.not_
        self.add = builder.fadd if self._floats else builder.add
        self.sub = builder.fsub if self._floats else builder.sub
        self.mul = builder.fmul if self._floats else builder.mul
        self.div = builder.fdiv

    def constant(self, number: int | float) -> Vector:
        return ir.Constant(self.type, [as_dtype(number, self._dtype)] * self._lanes)

    def count(self, n: Any) -> Vector:
        convert = self._builder.sitofp if self._floats else self._builder.trunc
        return splat(self._builder, convert(n, self.type.element), self._lanes)

    def widen(self, stored: Vector, dtype: torch.dtype) -> Vector:
        builder = self._builder
        if dtype == torch.bfloat16:
            return builder.bitcast(builder.shl(builder.zext(stored, self._bits), self._integer(16)), self.type)
        if dtype == torch.float16:
            stored = builder.bitcast(stored, ir.VectorType(ir.HalfType(), self._lanes))
        return builder.fpext(stored, self.type)

    def narrow(self, x: Vector, dtype: torch.dtype) -> Vector:
        builder = self._builder
        stored = ir.VectorType(element_type(dtype), self._lanes)
        if dtype == torch.float16:
            return builder.bitcast(builder.fptrunc(x, ir.VectorType(ir.HalfType(), self._lanes)), stored)
        if dtype == torch.bfloat16:  # To the nearest, ties to even. A NaN's bits could carry into another number.
            bits = builder.bitcast(x, self._bits)
            odd = builder.and_(builder.lshr(bits, self._integer(16)), self._integer(1))
            rounded = builder.lshr(builder.add(builder.add(bits, odd), self._integer(0x7FFF)), self._integer(16))
            return builder.trunc(self.where(self.ne(x, x), self._integer(0x7FC0), rounded), stored)
        return builder.fptrunc(x, stored)

    def lt(self, a: Vector, b: Vector) -> Vector:
        return self._compare("<", a, b)

    def le(self, a: Vector, b: Vector) -> Vector:
        return self._compare("<=", a, b)

    def eq(self, a: Vector, b: Vector) -> Vector:
        return self._compare("==", a, b)

    def ne(self, a: Vector, b: Vector) -> Vector:
        return self.invert(self.eq(a, b))

    def maximum(self, a: Vector, b: Vector) -> Vector:
        return self._keeping_nan(self.where(self.lt(a, b), b, a), b)

    def minimum(self, a: Vector, b: Vector) -> Vector:
        return self._keeping_nan(self.where(self.lt(b, a), b, a), b)

    def neg(self, x: Vector) -> Vector:
        return self._builder.fneg(x) if self._floats else self._builder.sub(self.constant(0), x)

    def abs(self, x: Vector) -> Vector:
        return self._call("fabs", x) if self._floats else self.maximum(x, self.neg(x))

    def sqrt(self, x: Vector) -> Vector:
        return self._call("sqrt", x)

    def sin(self, x: Vector) -> Vector:
        return self._call("sin", x)

    def cos(self, x: Vector) -> Vector:
        return self._call("cos", x)

    # LLVM would call libm once for each lane of these two, which is several times slower.
    def exp(self, x: Vector) -> Vector:
        """With x = k ln 2 + r, this is 2^k times a short series in r."""
        builder = self._builder
        constant = self.constant
        lowest, highest = (constant(k * math.log(2)) for k in (-self._bias - self._mantissa, self._bias + 2))
        vanishes = self.lt(x, lowest)
        x = self.where(vanishes, constant(0), self.where(self.lt(highest, x), highest, x))
        # Adding this rounds to an integer, and leaves that integer in the low bits.
        shifter = constant(1.5 * 2**self._mantissa)
        shifted = self._call("fmuladd", x, constant(1 / math.log(2)), shifter)
        k = self.sub(shifted, shifter)
        for part in _LN2[self._dtype]:
            x = self._call("fmuladd", k, constant(-part), x)
        result = self._polynomial(x, [1 / math.factorial(i) for i in range(8 if self._mantissa == 23 else 14)])
        # 2^k itself may be out of range, so it is applied in two halves.
        whole = builder.sub(builder.bitcast(shifted, self._bits), builder.bitcast(shifter, self._bits))
        biased = builder.add(whole, self._integer(2 * self._bias))
        half = builder.lshr(biased, self._integer(1))
        for exponent in (half, builder.sub(biased, half)):
            result = self.mul(result, builder.bitcast(builder.shl(exponent, self._integer(self._mantissa)), self.type))
        return self.where(vanishes, constant(0), result)

    def log(self, x: Vector) -> Vector:
        """With x = 2^k m and m near 1, this is k ln 2 + 2 atanh((m - 1) / (m + 1))."""
        builder = self._builder
        constant = self.constant
        mantissa = self._integer(self._mantissa)
        subnormal = self.lt(x, constant(torch.finfo(self._dtype).tiny))
        bits = builder.bitcast(self.where(subnormal, self.mul(x, constant(2**self._mantissa)), x), self._bits)
        whole = builder.ashr(builder.sub(bits, builder.bitcast(constant(math.sqrt(0.5)), self._bits)), mantissa)
        m = builder.bitcast(builder.sub(bits, builder.shl(whole, mantissa)), self.type)
        k = builder.sitofp(builder.trunc(whole, ir.VectorType(I32, self._lanes)), self.type)
        k = self.sub(k, self.where(subnormal, constant(self._mantissa), constant(0)))
        s = self.div(self.sub(m, constant(1)), self.add(m, constant(1)))
        terms = [2 / (2 * i + 1) for i in range(5 if self._mantissa == 23 else 11)]
        result = self.mul(s, self._polynomial(self.mul(s, s), terms))
        for part in reversed(_LN2[self._dtype]):
            result = self._call("fmuladd", k, constant(part), result)
        result = self.where(self.lt(x, constant(math.inf)), result, x)
        result = self.where(self.eq(x, constant(0)), constant(-math.inf), result)
        return self.where(self.lt(x, constant(0)), constant(math.nan), result)

    def _polynomial(self, x: Vector, coefficients: Sequence[float]) -> Vector:
        result = self.constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self._call("fmuladd", result, x, self.constant(coefficient))
        return result

    def _keeping_nan(self, chosen: Vector, b: Vector) -> Vector:
        """All bits set is a NaN. On x86 this takes half the instructions of llvm.maximum, which also orders zeros."""
        if not self._floats:
            return chosen
        builder = self._builder
        poison = builder.sext(self.ne(b, b), self._bits)
        return builder.bitcast(builder.or_(builder.bitcast(chosen, self._bits), poison), self.type)

    def _compare(self, how: str, a: Vector, b: Vector) -> Vector:
        return (self._builder.fcmp_ordered if self._floats else self._builder.icmp_signed)(how, a, b)

    def _integer(self, number: int) -> Vector:
        return ir.Constant(self._bits, [number] * self._lanes)

    def _call(self, name: str, *arguments: Vector) -> Vector:
        return call(self._builder, f"llvm.{name}.{suffix(self.type)}", self.type, arguments)
