"""Tables whose shards are on servers, or in workers on other hosts."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.table import columns, eviction
from oarlock.table.api import Pulled, Step, ids_to_array
from oarlock.table.columns import Columns
from oarlock.table.hashing import Ids, Ints, by_shard, frozen
from oarlock.table.remote.client import Client
from oarlock.table.remote.link import Replies
from oarlock.table.shard import Missing, Sizes
from oarlock.table.sharded import ShardedTable
from oarlock.table.spec import TableSpec
from oarlock.transport.wire import Message


class RemoteGroup:
    """Besides tables, the shards' hosts can hold dense vectors, for the async modes."""

    private = False
    remote = True

    def __init__(self, client: Client) -> None:
        self.client = client
        self.workers = client.workers
        self.lockstep = client.lockstep

    def create(self, spec: TableSpec, key: str | None = None) -> "RemoteTable":
        return RemoteTable(self, spec, key)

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
            for shard, share in zip(parts, cast(RemoteTable, table).split(update.columns()), strict=True):
                shard.append(Message(about, share))
        return self.client.send("push", [Message({"scale": scale, "steps": covered}, {}, shard) for shard in parts])

    def _send_dense(self, key: str, kind: str, vector: torch.Tensor) -> Callable[[], torch.Tensor | None]:
        pieces = vector.tensor_split(len(self.client))
        requests = [Message({"name": key}, {kind: piece.numpy()}) if len(piece) else None for piece in pieces]
        replies = self.client.send("dense", requests)

        def wait() -> torch.Tensor | None:
            values = [reply.arrays["value"] for reply in replies()]
            return torch.from_numpy(np.concatenate(values)) if values else None

        return wait


class RemoteTable(ShardedTable):
    def __init__(self, group: RemoteGroup, spec: TableSpec, key: str | None) -> None:
        super().__init__(spec, key, len(group.client))
        self.group = group
        self._client = group.client
        self._ask("declare", spec=spec.to_json())
        self._let_go = group.drop_with(self, self.key)

    def pull(self, ids: torch.Tensor, missing: Missing, *, with_state: bool = False) -> Callable[[], Pulled]:
        wanted = ids_to_array(ids)
        if self._count == 1 and len(wanted):
            replies = self._send("pull", [{"ids": wanted}], missing=missing, with_state=with_state)
            return lambda: Pulled(*(torch.from_numpy(replies()[0].arrays[name]) for name in Pulled._fields))
        order, bounds = by_shard(frozen(wanted), self._count)
        places = np.split(order, bounds[1:-1])
        replies = self._send(
            "pull", [{"ids": wanted.take(each)} for each in places], missing=missing, with_state=with_state
        )

        def wait() -> Pulled:
            weight = np.empty((len(wanted), self.spec.dim), np.float32)
            state = np.empty((len(wanted), self.spec.state_width * with_state), np.float32)
            for share, reply in zip([each for each in places if len(each)], replies(), strict=True):
                columns.put_rows(weight, share, reply.arrays["weight"])
                columns.put_rows(state, share, reply.arrays["state"])
            return Pulled(torch.from_numpy(weight), torch.from_numpy(state))

        return wait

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


def _sizes(replies: Iterable[Message]) -> dict[str, Sizes]:
    """The sizes of every table that all the shards still hold."""
    first, *others = (reply.fields["sizes"] for reply in replies)
    keys = [key for key in first if all(key in shard for shard in others)]
    return {key: Sizes.total(Sizes(*shard[key]) for shard in (first, *others)) for key in keys}
