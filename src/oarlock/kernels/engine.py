"""Runs a program on tensors: lines up their axes, and hands over to their device's back end."""

import contextlib
import functools
import gc
import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import torch

from oarlock.errors import ConfigError
from oarlock.kernels.programs import Axis, Program, Space, merge

# Takes the operands and then the output, the offsets of segments, and the count `n` if there are no segments.
Launch = Callable[[Sequence[torch.Tensor], torch.Tensor | None, int], None]
# A tensor's dtype, shape and strides.
Layout = tuple[torch.dtype, Sequence[int], Sequence[int]]

BACK_ENDS = {"cpu": "oarlock.kernels.cpu", "cuda": "oarlock.kernels.gpu"}


def run(
    program: Program,
    inputs: Mapping[str, torch.Tensor | None],
    out: torch.Tensor,
    shape: Sequence[int],
    dims: Sequence[int],
    offsets: torch.Tensor | None = None,
) -> None:
    """Fill `out`. Every tensor broadcasts to `shape`, and `dims` are the axes that make up a slice.

    With `offsets`, `dims` is (0,). Then a fold's output and the `per_slice` operands have a row for each
    segment, and every other tensor has one for each index of that axis.
    """
    tensors = cast(list[torch.Tensor], [*(inputs[name] for name in program.operands), out])
    layouts = tuple((tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors)
    segments = None if offsets is None else len(offsets) - 1
    launch = prepare(out.device.type, program, layouts, tuple(shape), tuple(dims), segments)
    launch(tensors, offsets, math.prod([shape[dim] for dim in dims]))


@functools.lru_cache(maxsize=4096)
def prepare(
    device: str,
    program: Program,
    layouts: Sequence[Layout],
    shape: Sequence[int],
    dims: Sequence[int],
    segments: int | None = None,
) -> Launch:
    """The part of `run` that depends only on the tensors' dtypes, shapes and strides."""
    _, out_shape, _ = layouts[-1]
    if 0 in out_shape:
        return lambda *_: None
    space = _space(program, layouts, shape, dims, segments)
    dtypes = tuple(dtype for dtype, _, _ in layouts)
    program = program.for_elements_of(min(dtypes, key=lambda dtype: dtype.itemsize))
    try:
        with _no_collection():
            back_end = importlib.import_module(BACK_ENDS[device])
            return cast(Launch, back_end.prepare(program, dtypes, space))
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ConfigError("kernels on CUDA tensors need Triton: pip install 'oarlock[gpu]'") from error


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Importing Numba sets off full collections of all torch's objects, which were a third of a cached first call."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _space(
    program: Program, layouts: Sequence[Layout], shape: Sequence[int], dims: Sequence[int], segments: int | None
) -> Space:
    broadcast = [
        [0] * (len(shape) - len(sizes)) + [0 if size == 1 else step for size, step in zip(sizes, steps, strict=True)]
        for _, sizes, steps in layouts
    ]
    axes = [Axis(size, strides) for size, strides in zip(shape, zip(*broadcast, strict=True), strict=True)]
    # The tensor whose order in memory matters most: the first that is at least as large as any other.
    lead = max(range(len(layouts)), key=lambda index: math.prod(layouts[index][1]))
    ordered = functools.partial(merge, lead=lead, tensors=len(layouts))
    if segments is not None:
        # A tensor's first axis runs either over rows or over segments, and its stride along the other is 0.
        by_row = [*(name not in program.per_slice for name in program.operands), program.fold is None]
        rows = tuple(stride if has_rows else 0 for stride, has_rows in zip(axes[0].strides, by_row, strict=True))
        others = tuple(stride - row for stride, row in zip(axes[0].strides, rows, strict=True))
        return Space(ordered(axes[1:]), (Axis(shape[0], rows),), Axis(segments, others))
    return Space(ordered([axis for dim, axis in enumerate(axes) if dim not in dims]), ordered([axes[d] for d in dims]))
