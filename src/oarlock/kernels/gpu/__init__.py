"""The GPU back end: chooses tiles for the Triton kernels. It uses no atomics, so results repeat bit for bit."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton

from oarlock.kernels.engine import Launch
from oarlock.kernels.functors import Functor
from oarlock.kernels.gpu import kernels, source
from oarlock.kernels.gpu.launching import Repeated
from oarlock.kernels.programs import Axis, Program, Space, state_names, volume

_TILE = 1024  # Elements that a program holds at once.
_PROGRAMS = 2048  # Enough to fill a large GPU.
_BATCH = 32  # Tiles that are added up in a row. No part is given fewer.


def prepare(program: Program, dtypes: tuple[torch.dtype, ...], space: Space) -> Launch:
    return _prepare(program, program.arithmetic_dtype(dtypes), space, splits=not space.segments)


def _prepare(program: Program, dtype: torch.dtype, space: Space, *, splits: bool) -> Launch:
    column_count = volume(space.kept)
    step_count = volume(space.reduced)
    columns, steps = _tiling(space)
    tiles = -(-column_count // columns)
    parts = max(1, min(_PROGRAMS // tiles, step_count // (steps * _BATCH))) if splits else 1
    share = -(-step_count // (parts * steps)) * steps
    programs = tiles * (space.segments.size if space.segments else parts)
    segment_strides = space.segments.strides if space.segments else (0,) * len(space.kept[0].strides)
    geometry = (*_unzip(space.kept), *_unzip(space.reduced), segment_strides, column_count, step_count, share)
    constants = _functors(program, dtype) | {"COLUMNS": columns, "STEPS": steps, "BATCH": _BATCH}
    kernel = Repeated(kernels.apply if program.fold is None else kernels.fold, programs, constants)
    if parts > 1 and program.fold is not None:
        gather = _prepare(_gathering(program), dtype, _of_parts(space, program, parts), splits=False)

    def launch(tensors: Sequence[torch.Tensor], offsets: torch.Tensor | None, n: int) -> None:
        out = tensors[-1]
        arguments = (tuple(tensors), *geometry, n, offsets)
        pointers = tensors if offsets is None else [*tensors, offsets]
        form = (out.device, n, *[tensor.data_ptr() % 16 for tensor in pointers])
        with torch.cuda.device_of(out):
            if program.fold is None:
                kernel(form, *arguments)
            elif parts == 1:
                kernel(form, *arguments, None)
            else:
                partials = tuple(out.new_empty(parts * column_count, dtype=dtype) for _ in range(program.state_size))
                kernel(form, *arguments, partials)
                gather([*partials, out], None, n)

    return launch


def _tiling(space: Space) -> tuple[int, int]:
    """A tile's columns and steps. It is long in whichever direction is dense in memory, so that loads coalesce."""
    step_count = volume(space.reduced) // (space.segments.size if space.segments else 1)
    columns = triton.next_power_of_2(max(volume(space.kept), 1))
    steps = triton.next_power_of_2(max(step_count, 1))
    if columns == 1 or (steps > 1 and max(space.reduced[0].strides) < max(space.kept[0].strides)):  # The inner plan.
        steps = min(steps, _TILE)
        return min(columns, _TILE // steps), steps
    columns = min(columns, _TILE // min(steps, 8))
    return columns, min(steps, _TILE // columns)


def _unzip(axes: Sequence[Axis]) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """The axes' sizes, and each tensor's strides along them."""
    return tuple(axis.size for axis in axes), tuple(zip(*(axis.strides for axis in axes), strict=True))


@functools.cache
def _functors(program: Program, dtype: torch.dtype) -> dict[str, Any]:
    functors = {
        "DTYPE": getattr(triton.language, str(dtype).removeprefix("torch.")),
        "TRANSFORM": source.function(program.transform, dtype, values=list(program.operands), n="n"),
    }
    if program.fold is not None:
        a = state_names("a", program.state_size)
        b = state_names("b", program.state_size)
        functors["COMBINE"] = source.function(program.fold.combine, dtype, a=a, b=b)
        functors["IDENTITY"] = source.function(program.fold.identity, dtype)
        functors["FINISH"] = source.function(program.fold.finish, dtype, a=a, n="n")
    return functors


@functools.cache
def _gathering(program: Program) -> Program:
    """The second launch of a fold in parts: it combines their states and finishes."""
    return Program(Functor.reading(state_names("part", program.state_size)), program.fold)


def _of_parts(space: Space, program: Program, parts: int) -> Space:
    """The space of that second launch, whose operands are the partial states, laid out as `[part, column]`."""
    kept = [
        Axis(axis.size, (*[volume(space.kept[:index])] * program.state_size, axis.strides[-1]))
        for index, axis in enumerate(space.kept)
    ]
    return Space(tuple(kept), (Axis(parts, (*[volume(space.kept)] * program.state_size, 0)),))
