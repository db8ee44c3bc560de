"""Tables whose shards are on servers, or in workers on other hosts."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.table import columns, eviction, precision
from oarlock.table.api import Pulled, Step, Table, Update, ids_to_array
from oarlock.table.columns import Columns
from oarlock.table.hashing import Ids, Ints
from oarlock.table.remote.client import Client
from oarlock.table.remote.link import Replies
from oarlock.table.shard import Missing, Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.sharded import ShardedTable, as_asked
from oarlock.transport.wire import Message


class RemoteGroup:
    """Besides tables, the shards' hosts can hold dense vectors, for the async modes."""

    private = False
    remote = True

    def __init__(self, client: Client) -> None:
        self.client = client
        self.workers = client.workers
        self.shards = len(client)
        self.lockstep = client.lockstep
        self._offered: dict[str, Update] = {}

    def create(self, spec: TableSpec, key: str | None = None) -> "RemoteTable":
        return RemoteTable(self, spec, key)

    def offer(self, updates: Mapping[Table, Update]) -> None:
        if self.client.team is None:
            return
        self._offered = {table.key: update for table, update in updates.items()}
        shares = [cast(RemoteTable, table).split(update.columns()) for table, update in updates.items()]
        self.client.team.offer(list(self._offered), list(zip(*shares, strict=True)))

    def apply(
        self, steps: Sequence[Step], *, scale: float = 1.0, covered: int = 1
    ) -> Callable[[], Mapping[str, Sizes]]:
        replies = self._push(steps, scale, covered)
        return lambda: _sizes(replies())

    def stage(self, steps: Sequence[Step]) -> float:
        with self.client.together():
            self._push(steps, None, 1)
            replies = self.client.send("squares", [Message()] * len(self.client))
        return float(sum(reply.fields["squares"] for reply in replies()))

    def together(self, *, background: bool = False) -> contextlib.AbstractContextManager[None]:
        return self.client.together()

    def finish_step(self) -> None:
        self.client.finish_step()

    def set_paused(self, paused: bool) -> None:
        """Say that this worker takes no steps for now, so that none waits for it, or that all start again."""
        self.client.send("pace", [Message({"paused": paused}), *[None] * (len(self.client) - 1)])

    def set_dense(self, key: str, value: torch.Tensor) -> None:
        self._send_dense(key, "value", value)()

    def add_dense(self, key: str, difference: torch.Tensor) -> Callable[[], torch.Tensor | None]:
        """Start to add to a vector. The result waits for its new value, which is None if it has no elements."""
        return self._send_dense(key, "difference", difference)

    def drop_with(self, owner: object, key: str) -> Callable[[], object]:
        """Let go of a table or a dense vector when `owner` is collected, or when the result is called."""
        finalizer = weakref.finalize(owner, self.client.dropped.put, key)
        finalizer.atexit = False
        return finalizer

    def _push(self, steps: Sequence[Step], scale: float | None, covered: int) -> Replies:
        """One message to every shard, for all tables. Without a scale, the shards sum the step and hold it."""
        parts: list[list[Message]] = [[] for _ in range(len(self.client))]
        for table, update, lr in steps:
            about = {"table": table.key, "step": table.step, "lr": lr}
            shares: Sequence[Columns] = [{}] * self.shards  # A part without arrays stands for what was offered.
            if not _is_same(update, self._offered.pop(table.key, None)):
                shares = cast(RemoteTable, table).split(update.columns())
            for shard, share in zip(parts, shares, strict=True):
                shard.append(Message(about, share))
        return self.client.send("push", [Message({"scale": scale, "steps": covered}, {}, shard) for shard in parts])

    def _send_dense(self, key: str, kind: str, vector: torch.Tensor) -> Callable[[], torch.Tensor | None]:
        pieces = vector.tensor_split(len(self.client))
        requests = [Message({"name": key}, {kind: piece.numpy()}) if len(piece) else None for piece in pieces]
        replies = self.client.send("dense", requests)

        def wait() -> torch.Tensor | None:
            pieces = [reply.arrays for reply in replies()]
            if not pieces:
                return None
            # A shard in this process answers with its own array, which is read-only.
            return torch.from_numpy(np.require(columns.concatenate(pieces)["value"], requirements="W"))

        return wait


class RemoteTable(ShardedTable):
    def __init__(self, group: RemoteGroup, spec: TableSpec, key: str | None) -> None:
        super().__init__(spec, key, len(group.client))
        self.group = group
        self._client = group.client
        self._ask("declare", spec=spec.to_message())
        self._let_go = group.drop_with(self, self.key)

    def pull(self, ids: torch.Tensor, missing: Missing, *, with_state: bool = False) -> Callable[[], Pulled]:
        wanted = ids_to_array(ids)
        order, spans = self._spans(wanted)
        grouped = wanted if order is None else wanted.take(order)
        replies = self._send("pull", [{"ids": grouped[span]} for span in spans], missing=missing, with_state=with_state)

        def wait() -> Pulled:
            shapes = {
                "weight": (len(wanted), self.spec.dim),
                "state": (len(wanted), self.spec.state_width * with_state),
            }
            pieces = [reply.arrays for reply in replies()]
            rows = precision.widened(self.spec.dtype, columns.concatenate(pieces or [columns.empty(self.spec, shapes)]))
            # Kernels check no bounds, so a reply of another size must fail here.
            return as_asked(rows["weight"].reshape(shapes["weight"]), rows["state"].reshape(shapes["state"]), order)

        return wait

    def read_ahead(self, ids: torch.Tensor) -> None:
        self._send("read_ahead", self.split({"ids": ids_to_array(ids)}))

    def read(self, ids: Ids, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        replies = self._send("read", self.split({"ids": ids}), columns=list(names))()
        return columns.concatenate([reply.arrays for reply in replies] or [columns.empty(self.spec, names)])

    def sizes(self) -> Sizes:
        return _sizes(self._ask("sizes"))[self.key]

    def shard_rows(self) -> list[int]:
        return self._client.rows(self.key)

    def shrink(self, decay: float, min_score: float, max_idle: int | None) -> int:
        replies = self._ask("shrink", decay=decay, min_score=min_score, max_idle=max_idle)
        return sum(reply.fields["dropped"] for reply in replies)

    def drop(self) -> None:
        self._let_go()

    def _export(self, start: int, stop: int, names: Sequence[str]) -> Sequence[Columns]:
        return [reply.arrays for reply in self._ask("export", start=start, stop=stop, columns=list(names))]

    def _write(self, shares: Sequence[Columns]) -> None:
        self._send("write", shares)()

    def _reset(self, sizes: Sizes) -> None:
        self._ask("reset", **sizes._asdict())

    def _idle_lengths(self, now: int) -> Ints:
        return cast(Ints, np.sum([reply.arrays["counts"] for reply in self._ask("idle_lengths", now=now)], 0))

    def _histogram(self, cutoff: eviction.Cutoff) -> Ints:
        counts = np.zeros(eviction.BASE, np.int64)
        for reply in self._ask("histogram", **cutoff._asdict()):
            counts[reply.arrays["digits"]] += reply.arrays["counts"]
        return counts

    def _evict(self, cutoff: eviction.Cutoff) -> None:
        self._ask("evict", **cutoff._asdict())

    def _sweep(self) -> None:
        self._ask("sweep")

    def _send(self, method: str, shares: Sequence[Columns], **fields: object) -> Replies:
        """Ask the shards that have a share."""
        fields["table"] = self.key
        return self._client.send(method, [Message(fields, share) if len(share["ids"]) else None for share in shares])

    def _ask(self, method: str, **fields: object) -> Sequence[Message]:
        return self._client.ask_all(method, {"table": self.key, **fields})


def _is_same(update: Update, offered: Update | None) -> bool:
    """Whatever reads or changes a worker's part of a gradient first gathers the whole, into new memory."""
    return offered is not None and _places(update) == _places(offered)


def _places(update: Update) -> list[tuple[int, torch.Size]]:
    return [(tensor.data_ptr(), tensor.shape) for tensor in update if tensor is not None]


def _sizes(replies: Iterable[Message]) -> dict[str, Sizes]:
    """The sizes of every table that all the shards still hold."""
    first, *others = (reply.fields["sizes"] for reply in replies)
    keys = [key for key in first if all(key in shard for shard in others)]
    return {key: Sizes.total(Sizes(*shard[key]) for shard in (first, *others)) for key in keys}
