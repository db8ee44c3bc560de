"""A reduction as torch operators. Slices are cut along `dims`, or with `offsets` into ranges of rows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.errors import ConfigError
from oarlock.kernels import engine
from oarlock.kernels.definitions import Definition
from oarlock.kernels.functors import Functor, TorchArithmetic, as_dtype
from oarlock.kernels.programs import HALVES, INTEGERS
from oarlock.kernels.registry import Registrar, check_dtype, check_operands

_JUST_DY = Functor.reading(["dy"])


class Operators:
    def __init__(self, definition: Definition, built_in: bool) -> None:
        self._definition = definition
        self._name = definition.name
        define = Registrar(definition.name, definition, built_in).define
        schema = "(Tensor x, int[1]? dim=None, bool keepdim=False) -> Tensor"
        self.over_axes = define("", schema, self._allocate, self._reduce, self._backward, self._save, self._vmap)
        schema = "(Tensor x, Tensor offsets, Scalar? empty=None) -> Tensor"
        self.over_segments = define(
            "_segments", schema, self._allocate_segments, self._reduce_segments, self._backward, self._save_segments
        )
        schema = "(Tensor? x, Tensor? y, Tensor dy, SymInt[] shape, int[] dims, Tensor? offsets) -> Tensor"
        self.gradient = define("_backward", schema, self._allocate_gradient, self._compute_gradient)

    def _dims(self, rank: int, dim: Sequence[int] | None) -> Sequence[int]:
        """As in torch, no axes means all, and a 0-d tensor accepts 0 and -1."""
        if not dim:
            return range(rank)
        bound = rank or 1
        for axis in dim:
            if not -bound <= axis < bound:
                raise AxisError(f"{self._name}: dim {axis} is out of range; {rank}-d input has {-bound} to {bound - 1}")
        dims = sorted({axis % bound for axis in dim})
        if len(dims) < len(dim):
            raise AxisError(f"{self._name}: dim {tuple(dim)} names an axis of {rank}-d input more than once")
        return dims if rank else ()

    def _result_shape(self, dtype: torch.dtype, shape: Sequence[int], dims: Sequence[int], keepdim: bool) -> list[int]:
        check_dtype(self._name, dtype, self._definition.integers)
        if not self._definition.allow_empty and any(shape[axis] == 0 for axis in dims):
            raise AxisError(f"{self._name} has no value over an empty axis: dim {tuple(dims)} of shape {tuple(shape)}")
        return _kept(shape, dims) if keepdim else [size for axis, size in enumerate(shape) if axis not in dims]

    def _allocate(self, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        return x.new_empty(self._result_shape(x.dtype, x.shape, self._dims(x.ndim, dim), keepdim))

    def _reduce(self, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        shape, launch, n = self._prepare(x.device, (x.dtype, x.shape, x.stride()), tuple(dim or ()), keepdim)
        out = x.new_empty(shape)
        launch((x, out) if self._definition.forward.operands else (out,), None, n)
        return out

    # A large reduction flushes the CPU's caches, so each line of Python around it runs slowly. Hence the cache.
    @functools.lru_cache(maxsize=4096)  # noqa: B019 (Registered operators live for ever anyway.)
    def _prepare(
        self, device: torch.device, layout: engine.Layout, dim: Sequence[int], keepdim: bool
    ) -> tuple[list[int], engine.Launch, int]:
        dtype, shape, _ = layout
        program = self._definition.forward
        dims = tuple(self._dims(len(shape), dim))
        result = self._result_shape(dtype, shape, dims, keepdim)
        kept = tuple(_kept(shape, dims))
        out = dtype, kept, tuple(math.prod(kept[axis + 1 :]) for axis in range(len(kept)))
        launch = engine.prepare(device.type, program, (layout, out) if program.operands else (out,), shape, dims)
        return result, launch, math.prod(shape[axis] for axis in dims)

    def _vmap(
        self, _: object, batched: Sequence[Any], x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False
    ) -> tuple[Tensor, int]:
        dims = [axis + 1 for axis in self._dims(x.ndim - 1, dim)]
        x = x.movedim(batched[0], 0)
        return self.over_axes(x, dims, keepdim) if dims else self.over_axes(x[:, None], [1]), 0

    def _allocate_segments(self, x: Tensor, offsets: Tensor, empty: float | None = None) -> Tensor:
        name = f"{self._name}.segments"
        check_dtype(name, x.dtype, self._definition.integers)
        if x.ndim == 0:
            raise ConfigError(f"{name} needs a tensor with rows, not a 0-d one")
        if offsets.ndim != 1 or offsets.dtype not in INTEGERS or offsets.shape[0] == 0 or offsets.device != x.device:
            raise ConfigError(
                f"{name}: offsets must be int32 or int64, 1-d, not empty and on {x.device}; "
                f"these are {offsets.dtype} of shape {tuple(offsets.shape)} on {offsets.device}"
            )
        return x.new_empty([offsets.shape[0] - 1, *x.shape[1:]])

    def _reduce_segments(self, x: Tensor, offsets: Tensor, empty: float | None = None) -> Tensor:
        out = self._allocate_segments(x, offsets)
        offsets = offsets.long().contiguous()
        if not x.is_floating_point() and empty is not None and empty % 1 and not math.isinf(empty):
            raise ConfigError(f"{self._name}.segments: empty is {empty}, which {x.dtype} cannot hold")
        vacant = np.flatnonzero(self._lengths(offsets, len(x)) == 0)
        if len(vacant) and empty is None and not self._definition.allow_empty:
            raise ConfigError(f"{self._name}.segments: segment {vacant[0]} is empty; give its value as `empty`")
        engine.run(self._definition.forward, {"x": x}, out, x.shape, [0], offsets)
        if len(vacant) and empty is not None:
            out.index_fill_(0, torch.from_numpy(vacant).to(out.device), as_dtype(empty, out.dtype))
        return out

    def _lengths(self, offsets: Tensor, rows: int) -> Any:
        """Kernels trust the offsets, so every use checks them, even though that waits for a GPU."""
        bounds = offsets.cpu().numpy()
        lengths = np.diff(bounds)
        if bounds[0] != 0 or bounds[-1] != rows:
            raise ConfigError(
                f"{self._name}.segments: offsets run from {bounds[0]} to {bounds[-1]}; "
                f"they must run from 0 to the number of rows, {rows}"
            )
        if (falls := bounds[1:] < bounds[:-1]).any():
            raise ConfigError(f"{self._name}.segments: offsets must not decrease, but do after index {falls.argmax()}")
        return lengths

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Tensor, offsets: Tensor | None = None) -> None:
        x = inputs[0]
        gradient = self._definition.gradient
        ctx.shape = x.shape
        ctx.dims = list(self._dims(x.ndim, inputs[1])) if offsets is None else [0]
        # What the gradient does not read stays free to be changed in place, as with torch.sum.
        read = gradient.inputs if gradient else ()
        ctx.save_for_backward(x if "x" in read else None, output if "y" in read else None, offsets)

    def _save_segments(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        self._save(ctx, inputs, output, inputs[1])

    def _backward(self, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gradient = self._definition.gradient
        x, y, offsets = ctx.saved_tensors
        if gradient is None:
            raise ConfigError(f"{self._name} was defined without a gradient; give it one, or detach its input")
        if offsets is None:
            kept = _kept(ctx.shape, ctx.dims)
            y = None if y is None else y.reshape(kept)
            dy = dy.reshape(kept)
        if offsets is None and gradient == _JUST_DY:
            dx = dy.expand(ctx.shape)
        elif torch.is_grad_enabled():  # create_graph=True
            dx = _differentiable(gradient, {"x": x, "y": y, "dy": dy}, ctx.shape, ctx.dims, offsets)
        else:
            dx = self.gradient(x, y, dy, ctx.shape, ctx.dims, offsets)
        return dx, *[None] * (len(ctx.needs_input_grad) - 1)

    def _allocate_gradient(
        self, x: Tensor | None, y: Tensor | None, dy: Tensor, shape: Sequence[int], *_: object
    ) -> Tensor:
        check_dtype(f"{self._name}_backward", dy.dtype, integers=False)
        check_operands(f"{self._name}_backward", [x, y, dy])
        return dy.new_empty(shape) if x is None else torch.empty_like(x)

    def _compute_gradient(
        self,
        x: Tensor | None,
        y: Tensor | None,
        dy: Tensor,
        shape: Sequence[int],
        dims: Sequence[int],
        offsets: Tensor | None,
    ) -> Tensor:
        out = self._allocate_gradient(x, y, dy, shape)
        # Anyone can call this through torch.ops, and kernels check no bounds.
        if list(dims) != (sorted(set(dims) & set(range(len(shape)))) if offsets is None else [0]):
            raise AxisError(f"{self._name}_backward: dims is {dims}; it must be rising axes, or [0] with offsets")
        if offsets is not None:
            offsets = offsets.to(out.device, torch.int64).contiguous()
            self._lengths(offsets, shape[0])
        kept = _kept(shape, dims) if offsets is None else [len(offsets) - 1, *shape[1:]]
        if list(out.shape) != list(shape) or any(list(t.shape) != kept for t in (y, dy) if t is not None):
            raise ConfigError(f"{self._name}_backward: x must have the shape {list(shape)}, and y and dy {kept}")
        inputs = {"x": x, "y": y, "dy": dy}
        sums, last = self._definition.backward
        for name, program in sums.items():
            total = dy.new_empty(kept, dtype=_at_least_float32(dy.dtype))
            inputs[name] = total
            engine.run(program, inputs, total, shape, dims, offsets)
        engine.run(last, inputs, out, shape, dims, offsets)
        return out


class AxisError(ConfigError, IndexError):
    """Also an IndexError, which is what code written for torch's reductions catches."""


def _kept(shape: Sequence[int], dims: Sequence[int]) -> list[int]:
    return [1 if axis in dims else size for axis, size in enumerate(shape)]


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def _differentiable(
    gradient: Functor, given: dict[str, Any], shape: Sequence[int], dims: Sequence[int], offsets: Tensor | None
) -> Tensor:
    """The gradient from torch's own operators, so that it can be differentiated again."""
    inputs = {name: t.to(_at_least_float32(t.dtype)) for name, t in given.items() if t is not None}
    dy = inputs["dy"]
    if offsets is None:
        inputs["n"] = dy.new_full((), math.prod(shape[axis] for axis in dims))
    else:
        lengths = offsets.diff().long()
        owners = torch.repeat_interleave(lengths, output_size=shape[0])
        inputs["n"] = lengths.to(dy.dtype).view(-1, *[1] * (len(shape) - 1))
        inputs = {name: t if name == "x" else t[owners] for name, t in inputs.items()}

    def total(terms: Tensor) -> Tensor:
        if offsets is None:
            return terms.expand(shape).sum(list(dims), keepdim=True)
        return torch.zeros_like(dy).index_add(0, owners, terms.expand(shape))[owners]

    dx: Tensor = gradient.for_elements_of(given["dy"].dtype).evaluate(TorchArithmetic(dy, total), inputs)[0]
    return dx.expand(shape).to(given["dy"].dtype)
