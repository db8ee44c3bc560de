"""The loops around a leaf, the same for every operator and dtype. They read all they need from one int64 array.

That array, the plan, starts with the fields below and each tensor's address. Then come the strides across
columns and down steps, and the size and strides of each remaining axis: kept ones, segments, reduced ones.

A task is one part of the blocks of one tile. Which blocks combine in which order is fixed by the plan alone.
"""

import functools
from typing import Any

from numba import types

from oarlock.kernels.cpu import pointers
from oarlock.kernels.cpu.leaves import CLEAR, FINISH, MERGE
from oarlock.kernels.cpu.pointers import address_of, call, divide, least, locate, move, pointer_to, skip, stack
from oarlock.kernels.jit import callback

(
    N,  # What functors see as n.
    OFFSETS,  # The address of the segments' offsets, or 0.
    PARTIALS,  # The address of each task's states, if tiles have several parts.
    GATHERING,  # Whether this is the second round, which combines those parts.
    LEAF,
    ACTION,
    TENSORS,
    STATE_BYTES,  # Of one tile. It is 0 for a map.
    COLUMNS,
    TILE,
    TILES,
    STEPS,
    BLOCK,
    RUNS,  # How many times the steps repeat, over the other reduced axes.
    PARTS,
    KEPT_AXES,
    REDUCED_AXES,
    ADDRESSES,
) = range(18)

# States cascade: after 2^FAN_BITS additions one is folded into the level above, so rounding errors stay small.
LEVELS = 5
FAN_BITS = 5


@functools.cache
def compile_driver() -> int:
    """The address of `drive(first task, end task, plan)`."""
    return callback(_drive, types.void(types.int64, types.int64, pointers.POINTER), sources=[pointers])


def _drive(first: int, end: int, plan: Any) -> None:
    leaf = plan[LEAF]
    tensors = plan[TENSORS]
    size = plan[STATE_BYTES]
    parts = plan[PARTS]
    tiles = plan[TILES]
    strides = address_of(plan) + 8 * (ADDRESSES + tensors)
    kept = ADDRESSES + 3 * tensors
    reduced = kept + plan[KEPT_AXES] * (tensors + 1)
    corner = stack(8 * tensors)
    at = stack(8 * tensors)
    states = address_of(stack(LEVELS * size))
    row_tiles = divide(plan[COLUMNS] + plan[TILE] - 1, plan[TILE])
    for task in range(first, end):
        part = divide(task, tiles)
        tile = task - part * tiles
        row = divide(tile, row_tiles)
        column = (tile - row * row_tiles) * plan[TILE]
        width = least(plan[TILE], plan[COLUMNS] - column)
        move(corner, skip(plan, ADDRESSES), skip(plan, ADDRESSES + tensors), column, tensors)
        segment = locate(corner, skip(plan, kept), plan[KEPT_AXES], row, tensors)
        top = 0
        steps = plan[STEPS]
        n = plan[N]
        if plan[OFFSETS] != 0:
            offsets = pointer_to(plan[OFFSETS])
            top = offsets[segment]
            steps = offsets[segment + 1] - top
            n = steps

        total = states if parts == 1 else plan[PARTIALS] + task * size
        if plan[GATHERING] != 0:
            for other in range(1, parts):
                call(leaf, (MERGE, total, total + other * tiles * size, 0, width, 0, 0))
        else:
            run_blocks = divide(steps + plan[BLOCK] - 1, plan[BLOCK])
            blocks = run_blocks * plan[RUNS]
            share = divide(blocks + parts - 1, parts)
            blocks = least(share, blocks - part * share)
            # Level 0 is `total`. Blocks go into the deepest level that this many of them need.
            depth = 0
            if size != 0:
                call(leaf, (CLEAR, total, 0, 0, width, 0, 0))
                while depth + 1 < LEVELS and blocks >> (FAN_BITS * (depth + 1)) > 1:
                    depth += 1
                    call(leaf, (CLEAR, states + depth * size, 0, 0, width, 0, 0))
            deepest = total if depth == 0 else states + depth * size
            for done in range(1, blocks + 1):
                block = part * share + done - 1
                run = divide(block, run_blocks)
                step = (block - run * run_blocks) * plan[BLOCK]
                move(at, corner, skip(plan, ADDRESSES + 2 * tensors), top + step, tensors)
                locate(at, skip(plan, reduced), plan[REDUCED_AXES], run, tensors)
                call(leaf, (plan[ACTION], deepest, address_of(at), strides, width, least(plan[BLOCK], steps - step), n))
                level = depth
                period = 1 << FAN_BITS
                while level > 0 and (done & (period - 1) == 0 or done == blocks):
                    full = states + level * size
                    call(leaf, (MERGE, total if level == 1 else full - size, full, 0, width, 0, 0))
                    call(leaf, (CLEAR, full, 0, 0, width, 0, 0))
                    level = level - 1
                    period = period << FAN_BITS
        if size != 0 and (parts == 1 or plan[GATHERING] != 0):
            call(leaf, (FINISH, total, address_of(corner), strides, width, 0, n))
