"""Exchanges between the workers of one host, through shared memory.

Each worker writes to an outbox of its own, and after a barrier reads everyone's. Sums are taken in the workers'
order, so they repeat bit for bit.
"""

import contextlib
import itertools
import json
import os
import struct
from collections.abc import Callable, Sequence

import numpy as np
import torch

from oarlock.errors import ConfigError
from oarlock.log import logger
from oarlock.runtime import environment, tuning
from oarlock.runtime.arena import SLOT_BYTES, SLOTS, Arena, Region, host_number
from oarlock.runtime.health import Peers
from oarlock.runtime.semaphores import Barrier
from oarlock.transport import wire
from oarlock.transport.wire import Bytes, Message

# Tensors pass in pieces of this size, which bounds the outboxes.
PIECE_BYTES = 2 << 20
# Up to this size, every worker doing the whole sum costs less than a second barrier.
_SMALL_BYTES = 64 << 10
# What a worker says at the barrier: a number, such as its outbox's length, the kind of exchange, and what it is for.
_NOTE = struct.Struct("q120s128s")
_ROLL_CALL = "roll call"
# Waking a sleeper takes tens of microseconds, and most waits in a step are shorter than this.
_SPIN_SECONDS = 0.001
_SLICE_SECONDS = 0.2
_OPS: dict[str, Callable[..., torch.Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class HostGroup:
    """The workers that share this one's host, of which it is number `index`. `members` are their numbers in the job."""

    def __init__(self, peers: Peers, arena: Arena, members: list[int]) -> None:
        self.peers = peers
        self.arena = arena
        self.members = members
        self.index = members.index(peers.index)
        self.size = len(members)
        self.others = [member for member in members if member != peers.index]
        self._slots = itertools.count()
        self._barrier = self._new_barrier()
        # Marks the end of the work that follows an exchange. The others wait at it only when they need the result.
        self.finished = self._new_barrier()
        # Two sets take turns, so that a worker can fill one while slower ones still read the other.
        self._outboxes = [[Region(arena, self.new_slot(), SLOT_BYTES) for _ in members] for _ in range(2)]
        self._notes = [arena.map(self.new_slot(), self.size * _NOTE.size).data for _ in range(2)]
        self._length = 0

    def new_slot(self) -> int:
        """The offset of an unused slot of the arena. All ask in the same order, and so get the same."""
        if (slot := next(self._slots)) >= SLOTS:
            raise ConfigError(f"this job has made more tables than shared memory can number ({SLOTS // self.size:,})")
        return slot * SLOT_BYTES

    def outbox(self, length: int) -> Bytes:
        """Where to write what the next `exchange` passes on."""
        self._length = length
        return self._outboxes[0][self.index].first(length)

    def exchange(self, kind: str, what: str) -> list[Bytes]:
        """Every worker's outbox, which can be read until the next exchange. All must give the same `kind`."""
        length = self._length
        outboxes = self._outboxes[0]
        self._length = 0
        lengths = self._meet(length, kind, what)
        return [outbox.first(length) for outbox, length in zip(outboxes, lengths, strict=True)]

    def roll_call(self, number: int, what: str) -> list[int]:
        """Every worker's `number`. All must give the same `what`."""
        return self._meet(number, _ROLL_CALL, what)

    def _meet(self, number: int, kind: str, what: str) -> list[int]:
        self.peers.begin(what, roll_call=kind == _ROLL_CALL)
        notes = self._notes[0]
        _NOTE.pack_into(notes, self.index * _NOTE.size, number, kind.encode(), what.encode())
        self._notes.reverse()
        self._outboxes.reverse()
        self._barrier.arrive()
        self.wait(self._barrier, what)
        numbers, kinds, whats = zip(*_NOTE.iter_unpack(notes), strict=True)
        for member, their_kind, their_what in zip(self.members, kinds, whats, strict=True):
            if their_kind != kinds[self.index] or (kind == _ROLL_CALL and their_what != whats[self.index]):
                theirs = _text(their_what)
                self.peers.disagree(member, theirs if theirs != what else f"{theirs} ({_text(their_kind)}, not {kind})")
        return list(numbers)

    def wait(self, barrier: Barrier, what: str) -> None:
        if not barrier.wait(_SLICE_SECONDS):
            self.peers.wait_until(
                lambda: barrier.wait(_SLICE_SECONDS), what, lambda: [self.members[k] for k in barrier.missing]
            )

    def all_gather(self, data: Bytes, kind: str, what: str) -> list[Bytes]:
        """Every worker's bytes, which can be read until the next exchange."""
        self.outbox(len(data))[:] = data
        return self.exchange(kind, what)

    def exchange_messages(self, outgoing: Sequence[Message], what: str) -> list[Message]:
        """Pass `outgoing[k]` to this host's worker k, and return each one's. It can be read until the next exchange."""
        encoded = [[] if k == self.index else wire.pieces(message) for k, message in enumerate(outgoing)]
        head = 16 * self.size  # Room for the bounds, which keeps the arrays aligned.
        bounds = list(itertools.accumulate((sum(map(len, pieces)) for pieces in encoded), initial=head))
        outbox = self.outbox(bounds[-1]).data
        struct.pack_into(f"{len(bounds)}q", outbox, 0, *bounds)
        position = head
        for piece in itertools.chain.from_iterable(encoded):
            outbox[position : position + len(piece)] = piece
            position += len(piece)
        incoming = []
        for k, theirs in enumerate(self.exchange("messages", what)):
            start, stop = struct.unpack_from("2q", theirs.data, 8 * self.index)
            incoming.append(outgoing[k] if k == self.index else wire.decode(theirs[start:stop]))
        return incoming

    def all_to_all(self, outgoing: Sequence[Bytes], what: str) -> list[Bytes]:
        """Pass `outgoing[k]`, of any length, to this host's worker k, and return each one's."""
        lengths = np.array([len(each) for each in outgoing], np.int64).view(np.uint8)
        table = np.stack(self.all_gather(lengths, "all-to-all", what)).view(np.int64)
        incoming = [np.empty(length, np.uint8) for length in table[:, self.index]]
        for start in range(0, table.max(), PIECE_BYTES):
            part = slice(start, start + PIECE_BYTES)
            messages = self.exchange_messages([Message(arrays={"piece": each[part]}) for each in outgoing], what)
            for whole, message in zip(incoming, messages, strict=True):
                whole[part] = message.arrays["piece"]
        return incoming

    def all_gather_tensors(self, gathered: Sequence[torch.Tensor], own: torch.Tensor, what: str) -> None:
        """Fill `gathered` with every worker's tensor. All are contiguous, and have one shape."""
        for piece, *targets in zip(_pieces(own), *map(_pieces, gathered), strict=True):
            for target, theirs in zip(targets, self.all_gather(piece, f"gather of {own.shape}", what), strict=True):
                target[:] = theirs

    def all_reduce(self, tensor: torch.Tensor, op: str, what: str) -> None:
        kind = f"{op} of {tensor.numel()} {tensor.dtype}"
        whole = tensor.data.contiguous()
        for piece in _pieces(whole):
            parts = [_as(part, whole) for part in self.all_gather(piece, kind, what)]
            if self.size <= 2 or len(piece) <= _SMALL_BYTES:
                _combine(op, parts, _as(piece, whole))
                continue
            # Each worker sums its own share of the piece, and then all collect the shares.
            shares = [part.tensor_split(self.size)[self.index] for part in parts]
            _combine(op, shares, _as(self.outbox(shares[0].nbytes), whole))
            np.concatenate(self.exchange(kind, what), out=piece)
        if not tensor.is_contiguous():
            tensor.data.copy_(whole)

    def broadcast(self, tensor: torch.Tensor, what: str) -> None:
        """Overwrite `tensor` with that of this host's first worker."""
        kind = f"broadcast of {tensor.numel()} {tensor.dtype}"
        whole = tensor.data.contiguous()
        for piece in _pieces(whole):
            if self.index == 0:
                self.all_gather(piece, kind, what)
            else:
                piece[:] = self.exchange(kind, what)[0]
        if not tensor.is_contiguous():
            tensor.data.copy_(whole)

    def _new_barrier(self) -> Barrier:
        memory = self.arena.map(self.new_slot(), Barrier.bytes_for(self.size))
        has_cores = self.size + len(environment.host_servers()) <= tuning.cores()
        barrier = Barrier(memory, self.index, self.size, _SPIN_SECONDS if has_cores else 0)
        barrier.set_up()
        return barrier


def join(peers: Peers) -> HostGroup | None:
    """Find the workers on this host. Every worker calls this. Returns None unless every host's can share memory."""

    def gather(*numbers: int) -> list[list[int]]:
        return [json.loads(text) for text in peers.groups.gather_text(json.dumps(numbers), "setting up shared memory")]

    own = None
    offer = (0, 0, 0)  # Its host, process and arena's descriptor. Host 0 means that it cannot share memory.
    with contextlib.suppress(OSError):
        if environment.shares_memory():
            own = Arena.create()
            offer = (host_number(), os.getpid(), own.descriptor)
    offers = gather(*offer)
    hosts = [number for number, _, _ in offers]
    if own is None or 0 in hosts or len(set(hosts)) == len(hosts):
        return None
    members = [index for index, number in enumerate(hosts) if number == offer[0]]
    group = None
    try:
        group = HostGroup(peers, Arena.open(*offers[members[0]][1:]), members)
    except OSError as error:
        logger.warning("worker %d cannot share memory, so the workers will use sockets: %s", peers.index, error)
    if not all(ready for (ready,) in gather(group is not None)):
        return None
    if len(members) < peers.size:
        peers.groups.connect_hosts(sorted({hosts.index(number) for number in hosts}))
    return group


def _pieces(tensor: torch.Tensor) -> list[Bytes]:
    """A contiguous tensor's bytes. An empty one gives one piece, so that the workers still compare their calls."""
    if not tensor.numel():
        return [np.empty(0, np.uint8)]
    data = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    return [data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)]


def _as(data: Bytes, like: torch.Tensor) -> torch.Tensor:
    return torch.frombuffer(data, dtype=like.dtype) if len(data) else like.new_empty(0)


def _combine(op: str, parts: Sequence[torch.Tensor], result: torch.Tensor) -> None:
    total = parts[0]
    for part in parts[1:]:
        total = _OPS[op](total, part, out=result)


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="ignore")
