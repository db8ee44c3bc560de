"""Workers that merge their calls of a step, so that a shard gets one message from them all, with each id once.

Each shard has an agent among the members. In one all-to-all the members hand their calls to the agents. Each agent
merges those for its shards and sends them on, and a second all-to-all brings every member its replies.

With servers, a team is the workers of one host, and they exchange through shared memory. Without, it is all the
job's workers: each is the agent of its own shard, and they exchange through torch.distributed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.errors import OarlockError
from oarlock.table import columns
from oarlock.table.hashing import Ints, distinct, frozen
from oarlock.table.remote.link import Link, Replies
from oarlock.table.remote.session import check_same_tables
from oarlock.transport import wire
from oarlock.transport.wire import Bytes, Message

AllToAll = Callable[[Sequence[Bytes], str], Sequence[Bytes]]
_NOTHING = np.empty(0, np.uint8)


class _Share(NamedTuple):
    """Where a member's reply is: in that to which merged call, and in which rows of it if not in all."""

    call: int
    rows: Ints | None


class _Forwarded(NamedTuple):
    replies: Replies
    # For each member, a share for each of its calls.
    shares: list[list[_Share]]


class _Step(NamedTuple):
    links: Sequence[Link]
    forwarded: list[_Forwarded]
    # Filled by `finish`, with this member's replies from each shard.
    replies: list[Sequence[Message]]


class Team:
    """`members` are workers' numbers in the job. `abort` tells them of a failure, so that none waits for `worker`."""

    def __init__(
        self, members: Sequence[int], worker: int, all_to_all: AllToAll, abort: Callable[[BaseException], None]
    ) -> None:
        self._members = list(members)
        self._index = self._members.index(worker)
        self._all_to_all = all_to_all
        self._abort = abort
        self._step: _Step | None = None

    def start(self, links: Sequence[Link], batches: Sequence[Sequence[Message]]) -> list[Replies]:
        """Send each shard its batch. Every member calls this, and later `finish`."""
        self.finish()
        size = len(self._members)
        for_agents = [[Message(parts=batch) for batch in batches[agent::size]] for agent in range(size)]
        from_members = self._exchange(for_agents, "the tables' step")
        forwarded = []
        try:
            for place, link in enumerate(links[self._index :: size]):
                calls, shares = self._merge([theirs[place].parts for theirs in from_members])
                forwarded.append(_Forwarded(link.send(calls), shares))
        except OarlockError as error:
            self._abort(error)
            raise
        self._step = step = _Step(links, forwarded, [])
        return [functools.partial(self._wait, step, shard) for shard in range(len(links))]

    def finish(self) -> None:
        """Wait for the shards, and hand round their replies."""
        if (step := self._step) is None:
            return
        self._step = None
        size = len(self._members)
        for_members: list[list[Message]] = [[] for _ in range(size)]
        try:
            for wait, shares in step.forwarded:
                replies = wait()
                for theirs, wanted in zip(for_members, shares, strict=True):
                    theirs.append(Message(parts=[_part_of(replies[call], rows) for call, rows in wanted]))
        except OarlockError as error:
            self._abort(error)
            raise
        from_agents = self._exchange(for_members, "the shards' replies to the tables' step")
        for shard, link in enumerate(step.links):
            step.replies.append(from_agents[shard % size][shard // size].parts)
            link.note_sizes(step.replies[-1])

    def _wait(self, step: _Step, shard: int) -> Sequence[Message]:
        if step is self._step:
            self.finish()
        return step.replies[shard]

    def _exchange(self, outgoing: Sequence[Sequence[Message]], what: str) -> list[Sequence[Message]]:
        pieces = [
            _NOTHING if member == self._index else np.frombuffer(wire.encode(Message(parts=parts)), np.uint8)
            for member, parts in enumerate(outgoing)
        ]
        return [
            outgoing[member] if member == self._index else wire.decode(piece).parts
            for member, piece in enumerate(self._all_to_all(pieces, what))
        ]

    def _merge(self, batches: Sequence[Sequence[Message]]) -> tuple[list[Message], list[list[_Share]]]:
        """One call for all that differ only in their ids. Every batch begins with its push, so the result does."""
        alike: dict[tuple[object, ...], list[tuple[int, int]]] = {}
        for member, batch in enumerate(batches):
            for place, call in enumerate(batch):
                kind = tuple(map(call.fields.get, ("method", "table", "missing", "with_state")))
                alike.setdefault(kind, []).append((member, place))
        merged = []
        shares = [[_Share(0, None)] * len(batch) for batch in batches]
        for number, places in enumerate(alike.values()):
            calls = [batches[member][place] for member, place in places]
            rows: Sequence[Ints | None] = [None] * len(calls)
            if calls[0].fields["method"] == "push":
                merged.append(self._merge_pushes(calls))
            elif calls[0].fields["method"] == "pull":
                ids, inverse, _ = distinct(frozen(np.concatenate([call.arrays["ids"] for call in calls])))
                merged.append(Message(calls[0].fields, {"ids": ids}))
                rows = np.split(inverse, np.cumsum([len(call.arrays["ids"]) for call in calls[:-1]], dtype=np.int64))
            else:
                merged.append(calls[0])
            for (member, place), own in zip(places, rows, strict=True):
                shares[member][place] = _Share(number, own)
        return merged, shares

    def _merge_pushes(self, pushes: Sequence[Message]) -> Message:
        for member, push in zip(self._members[1:], pushes[1:], strict=True):
            check_same_tables(self._members[0], pushes[0], member, push)
        tables = [
            Message(same[0].fields, columns.merge([part.arrays for part in same]))
            for same in zip(*(push.parts for push in pushes), strict=True)
        ]
        return Message({**pushes[0].fields, "workers": self._members}, {}, tables)


def _part_of(reply: Message, rows: Ints | None) -> Message:
    return reply if rows is None else Message({}, columns.take(reply.arrays, rows))
