"""The CPU back end: chooses a plan for the driver from shapes and strides, and never from the thread count."""

import ctypes
import mmap
from collections.abc import Sequence

import torch

from oarlock.kernels.cpu import driver, leaves, threads
from oarlock.kernels.cpu.memory import LANES
from oarlock.kernels.engine import Launch
from oarlock.kernels.programs import Axis, Program, Space, volume

_GRAIN = 1 << 15  # Elements that are worth waking a thread for.
_TASKS = 64  # Enough for the threads of a large host.
_TILE_STATE = 16 << 10  # Bytes, so that a tile's states stay in the first cache.
_RUN = 4096  # Elements that a leaf reads in a row.
_ROWS = 8  # Rows that are read side by side, if each is long. The prefetcher cannot follow many more.
_LARGE = 4 << 20  # Bytes of output that are worth huge pages.

_libc = ctypes.CDLL(None)


def prepare(program: Program, dtypes: tuple[torch.dtype, ...], space: Space) -> Launch:
    action, columns, steps, kept, reduced = _choose(program, space)
    state_bytes = program.state_size * program.arithmetic_dtype(dtypes).itemsize
    tile, block = _tiling(action, columns, steps, state_bytes)
    tiles = volume(kept) * -(-columns.size // tile)
    elements = volume([*space.kept, *space.reduced])
    blocks = -(-steps.size // block) * volume(reduced)
    # Few tiles are split into parts. Each part costs a copy of the tile's states, so it has to cover many steps.
    most = min(blocks, elements // tiles // _GRAIN, volume([steps, *reduced]) // 256 if program.fold else blocks)
    parts = 1 if space.segments else max(1, min(_TASKS // tiles, most))
    tile_bytes = -(-tile // LANES) * LANES * state_bytes

    def in_bytes(axis: Axis) -> list[int]:
        return [stride * dtype.itemsize for stride, dtype in zip(axis.strides, dtypes, strict=True)]

    fields = {
        driver.LEAF: leaves.compile_leaf(program, dtypes),
        driver.ACTION: action,
        driver.TENSORS: len(dtypes),
        driver.STATE_BYTES: tile_bytes,
        driver.COLUMNS: columns.size,
        driver.TILE: tile,
        driver.TILES: tiles,
        driver.STEPS: steps.size,
        driver.BLOCK: block,
        driver.RUNS: volume(reduced),
        driver.PARTS: parts,
        driver.KEPT_AXES: len(kept),
        driver.REDUCED_AXES: len(reduced),
    }
    words = [fields.get(field, 0) for field in range(driver.ADDRESSES + len(dtypes))]
    words += in_bytes(columns) + in_bytes(steps)
    for axis in (*kept, *reduced):
        words += [axis.size, *in_bytes(axis)]
    template = (ctypes.c_int64 * len(words))(*words)
    drive = driver.compile_driver()
    grain = max(1, _GRAIN * tiles * parts // max(elements, 1))
    gathers = parts > 1 and program.fold is not None
    partials_type = ctypes.c_char * (tiles * parts * tile_bytes if gathers else 0)

    def launch(tensors: Sequence[torch.Tensor], offsets: torch.Tensor | None, n: int) -> None:
        if tensors[-1].nbytes >= _LARGE:
            _ask_for_huge_pages(tensors[-1])
        plan = type(template).from_buffer_copy(template)  # Other threads may be using the same template.
        plan[driver.N] = n
        plan[driver.ADDRESSES : driver.ADDRESSES + len(tensors)] = [tensor.data_ptr() for tensor in tensors]
        if offsets is not None:
            plan[driver.OFFSETS] = offsets.data_ptr()
        if gathers:
            partials = partials_type()
            plan[driver.PARTIALS] = ctypes.addressof(partials)
        threads.run(drive, tiles * parts, grain, plan)
        if gathers:
            plan[driver.GATHERING] = 1
            threads.run(drive, tiles, max(1, _GRAIN // (parts * tile)), plan)

    return launch


def _choose(program: Program, space: Space) -> tuple[int, Axis, Axis, list[Axis], list[Axis]]:
    """The leaf's action, its axes of columns and of steps, and the other kept and reduced axes.

    The inner plan has its lanes along a reduced axis, and the outer along a kept one. The general case is
    whichever of them is cheaper, with the driver walking the axes that are left.
    """
    kept = list(space.kept)
    reduced = list(space.reduced)
    columns = min(kept, key=_cost)
    steps = min(reduced, key=_cost)
    if space.segments is not None:
        steps = steps._replace(size=-(-steps.size // space.segments.size))  # Plan for a typical segment.
    column_cycles = 24 if program.fold else 4  # What the inner plan pays for each column, besides its elements.
    inner = steps.size > 0 and _cost(steps) + column_cycles / steps.size < _cost(columns)
    action = leaves.INNER if inner else leaves.OUTER
    columns = kept.pop(0 if inner else kept.index(columns))
    if space.segments is not None:
        return action, columns, steps, [*kept, space.segments], []
    if program.fold is None and not program.per_slice and not inner and volume(reduced) == 1 and kept:
        reduced = [kept.pop(0)]  # It has no use for slices, so any axis can be the steps.
    steps = reduced.pop(reduced.index(steps) if inner else 0)
    return action, columns, steps, kept, reduced


def _cost(axis: Axis) -> float:
    """Roughly the cycles that an element costs with lanes along `axis`."""
    strided = [stride for stride in axis.strides if stride > 1]
    vector = 4 + sum(16 + min(stride, 64) / 4 for stride in strided)
    whole, rest = divmod(axis.size, LANES)
    partial_vector = vector + 12 if rest else 0
    return (whole * vector + partial_vector) / max(axis.size, 1)


def _tiling(action: int, columns: Axis, steps: Axis, state_bytes: int) -> tuple[int, int]:
    """The columns in a tile, and the steps in a block."""
    if action == leaves.INNER:
        # Columns that lie between each other's elements should find them still in the cache.
        return min(LANES, columns.size), _RUN if max(steps.strides) <= 1 else _RUN // 8
    widest = _RUN // 16 if max(columns.strides) > 1 else _RUN
    tile = min(columns.size, widest, max(1, _TILE_STATE // max(state_bytes, 1) // LANES) * LANES)
    return tile, min(max(_ROWS, _RUN // tile), 64)


def _ask_for_huge_pages(out: torch.Tensor) -> None:
    """Faulting a fresh output in 4 KiB at a time costs several times as much as computing it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -out.data_ptr() % mmap.PAGESIZE
        length = (out.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(out.data_ptr() + skip), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
