"""Replacing each dense gradient by its mean over workers, each with its weight.

What an earlier backward left in `.grad` is equal on all workers, and a weighted mean leaves it so. An empty
slice's loss is NaN, so its gradients are dropped and never multiplied by zero.
"""

import abc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from oarlock.nn.context import Backward
from oarlock.parallel.loss.weighting import EXCHANGE
from oarlock.profiler import phases
from oarlock.runtime import comm

# Large enough to fill a link, and small enough that the last one, which overlaps nothing, is soon done.
BUCKET_BYTES = 8 << 20


class Notes(NamedTuple):
    """What a worker tells the others along with its gradients. A float32 holds each exactly."""

    table_fault: bool
    buffers_changed: bool
    fingerprint: int
    # Whether its own dense gradients were not finite, before they were mixed with the others'.
    dense_fault: bool = False
    # For each table, whether it has a gradient.
    reached: Sequence[bool] = ()

    def numbers(self) -> list[float]:
        return [*self[:-1], *self.reached]

    @classmethod
    def of(cls, numbers: Sequence[Any]) -> "Notes":
        table_fault, buffers_changed, fingerprint, dense_fault, *reached = numbers
        return cls(table_fault, buffers_changed, fingerprint, dense_fault, reached)


class Reducer(abc.ABC):
    """For each backward pass: `begin`, `note` for each gradient, and `finish`."""

    def __init__(self, parameters: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        self._parameters = parameters
        self._pass = Backward(0, 0)

    def trainable(self) -> list[torch.Tensor]:
        return [parameter for parameter in self._parameters().values() if parameter.requires_grad]

    def begin(self, current: Backward) -> None:
        self._pass = current

    def note(self, parameter: torch.Tensor, *, may_send: bool) -> None:  # noqa: B027
        """This parameter's gradient has come. With `may_send`, the rest of the pass holds no other collective."""

    @abc.abstractmethod
    def finish(self, own: Notes, meanwhile: Callable[[], None]) -> list[Notes]:
        """Complete the gradients, and return every worker's notes. `meanwhile` runs while they are on their way."""


class Buckets(Reducer):
    """Sends the parameters in buckets, last first, each as soon as backward has passed it.

    The buckets never change, so a resumed run rounds as an unbroken one does. The last carries the notes too,
    and so a small model needs one all-reduce in all.
    """

    def __init__(self, parameters: Callable[[], Mapping[str, torch.Tensor]], *, compress: bool) -> None:
        super().__init__(parameters)
        self._compress = compress
        self._unsent: list[list[torch.Tensor]] = []
        self._sent: list[_Bucket] = []
        self._arrived: set[torch.Tensor] = set()
        self._last_finished: float | None = None

    def begin(self, current: Backward) -> None:
        super().begin(current)
        self._unsent = _split(self.trainable()[::-1])
        self._sent = []
        self._arrived = set()

    def note(self, parameter: torch.Tensor, *, may_send: bool) -> None:
        # This parameter's own bucket must wait, because the user's hooks have yet to see its gradient.
        while may_send and len(self._unsent) > 1 and self._is_complete(self._unsent[0], but_for=parameter):
            self._send(self._unsent.pop(0))
        self._arrived.add(parameter)

    def finish(self, own: Notes, meanwhile: Callable[[], None]) -> list[Notes]:
        while len(self._unsent) > 1:
            self._send(self._unsent.pop(0))
        # A parameter that reentrant checkpoints share may get more gradient after its bucket has gone.
        early = [parameter for bucket in self._sent for parameter in bucket.parameters]
        late = [parameter.grad for parameter in early]
        has_late = any(gradient is not None for gradient in late)
        # Workers leave an all-reduce together, so the one that has been busy longest since keeps the others waiting.
        busy = 0.0 if self._last_finished is None else time.perf_counter() - self._last_finished

        # Each worker fills its own row of a table of zeros, so that the sum gives every worker all the rows.
        width = len(own.numbers()) + 2
        last = _Bucket(self._unsent.pop(), self._pass, spare=width * comm.size())
        self._sent.append(last)
        own = own._replace(dense_fault=not all(math.isfinite(abs(bucket.total)) for bucket in self._sent))
        table = last.spare.view(-1, width)
        table[comm.index()] = torch.tensor([*own.numbers(), has_late, busy])
        last.send(compress=self._compress)
        meanwhile()
        for bucket in self._sent:
            bucket.receive()
        self._sent = []

        self._last_finished = time.perf_counter()
        rows = table.real.tolist()
        *_, all_late, all_busy = zip(*rows, strict=True)
        phases.note_wait(max(all_busy) - busy)
        if any(all_late):
            self._add_late(early, late)
        return [Notes.of(row[:-2]) for row in rows]

    def _is_complete(self, parameters: Sequence[torch.Tensor], but_for: torch.Tensor) -> bool:
        return all(parameter in self._arrived and parameter is not but_for for parameter in reversed(parameters))

    def _send(self, parameters: list[torch.Tensor]) -> None:
        bucket = _Bucket(parameters, self._pass)
        bucket.send(compress=self._compress)
        self._sent.append(bucket)

    def _add_late(self, parameters: list[torch.Tensor], late: Sequence[torch.Tensor | None]) -> None:
        reduced = [parameter.grad for parameter in parameters]
        for parameter, gradient in zip(parameters, late, strict=True):
            parameter.grad = gradient
        bucket = _Bucket(parameters, self._pass)
        bucket.send(compress=self._compress)
        bucket.receive()
        for parameter, gradient in zip(parameters, reduced, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad


class _Bucket:
    """Takes some parameters' gradients into one tensor, followed by which of them were used, and `spare` zeros."""

    @torch.no_grad()
    def __init__(self, parameters: list[torch.Tensor], current: Backward, spare: int = 0) -> None:
        self.parameters = parameters
        device = parameters[0].device if parameters else "cpu"
        pieces = []
        used = []
        for parameter in parameters:
            gradient = parameter.grad if current.rows else None
            used.append(gradient is not None)
            pieces.append(parameter.new_zeros(parameter.numel()) if gradient is None else gradient.reshape(-1))
            parameter.grad = None
        tail = torch.tensor(used + [0] * spare, dtype=torch.float32, device=device)
        self._flat = torch.cat([*pieces, tail])
        self._gradients = self._flat[: len(self._flat) - len(tail)].mul_(current.share)
        self._tail = self._flat[len(self._gradients) :]
        self.spare = self._tail[len(used) :]
        self.total = self._gradients.sum()
        self._halves: torch.Tensor | None = None
        self._waits: list[Callable[[], None]] = []

    def send(self, *, compress: bool) -> None:
        self._halves = self._gradients.half() if compress else None
        tensors = [self._flat] if self._halves is None else [self._halves, self._tail]
        self._waits = [comm.start_all_reduce(tensor, EXCHANGE) for tensor in tensors]

    def receive(self) -> None:
        for wait in self._waits:
            wait()
        if self._halves is not None:
            self._gradients.copy_(self._halves)
        pieces = self._gradients.split([parameter.numel() for parameter in self.parameters])
        for parameter, piece, used in zip(self.parameters, pieces, self._tail.tolist(), strict=False):
            # As in one process, the optimizer leaves alone a parameter that has no gradient.
            parameter.grad = _shaped_as(parameter, piece) if used else None


def _split(parameters: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    buckets: list[list[torch.Tensor]] = [[]]
    size = 0
    kind = None
    for parameter in parameters:
        its_kind = (parameter.device, parameter.is_complex())
        if buckets[-1] and (size >= BUCKET_BYTES or its_kind != kind):
            buckets.append([])
            size = 0
        buckets[-1].append(parameter)
        size += parameter.nbytes
        kind = its_kind
    return buckets


def _shaped_as(parameter: torch.Tensor, piece: torch.Tensor) -> torch.Tensor:
    piece = piece.view(parameter.shape)
    if piece.dtype == parameter.dtype and parameter.is_contiguous():
        return piece
    return torch.empty_like(parameter).copy_(piece)
