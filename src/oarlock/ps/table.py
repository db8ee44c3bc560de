"""A whole table, as a worker sees it: a set of shards behind one interface."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.ps.client import Client, Replies
from oarlock.rpc.wire import Message
from oarlock.table import columns, eviction
from oarlock.table.columns import Columns
from oarlock.table.hashing import BUCKETS, Ids, Ints, by_shard, frozen, hash_order
from oarlock.table.shard import Missing
from oarlock.table.spec import TableSpec

# Tables move in pieces of about this size, which bounds the memory that a save or a load takes.
PIECE_BYTES = 16 << 20
# Eviction goes this far below `max_rows`, so that its scan of the table is paid for by many steps.
_LOW_WATER = 0.9
_MIN_WAITING = 1 << 18


class Sizes(NamedTuple):
    rows: int
    waiting: int
    step: int


class Table:
    """Methods that change the table are for one worker to call; `SparseEmbedding` arranges that."""

    def __init__(self, client: Client, spec: TableSpec, key: str | None = None) -> None:
        """`key` tells apart tables of one name in different models. It has no effect on their contents."""
        self.client, self.spec = client, spec
        self.key = key or spec.name
        # Steps that this worker has pushed, counted on from the table's own when it was last loaded.
        self.step = 0
        self._ask("declare", spec=spec.to_json())
        client.drop_with(self, self.key)

    def pull(self, ids: Ids, missing: Missing, *, with_state: bool = False) -> Callable[[], Columns]:
        """Start to fetch these ids' "weight", and their "state" if asked. The result waits for them.

        With their state, the arrays are the caller's to write to.
        """
        pieces, order = self._split({"ids": ids})
        replies = self._send("pull", pieces, missing=missing, with_state=with_state)

        def wait() -> Columns:
            found = [reply.arrays for reply in replies()] or [self.empty(("weight", "state"))]
            if order is None:
                return (
                    {name: np.require(each, None, "W") for name, each in found[0].items()} if with_state else found[0]
                )
            result = {name: np.empty((len(ids), array.shape[1]), np.float32) for name, array in found[0].items()}
            for name, array in result.items():
                array[order] = np.concatenate([piece[name] for piece in found])
            return result

        return wait

    def read(self, ids: Ids, names: Sequence[str]) -> Callable[[], dict[str, NDArray[Any]]]:
        """Start to fetch the columns of those ids that have a row, in no fixed order."""
        replies = self._send("read", self._split({"ids": ids})[0], columns=list(names))
        return lambda: columns.concatenate([reply.arrays for reply in replies()] or [self.empty(names)])

    def write(self, rows: Columns) -> None:
        count = self._rows_per_piece(list(rows))
        for start in range(0, len(rows["ids"]), count):
            piece = {name: array[start : start + count] for name, array in rows.items()}
            self._send("write", self._split(piece)[0])()

    def sizes(self) -> Sizes:
        return self.sizes_in(self._ask("sizes"))

    def sizes_in(self, replies: Iterable[Message]) -> Sizes:
        rows, waiting, steps = zip(*(reply.fields["sizes"][self.key] for reply in replies), strict=True)
        return Sizes(sum(rows), sum(waiting), max(steps))

    def export(self, names: Sequence[str]) -> Iterator[dict[str, NDArray[Any]]]:
        """The table in hash order, in pieces that depend on its contents and not on its shards."""
        sizes = self.sizes()
        total = sizes.waiting if "marks" in names else sizes.rows
        pieces = -(-total // self._rows_per_piece(names))

        def request(piece: int) -> Replies:
            start, stop = piece * BUCKETS // pieces, (piece + 1) * BUCKETS // pieces
            fields = {"table": self.key, "start": start, "stop": stop, "columns": list(names)}
            return self.client.send("export", [Message(fields)] * len(self.client))

        for piece in range(pieces):
            rows = columns.concatenate([reply.arrays for reply in request(piece)()])
            yield rows if len(self.client) == 1 else columns.take(rows, hash_order(rows["ids"]))

    def reset(self, sizes: Sizes) -> None:
        """Empty the table, ready for this many rows."""
        shards = len(self.client)
        self._ask("reset", rows=sizes.rows // shards, waiting=sizes.waiting // shards, step=sizes.step)

    def shrink(self, decay: float, min_score: float, max_idle: int | None) -> int:
        replies = self._ask("shrink", decay=decay, min_score=min_score, max_idle=max_idle)
        return sum(reply.fields["dropped"] for reply in replies)

    def bound(self, sizes: Sizes) -> None:
        """Enforce `max_rows`, given the table's sizes. Safe for several workers to do at once."""
        if (limit := self.spec.max_rows) is None:
            return
        if sizes.rows > limit:
            idle = np.sum([reply.arrays["counts"] for reply in self._ask("idle_lengths", now=sizes.step)], 0)
            keep = max(int(limit * _LOW_WATER), 1)
            cutoff = eviction.find_cutoff(keep, sizes.step, eviction.half_life(idle), self._histogram)
            self._ask("evict", **cutoff._asdict())
        if sizes.waiting > max(4 * limit, _MIN_WAITING):
            self._ask("sweep")

    def empty(self, names: Iterable[str]) -> dict[str, NDArray[Any]]:
        layout = columns.layout(self.spec)
        return {name: np.empty((0, *layout[name][1]), layout[name][0]) for name in names}

    def _histogram(self, cutoff: eviction.Cutoff) -> Ints:
        counts = np.zeros(eviction.BASE, np.int64)
        for reply in self._ask("histogram", **cutoff._asdict()):
            counts[reply.arrays["digits"]] += reply.arrays["counts"]
        return counts

    def _rows_per_piece(self, names: Sequence[str]) -> int:
        row_bytes = sum(array.itemsize * int(np.prod(array.shape[1:])) for array in self.empty(names).values())
        return max(PIECE_BYTES // row_bytes, 1)

    def _split(self, rows: Columns) -> tuple[list[Columns], Ints | None]:
        """Each shard's share of `rows`, and the order that they were put in, if it changed."""
        if len(self.client) == 1:
            return [rows], None
        order, bounds = by_shard(frozen(rows["ids"]), len(self.client))
        return [columns.take(rows, share) for share in np.split(order, bounds[1:-1])], order

    def _send(self, method: str, pieces: Sequence[Columns], **fields: object) -> Replies:
        fields["table"] = self.key
        return self.client.send(method, [Message(fields, piece) if len(piece["ids"]) else None for piece in pieces])

    def _ask(self, method: str, **fields: object) -> list[Message]:
        return self.client.ask_all(method, {"table": self.key, **fields})


class Step(NamedTuple):
    """What one worker has for one table at the end of a step."""

    table: Table
    update: Columns
    lr: float


def push(client: Client, steps: Sequence[Step], covered: int = 1, scale: float | None = 1.0) -> Replies:
    """Send a step for all tables as one message to every shard. The replies give their sizes.

    In lockstep, a `scale` of None has the shards sum the step and hold it until a push brings its scale.
    """
    fields = {
        "tables": [{"table": step.table.key, "step": step.table.step, "lr": step.lr} for step in steps],
        "scale": scale,
    }
    arrays: list[dict[str, NDArray[Any]]] = [{} for _ in range(len(client))]
    for index, step in enumerate(steps):
        for shard, piece in zip(arrays, step.table._split(step.update)[0], strict=True):
            shard.update({f"{index}/{name}": array for name, array in piece.items()})
    return client.send("push", [Message(fields, shard) for shard in arrays], covered)
