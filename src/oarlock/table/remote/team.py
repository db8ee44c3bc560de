"""Workers that merge their calls of a step, so that a shard gets one message from them all, with each id once.

Each shard has an agent among the members. In one all-to-all the members hand their calls to the agents. Each agent
merges those for its shards and sends them on, and a second all-to-all brings every member its replies.

The gradients are the bulk of that. If they have been offered earlier, while the dense gradients were on their way,
the agents hold them already, summed.

With servers, a team is the workers of one host, and they exchange through shared memory. Without, it is all the
job's workers: each is the agent of its own shard, and they exchange through torch.distributed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.errors import OarlockError
from oarlock.table import columns
from oarlock.table.columns import Columns
from oarlock.table.hashing import Ints, distinct, frozen
from oarlock.table.remote.link import Link, Replies
from oarlock.table.stores.pushes import check_same_tables
from oarlock.transport.wire import Message

# Passes a message to each member, and returns each one's, which can be read until the next exchange.
AllToAll = Callable[[Sequence[Message], str], Sequence[Message]]


class _Offered(NamedTuple):
    """A table's gradients for one shard."""

    by_member: list[Columns]
    summed: Columns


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
        # By the shard's place among this agent's, and the table.
        self._offered: dict[tuple[int, str], _Offered] = {}

    def offer(self, tables: Sequence[str], shares: Sequence[Sequence[Columns]]) -> None:
        """Hand the agents each shard's share of each table's gradient. Every member calls this."""
        self.finish()
        for_shards = [Message(parts=[Message({}, share) for share in shard]) for shard in shares]
        from_members = self._to_agents(for_shards, "the tables' gradients")
        self._offered = {}
        for place, from_all in enumerate(zip(*from_members, strict=True)):
            for number, table in enumerate(tables):
                by_member = [theirs.parts[number].copy().arrays for theirs in from_all]
                self._offered[place, table] = _Offered(by_member, columns.merge(by_member))

    def start(self, links: Sequence[Link], batches: Sequence[Sequence[Message]]) -> list[Replies]:
        """Send each shard its batch. Every member calls this, and later `finish`."""
        self.finish()
        from_members = self._to_agents([Message(parts=batch) for batch in batches], "the tables' step")
        forwarded = []
        try:
            for place, link in enumerate(links[self._index :: len(self._members)]):
                calls, shares = self._merge(place, [theirs[place].parts for theirs in from_members])
                forwarded.append(_Forwarded(link.send(calls), shares))
        except OarlockError as error:
            self._abort(error)
            raise
        step = _Step(links, forwarded, [])
        self._step = step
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
        outgoing = [Message(parts=parts) for parts in for_members]
        from_agents = self._all_to_all(outgoing, "the shards' replies to the tables' step")
        for shard, link in enumerate(step.links):
            place, agent = divmod(shard, size)
            own = from_agents[agent].parts[place]
            step.replies.append((own if agent == self._index else own.copy()).parts)
            link.note_sizes(step.replies[-1])

    def _wait(self, step: _Step, shard: int) -> Sequence[Message]:
        if step is self._step:
            self.finish()
        return step.replies[shard]

    def _to_agents(self, for_shards: Sequence[Message], what: str) -> list[Sequence[Message]]:
        """Return each member's messages for this agent's shards."""
        size = len(self._members)
        outgoing = [Message(parts=for_shards[agent::size]) for agent in range(size)]
        return [incoming.parts for incoming in self._all_to_all(outgoing, what)]

    def _merge(self, shard: int, batches: Sequence[Sequence[Message]]) -> tuple[list[Message], list[list[_Share]]]:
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
                merged.append(self._merge_pushes(shard, calls))
            elif calls[0].fields["method"] in ("pull", "read_ahead"):
                ids, inverse, _ = distinct(frozen(np.concatenate([call.arrays["ids"] for call in calls])))
                merged.append(Message(calls[0].fields, {"ids": ids}))
                rows = np.split(inverse, np.cumsum([len(call.arrays["ids"]) for call in calls[:-1]], dtype=np.int64))
            else:
                merged.append(calls[0])
            for (member, place), own in zip(places, rows, strict=True):
                shares[member][place] = _Share(number, own)
        return merged, shares

    def _merge_pushes(self, shard: int, pushes: Sequence[Message]) -> Message:
        check_same_tables(dict(zip(self._members, pushes, strict=True)))
        tables = []
        for parts in zip(*(push.parts for push in pushes), strict=True):
            updates = [part.arrays for part in parts]
            offered = self._offered.pop((shard, parts[0].fields["table"]), None)
            if offered is not None and not any(updates):
                updates = [offered.summed]
            elif offered is not None:
                updates = [new or old for new, old in zip(updates, offered.by_member, strict=True)]
            tables.append(Message(parts[0].fields, columns.merge(updates)))
        return Message({**pushes[0].fields, "workers": self._members}, {}, tables)


def _part_of(reply: Message, rows: Ints | None) -> Message:
    return reply if rows is None else Message({}, columns.take(reply.arrays, rows))
