"""The scrambling of ids. Stored tables and first values depend on it, so it can never change.

An id's hash has two independent halves. The top one places it in an index and orders it in a stored
table. The bottom one picks its shard. All arithmetic stays unsigned: Numba turns a mix of signs into floats.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from oarlock.kernels.jit import helper, intrinsic, jit

Ids = NDArray[np.uint64]
Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Words = NDArray[np.uint32]

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
LOW = np.uint64(0xFFFFFFFF)
HALF = np.uint64(32)
ONE = np.uint64(1)
# Hashes fall into this many buckets by their top half. A range of buckets names a piece of a table.
BUCKETS = 1 << 32


@helper
def mix(x: Any) -> Any:
    """SplitMix64's finaliser. It is one to one, so ids never share a hash."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@helper
def scale(half: Any, count: int) -> Any:
    """Map 32 bits onto `range(count)`, keeping their order."""
    return np.int64((np.uint64(half) * np.uint64(count)) >> HALF)


@intrinsic
def prefetch(_: Any, array: Any, element: Any) -> Any:
    """Start loading an element of a contiguous array, counted flat. Harmless out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])

    return types.void(array, types.int64), generate


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only view. Arrays off the wire are read-only, and Numba would compile a kernel once for each kind."""
    if not (flags := array.flags).writeable and flags.c_contiguous:
        return array
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@jit
def by_shard(ids: Ids, shards: int) -> tuple[Ints, Ints]:
    """Return an order that groups `ids` by shard, keeping their order within each, and the groups' bounds."""
    home = np.empty(len(ids), np.int64)
    bounds = np.zeros(shards + 2, np.int64)
    for i in range(len(ids)):
        home[i] = scale(mix(ids[i]) & LOW, shards)
        bounds[home[i] + 2] += 1
    for shard in range(shards):
        bounds[shard + 2] += bounds[shard + 1]
    order = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        order[bounds[home[i] + 1]] = i
        bounds[home[i] + 1] += 1
    return order, bounds[: shards + 1]


@jit
def shard_bounds(ids: Ids, shards: int) -> Ints:
    """The bounds of the shards' groups if `ids` are already grouped by shard, and otherwise no bounds at all."""
    bounds = np.full(shards + 1, len(ids))
    bounds[0] = 0
    reached = 0
    for i in range(len(ids)):
        home = scale(mix(ids[i]) & LOW, shards)
        if home < reached:
            return bounds[:0]
        while reached < home:
            reached += 1
            bounds[reached] = i
    return bounds


@jit
def distinct(ids: Ids) -> tuple[Ids, Ints, Ints]:
    """Return the distinct ids in order of appearance, where each of `ids` is among them, and their counts."""
    capacity = 16
    while capacity < 2 * len(ids):
        capacity *= 2
    entries = np.zeros(capacity, np.uint32)  # An id's place plus one.
    unique = np.empty(len(ids), np.uint64)
    inverse = np.empty(len(ids), np.int64)
    counts = np.zeros(len(ids), np.int64)
    found = np.uint64(0)
    for i in range(len(ids)):
        # Whether an id is new cannot be predicted, so nothing branches on it: a free entry leads to this copy.
        wanted = ids[i]
        unique[found] = wanted
        slot = mix(wanted) >> HALF
        while True:
            slot &= np.uint64(capacity - 1)
            place = min(np.uint64(entries[slot]) - ONE, found)
            if unique[place] == wanted:
                break
            slot += ONE
        entries[slot] = place + ONE
        found += np.uint64(place == found)
        inverse[i] = place
        counts[place] += 1
    return unique[:found], inverse, counts[:found]


@jit
def places_in(known: Ids, ids: Ids) -> Ints:
    """Where each of `ids` is among the distinct ids `known`, or -1."""
    places = np.full(len(ids), -1)
    bits = 4
    while 1 << bits < 4 * len(known):
        bits += 1
    entries = np.zeros(1 << bits, np.uint32)  # An id's place plus one.
    shift = np.uint64(64 - bits)
    last = np.uint64(len(entries) - 1)
    for place in range(len(known)):
        slot = mix(known[place]) >> shift
        while entries[slot]:
            slot = (slot + ONE) & last
        entries[slot] = place + 1
    for i in range(len(ids) if len(known) else 0):
        slot = mix(ids[i]) >> shift
        while True:
            # As in `distinct`, only a collision branches.
            entry = np.uint64(entries[slot])
            if min(entry, known[max(entry, ONE) - ONE] ^ ids[i]) == 0:
                break
            slot = (slot + ONE) & last
        places[i] = np.int64(entry) - 1
    return places


def hash_order(ids: Ids) -> Ints:
    """The order of a stored table. The stable sort is the quick one for ids that are nearly in order."""
    return np.argsort(mix(ids), kind="stable")
