"""Triton kernels that find, add, read and write rows. Each skips the entries whose row is negative.

`pages` holds the address of each page of `PAGE_ROWS` rows. A row has `WIDTH` cells, laid out as in `table.rows`.
The index is open addressing over `keys` and `numbers`, where -1 marks a free slot, so that no id is special.

A lookup's kernels find all those through a `directory`: the addresses of `keys` and `numbers`, the last slot, and the
address of `pages`. So a CUDA graph that holds a lookup stays right when the table has grown.
"""

# mypy: ignore-errors
# Triton reads annotations as its own declarations, so these functions cannot have Python's.

import triton
import triton.language as tl

from oarlock.table import cells as layout

SHOWS = tl.constexpr(layout.SHOWS)
CLICKS = tl.constexpr(layout.CLICKS)
SEEN = tl.constexpr(layout.SEEN)
WEIGHT = tl.constexpr(layout.WEIGHT)


@triton.jit
def tile(TILE: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)


@triton.jit
def cells_of(pages, row, WIDTH: tl.constexpr, PAGE_ROWS: tl.constexpr, TYPE: tl.constexpr):
    """A pointer to each row's first cell."""
    page = tl.load(pages + row // PAGE_ROWS, row >= 0, 0)
    return page.to(tl.pointer_type(TYPE)) + row % PAGE_ROWS * WIDTH


@triton.jit
def _mix(x):
    """`hashing.mix`."""
    x = x.to(tl.uint64)
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _home(id, last_slot):
    return (_mix(id) >> 32).to(tl.int64) & last_slot


@triton.jit
def _first_values(id, column, key, reach):
    """Those of `rows._first_value`, bit for bit."""
    seed = _mix(id ^ key.to(tl.int64))
    bits = (_mix(seed[:, None] + (column + 1).to(tl.uint64) * 0x9E3779B97F4A7C15) >> 40).to(tl.int32)
    return (2 * bits - (2**24 - 1)).to(tl.float32) * 2.0**-24 * reach


@triton.jit(do_not_specialize=["count"])
def find(ids, count, counts, directory, rows, TILE: tl.constexpr):
    """Write each id's row, or -1. An id that occurs no times is not looked for."""
    keys = tl.load(directory).to(tl.pointer_type(tl.int64))
    numbers = tl.load(directory + 1).to(tl.pointer_type(tl.int32))
    last_slot = tl.load(directory + 2)
    i = tile(TILE)
    id = tl.load(ids + i, i < count, 0)
    searching = tl.load(counts + i, i < count, 0) > 0
    slot = _home(id, last_slot)
    row = tl.full((TILE,), -1, tl.int64)
    while tl.max(searching.to(tl.int32)) > 0:
        number = tl.load(numbers + slot, searching, -1)
        found = (number >= 0) & (tl.load(keys + slot, searching, 0) == id)
        row = tl.where(found, number.to(tl.int64), row)
        searching = (number >= 0) & ~found
        slot = (slot + 1) & last_slot
    tl.store(rows + i, row, i < count)


@triton.jit(do_not_specialize=["count", "last_slot"])
def place(ids, count, rows, keys, numbers, last_slot, TILE: tl.constexpr):
    """Enter ids in the index. They are distinct and new, so taking a slot needs no comparison of keys."""
    i = tile(TILE)
    id = tl.load(ids + i, i < count, 0)
    row = tl.load(rows + i, i < count, -1).to(tl.int32)
    searching = row >= 0
    # Idle lanes make their exchanges too, and would queue up if they all had one slot.
    slot = tl.where(searching, _home(id, last_slot), i & last_slot)
    while tl.max(searching.to(tl.int32)) > 0:
        # The exchange takes no mask, so the lanes that are done expect a value that no slot has.
        before = tl.atomic_cas(numbers + slot, tl.where(searching, -1, -2), row, sem="relaxed")
        searching = searching & (before != -1)
        slot = tl.where(searching, (slot + 1) & last_slot, slot)
    tl.store(keys + slot, id, row >= 0)


@triton.jit(do_not_specialize=["count", "key", "step"])
def start(
    ids,
    count,
    rows,
    pages,
    key,
    reach,
    shows,
    step,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Fill new rows: the id, the counts, the first values, and zeros for the optimizer."""
    i = tile(TILE)
    id = tl.load(ids + i, i < count, 0)
    row = tl.load(rows + i, i < count, -1)
    cells = cells_of(pages, row, WIDTH, PAGE_ROWS, tl.int32)
    for first in range(0, WIDTH, COLUMNS):
        cell = first + tl.arange(0, COLUMNS)[None, :]
        is_weight = (cell >= WEIGHT) & (cell < WEIGHT + DIM)
        floats = tl.where(is_weight, _first_values(id, cell - WEIGHT, key, reach), tl.where(cell == SHOWS, shows, 0.0))
        words = tl.where(cell == SEEN, step.to(tl.int32), floats.to(tl.int32, bitcast=True))
        words = tl.where(cell == 0, id.to(tl.int32)[:, None], words)
        words = tl.where(cell == 1, (id >> 32).to(tl.int32)[:, None], words)
        tl.store(cells[:, None] + cell, words, (row >= 0)[:, None] & (cell < WIDTH))


@triton.jit(do_not_specialize=["count", "key"])
def pull(
    ids,
    count,
    counts,
    rows,
    directory,
    prefetched,
    key,
    reach,
    out,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write the weights of the ids that occur. One with no row has its first values, which `reach` may make zeros.

    `prefetched` is the directory of a `HostRowPrefetcher`.
    """
    pages = tl.load(directory + 3).to(tl.pointer_type(tl.int64))
    lines = tl.load(prefetched).to(tl.pointer_type(tl.int32))
    copies = tl.load(prefetched + 2).to(tl.pointer_type(tl.float32))
    i = tile(TILE)
    id = tl.load(ids + i, i < count, 0)
    occurs = tl.load(counts + i, i < count, 0) > 0
    row = tl.load(rows + i, i < count, -1)
    weights = cells_of(pages, row, WIDTH, PAGE_ROWS, tl.float32)[:, None] + WEIGHT
    line = tl.load(lines + row, (row >= 0) & (row < tl.load(prefetched + 1)), -1).to(tl.int64)[:, None]
    for first in range(0, DIM, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        copied = tl.load(copies + line * DIM + column, (line >= 0) & (column < DIM), 0.0)
        stored = tl.load(weights + column, (row >= 0)[:, None] & (line < 0) & (column < DIM), copied)
        values = tl.where((row >= 0)[:, None], stored, _first_values(id, column, key, reach) + 0.0)
        tl.store(out + i[:, None] * DIM + column, values, occurs[:, None] & (column < DIM))


@triton.jit(do_not_specialize=["count", "first_cell", "length"])
def copy(
    rows,
    count,
    pages,
    first_cell,
    length,
    words,
    WRITING: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Copy `length` cells of each row to the matrix `words`, or from it."""
    i = tile(TILE)
    row = tl.load(rows + i, i < count, -1)
    cells = cells_of(pages, row, WIDTH, PAGE_ROWS, tl.int32)[:, None] + first_cell
    first = 0
    while first < length:
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = (row >= 0)[:, None] & (column < length)
        outside = words + i[:, None] * length + column
        if WRITING:
            tl.store(cells + column, tl.load(outside, inside), inside)
        else:
            tl.store(outside, tl.load(cells + column, inside), inside)
        first += COLUMNS


@triton.jit(do_not_specialize=["count", "step"])
def tally(rows, count, pages, shows, clicks, step, WIDTH: tl.constexpr, PAGE_ROWS: tl.constexpr, TILE: tl.constexpr):
    i = tile(TILE)
    row = tl.load(rows + i, i < count, -1)
    real = row >= 0
    floats = cells_of(pages, row, WIDTH, PAGE_ROWS, tl.float32)
    tl.store(cells_of(pages, row, WIDTH, PAGE_ROWS, tl.int32) + SEEN, step.to(tl.int32), real)
    tl.store(floats + SHOWS, tl.load(floats + SHOWS, real) + tl.load(shows + i, real).to(tl.float32), real)
    if clicks is not None:
        tl.store(floats + CLICKS, tl.load(floats + CLICKS, real) + tl.load(clicks + i, real), real)
