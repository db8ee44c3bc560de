"""Collectives. `what` names the wait in errors, as in "worker 1 gave up on <what>"."""

import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from oarlock import errors
from oarlock.runtime.world import index, size, world
from oarlock.transport import deadlines, wire
from oarlock.transport.wire import Message

if TYPE_CHECKING:
    from oarlock.runtime.host_group import HostGroup

T = TypeVar("T")

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_REASON_BYTES = 120
# Most announcements are at most this long, and travel in one broadcast with their length.
_SHORT_BYTES = 248
# While worker 0 is inside `lead`, when it last announced anything to the others.
_announced_at: float | None = None


def one_host() -> "HostGroup | None":
    """All the job's workers, if they share memory."""
    return world.host if world.host is not None and world.host.size == size() else None


def all_reduce(tensor: torch.Tensor, op: str = "sum", what: str = "an all-reduce") -> None:
    """Combine `tensor` over the workers, in place."""
    start_all_reduce(tensor, what, op)()


def start_all_reduce(tensor: torch.Tensor, what: str, op: str = "sum") -> Callable[[], None]:
    """Start to combine `tensor` over the workers, in place. The result waits for that."""
    peers = world.peers
    host = world.host if tensor.is_cpu else None
    if peers is None:
        return _nothing
    if host is None:
        return peers.groups.start(partial(dist.all_reduce, tensor, _OPS[op]), what)
    if host.size == size():  # The work is all this thread's own, so there is nothing to overlap.
        return partial(host.all_reduce, tensor, op, what)
    # Only one worker of each host uses the network.
    with peers.in_stages(what):
        host.all_reduce(tensor, op, what)
        wait = peers.groups.start(partial(dist.all_reduce, tensor, _OPS[op]), what) if host.index == 0 else _nothing

    def finish() -> None:
        with peers.in_stages(what):
            wait()
            host.broadcast(tensor, what)

    return finish


def _nothing() -> None:
    pass


def broadcast(tensor: torch.Tensor, what: str) -> None:
    """Overwrite `tensor` with worker 0's."""
    if (host := one_host()) and tensor.is_cpu:
        host.broadcast(tensor, what)
    elif world.peers:
        world.peers.groups.run(partial(dist.broadcast, tensor, 0), what)


def barrier(what: str) -> None:
    roll_call(0, what)


def roll_call(number: int, what: str) -> list[int]:
    """Every worker's `number`, once all are known to be here for the same reason."""
    if not (peers := world.peers):
        return [number]
    if host := one_host():
        return host.roll_call(number, what)
    # A row for each worker: its number, then its reason. Each fills in its own, so the sum has them all.
    table = np.zeros((size(), 1 + _REASON_BYTES // 8), np.int64)
    reason = np.frombuffer(what.encode()[:_REASON_BYTES].ljust(_REASON_BYTES), np.int64)
    add_up = partial(dist.all_reduce, torch.from_numpy(table))
    if (host := world.host) is None:
        table[index()] = number, *reason
        peers.groups.run(add_up, what, roll_call=True)
    else:
        with peers.in_stages(what, roll_call=True):
            table[host.members, 0] = host.roll_call(number, what)
            table[host.members, 1:] = reason
            if host.index == 0:
                peers.groups.run(add_up, what, roll_call=True)
            host.broadcast(torch.from_numpy(table), what)
    differs = (table[:, 1:] != table[index(), 1:]).any(1)
    if differs.any():
        other = int(differs.argmax())
        peers.disagree(other, table[other, 1:].tobytes().decode(errors="ignore").rstrip())
    return cast(list[int], table[:, 0].tolist())


def all_gather_tensors(tensor: torch.Tensor, what: str) -> list[torch.Tensor]:
    """Every worker's tensor. They may differ in their first dimension."""
    if not (peers := world.peers):
        return [tensor]
    counts = roll_call(len(tensor), what)
    padded = tensor.new_zeros((max(counts), *tensor.shape[1:]))
    padded[: len(tensor)] = tensor
    gathered = [torch.empty_like(padded) for _ in range(size())]
    if (host := one_host()) and tensor.is_cpu:
        host.all_gather_tensors(gathered, padded.detach(), what)
    elif padded.numel():
        peers.groups.run(partial(dist.all_gather, gathered, padded), what)
    return [piece[:count] for piece, count in zip(gathered, counts, strict=True)]


def all_gather_arrays(array: NDArray[Any], what: str) -> list[NDArray[Any]]:
    """Every worker's one-dimensional array, of any length."""
    if not world.peers:
        return [array]
    pieces = all_gather_tensors(torch.from_numpy(np.array(array, order="C").view(np.uint8)), what)
    return [piece.numpy().view(array.dtype) for piece in pieces]


def all_gather_json(value: object, what: str) -> list[Any]:
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [json.loads(piece.tobytes()) for piece in all_gather_arrays(text, what)]


def all_to_all(pieces: Sequence[NDArray[np.uint8]], what: str) -> list[NDArray[np.uint8]]:
    """Send `pieces[k]` to worker k, and return what each worker sent here."""
    if not (peers := world.peers):
        return list(pieces)
    if host := one_host():
        return host.all_to_all(pieces, what)
    sent = torch.tensor([len(piece) for piece in pieces])
    coming = torch.empty_like(sent)
    peers.groups.run(partial(dist.all_to_all_single, coming, sent), what)
    incoming = all_to_all_tensor(torch.from_numpy(np.concatenate(pieces)), sent.tolist(), coming.tolist(), what)
    return [piece.numpy() for piece in incoming.split(coming.tolist())]


def all_to_all_tensor(outgoing: torch.Tensor, sent: list[int], coming: list[int], what: str) -> torch.Tensor:
    """Send the next `sent[k]` rows to worker k, and return the `coming[k]` from each. On GPUs it takes NCCL."""
    assert world.peers is not None
    incoming = outgoing.new_empty(sum(coming), *outgoing.shape[1:])
    world.peers.groups.run(partial(dist.all_to_all_single, incoming, outgoing, coming, sent), what)
    return incoming


def exchange_messages(outgoing: Sequence[Message], what: str) -> list[Message]:
    """Send `outgoing[k]` to worker k, and return the message that each worker sent here."""
    encoded = [b"" if k == index() else wire.encode(message) for k, message in enumerate(outgoing)]
    incoming = all_to_all([np.frombuffer(each, np.uint8) for each in encoded], what)
    return [outgoing[k] if k == index() else wire.decode(piece) for k, piece in enumerate(incoming)]


def lead(function: Callable[[], T], what: str) -> T:
    """Run `function` on worker 0 while the others wait. All get its JSON result, or raise its `OarlockError`."""
    global _announced_at
    if not world.peers or _announced_at is not None:
        return function()
    if index() != 0:
        while (outcome := _announce(None, what)) == {}:  # Sent by `still_leading`.
            pass
        if "error" in outcome:
            raise errors.from_name(outcome["error"], outcome["message"])
        return cast(T, outcome["result"])
    _announced_at = time.monotonic()
    try:
        result = function()
    except errors.OarlockError as error:
        if isinstance(error, errors.PeerError):
            world.peers.abort(error)
        else:
            _announce({"error": type(error).__name__, "message": str(error)}, what)
        raise
    finally:
        _announced_at = None
    _announce({"result": result}, what)
    return result


def still_leading() -> None:
    """Report progress from inside `lead`, so that long work does not run into the others' deadline."""
    global _announced_at
    if _announced_at is not None and time.monotonic() - _announced_at > deadlines.timeout() / 10:
        _announce({}, "a report of progress")
        _announced_at = time.monotonic()


def _announce(value: object, what: str) -> Any:
    """Broadcast worker 0's `value` as JSON."""
    text = json.dumps(value).encode()
    start = text[:_SHORT_BYTES].ljust(_SHORT_BYTES)
    head = torch.frombuffer(bytearray(len(text).to_bytes(8, "little") + start), dtype=torch.uint8)
    broadcast(head, what)
    length = int.from_bytes(head[:8].numpy().tobytes(), "little")
    if length <= _SHORT_BYTES:
        return json.loads(head[8:].numpy().tobytes())
    whole = torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)
    broadcast(whole, what)
    return json.loads(whole.numpy().tobytes())
