"""The two Triton kernels that every operator runs on.

`tensors` is a tuple of pointers. `kept` and `reduced` hold the sizes of axes, the densest first, and
`*_strides[t][a]` is tensor t's stride along axis a. The functors come from `source`. Indices are 64-bit.
"""

# mypy: ignore-errors
# Triton reads annotations as its own declarations, so these functions cannot have Python's.

import triton
import triton.language as tl


@triton.jit
def _offsets(index, sizes, strides):
    """Where the `index`th position of some axes lies in one tensor."""
    offsets = index * 0
    for axis in tl.static_range(len(sizes) - 1):
        offsets += index % sizes[axis] * strides[axis]
        index = index // sizes[axis]
    return offsets + index * strides[len(sizes) - 1]


@triton.jit
def _corners(tensors, columns, kept, kept_strides, segment, segment_strides):
    corners = ()
    for t in tl.static_range(len(tensors)):
        corners += (tensors[t] + segment * segment_strides[t] + _offsets(columns, kept, kept_strides[t]),)
    return corners


@triton.jit
def _load(corners, COUNT: tl.constexpr, steps, reduced, reduced_strides, mask, DTYPE: tl.constexpr):
    values = ()
    for t in tl.static_range(COUNT):
        pointers = corners[t] + _offsets(steps, reduced, reduced_strides[t])
        values += (tl.load(pointers, mask=mask, other=0.0).to(DTYPE),)
    return values


@triton.jit
def _place(column_count, step_count, share, n, bounds, COLUMNS: tl.constexpr):
    """This program's segment, columns, part, range of steps and `n`. The grid has one axis, as only that is long."""
    task = tl.program_id(0).to(tl.int64)
    tiles = (tl.cast(column_count, tl.int64) + COLUMNS - 1) // COLUMNS
    columns = task % tiles * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    row = task // tiles
    if bounds is None:
        segment = row * 0
        part = row
        first = row * share
        end = tl.minimum(first + share, step_count)
        count = tl.cast(n, tl.int64)
    else:
        segment = row
        part = row * 0
        first = tl.load(bounds + row)
        end = tl.load(bounds + row + 1)
        count = end - first
    return segment, columns, part, first, end, count


@triton.jit(do_not_specialize=["n"])
def apply(
    tensors, kept, kept_strides, reduced, reduced_strides, segment_strides, column_count, step_count, share, n, bounds,
    TRANSFORM: tl.constexpr, DTYPE: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    OUT: tl.constexpr = len(tensors) - 1
    segment, columns, _, first, end, count = _place(column_count, step_count, share, n, bounds, COLUMNS)
    corners = _corners(tensors, columns, kept, kept_strides, segment, segment_strides)
    while first < end:
        steps = first + tl.arange(0, STEPS)[None, :]
        mask = (columns < column_count) & (steps < end)
        values = _load(corners, OUT, steps, reduced, reduced_strides, mask, DTYPE)
        result = TRANSFORM(values, count.to(DTYPE), COLUMNS, STEPS)[0]
        tl.store(corners[OUT] + _offsets(steps, reduced, reduced_strides[OUT]), result, mask=mask)
        first += STEPS


@triton.jit
def _collapse(state, COMBINE: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr):
    """Combine neighbours until each column has one state. Unlike `tl.reduce`, this takes a state of any size."""
    for level in tl.static_range(1, 32):
        if STEPS >> level > 0:
            even = ()
            odd = ()
            for i in tl.static_range(len(state)):
                left, right = tl.split(tl.reshape(state[i], (COLUMNS, STEPS >> level, 2)))
                even += (left,)
                odd += (right,)
            state = COMBINE(even, odd, COLUMNS, STEPS >> level)
    return state


@triton.jit(do_not_specialize=["n"])
def fold(
    tensors, kept, kept_strides, reduced, reduced_strides, segment_strides, column_count, step_count, share, n, bounds,
    partials, TRANSFORM: tl.constexpr, COMBINE: tl.constexpr, IDENTITY: tl.constexpr, FINISH: tl.constexpr,
    DTYPE: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr, BATCH: tl.constexpr,
):  # fmt: skip
    """With `partials`, each part of the steps leaves its states there, as `[part, column]`, for a second launch."""
    OUT: tl.constexpr = len(tensors) - 1
    segment, columns, part, first, end, count = _place(column_count, step_count, share, n, bounds, COLUMNS)
    corners = _corners(tensors, columns, kept, kept_strides, segment, segment_strides)
    identity = IDENTITY(COLUMNS, STEPS)
    total = IDENTITY(COLUMNS, STEPS)
    while first < end:
        # Two levels, so that the rounding error of a long sum stays small.
        batch = IDENTITY(COLUMNS, STEPS)
        batch_end = tl.minimum(first + BATCH * STEPS, end)
        while first < batch_end:
            steps = first + tl.arange(0, STEPS)[None, :]
            mask = (columns < column_count) & (steps < end)
            values = _load(corners, OUT, steps, reduced, reduced_strides, mask, DTYPE)
            state = TRANSFORM(values, count.to(DTYPE), COLUMNS, STEPS)
            padded = ()
            for i in tl.static_range(len(state)):
                padded += (tl.where(mask, state[i], identity[i]),)
            batch = COMBINE(batch, padded, COLUMNS, STEPS)
            first += STEPS
        total = COMBINE(total, batch, COLUMNS, STEPS)
    last = _collapse(total, COMBINE, COLUMNS, STEPS)
    if partials is None:
        tl.store(corners[OUT], FINISH(last, count.to(DTYPE), COLUMNS, 1)[0], mask=columns < column_count)
    else:
        for j in tl.static_range(len(last)):
            tl.store(partials[j] + part * column_count + columns, last[j], mask=columns < column_count)
