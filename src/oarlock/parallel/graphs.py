"""A job's forward and backward as one CUDA graph, which spares the host their launches."""

import contextlib
import dataclasses
import gc
import warnings
from collections.abc import Callable, Iterator

import torch

from oarlock.data import Batch, Slots
from oarlock.errors import ConfigError
from oarlock.log import logger
from oarlock.nn import fetching, plan
from oarlock.nn.dropout import RowDropout
from oarlock.parallel import inputs
from oarlock.parallel.optimizer import DistributedOptimizer
from oarlock.profiler import phases


class ForwardBackward:
    """Runs forward and backward, and replays them for each batch of `rows` rows with one id in every cell.

    Args:
        loss: Of the optimizer's model, on a batch. With `may_replay`, the host must do the same for every such batch.
    """

    def __init__(
        self, optimizer: DistributedOptimizer, loss: Callable[[Batch], torch.Tensor], rows: int, *, may_replay: bool
    ) -> None:
        self._optimizer = optimizer
        self._loss = loss
        self._rows = rows
        replica = optimizer._replica
        draws_on_host = any(isinstance(module, RowDropout) for module in replica.model.modules())
        is_plain = not replica.watches_backward and not replica.strategy.recompute and not draws_on_host
        self._may_replay = may_replay and is_plain and replica.has_tables_on_gpu
        self._graph: _Graph | None = None

    def run(self, batch: Batch) -> torch.Tensor:
        """Leave the batch's gradients, and no others, and return its loss."""
        if not (self._may_replay and len(batch) == self._rows and plan.has_single_ids(batch.sparse)):
            return self._eager(batch)
        if self._graph is None:
            try:
                self._graph = _Graph(self._optimizer, self._eager, batch)
            except (RuntimeError, ConfigError) as error:  # If it is the model's own, it comes again in a moment.
                logger.info("this model trains without a CUDA graph: %s", str(error).partition("\n")[0])
                self._may_replay = False
                return self._eager(batch)
        return self._graph.replay(batch)

    def _eager(self, batch: Batch) -> torch.Tensor:
        loss = self._loss(batch)
        self._optimizer.zero_grad()
        loss.backward()
        # Autograd's nodes remember their stream, so any that were kept alive would spoil a later capture.
        return loss.detach()


class _Graph:
    def __init__(self, optimizer: DistributedOptimizer, passes: Callable[[Batch], torch.Tensor], like: Batch) -> None:
        self._optimizer = optimizer
        self._replica = optimizer._replica
        self._like = like
        self._tensors = {name: each.clone() for name, each in vars(like).items() if isinstance(each, torch.Tensor)}
        self._ids = like.sparse.ids.to(like.dense.device, copy=True)
        self._graph = torch.cuda.CUDAGraph()
        with self._leaving_no_trace() as stream:
            passes(self._batch())  # It compiles the kernels.
            with _refusing_waits():  # A capture that fails is harder to recover from.
                passes(self._batch())
            optimizer.zero_grad()
            gc.collect()  # A table that is collected waits for the GPU, which would end a capture.
            # A reader's thread may be using CUDA too.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._loss = passes(self._batch())
            self._gradients = [(parameter, parameter.grad) for parameter in self._replica.model.parameters()]

    def replay(self, batch: Batch) -> torch.Tensor:
        from oarlock.kernels.gpu.launching import upload

        inputs.note(self._replica.model, (batch,))
        with phases.during(phases.BACKWARD):
            for name, tensor in self._tensors.items():
                tensor.copy_(getattr(batch, name))
            self._ids.copy_(upload(batch.sparse.ids, self._ids.device))
            for table in self._replica.tables.values():
                fetching.prefetch_on_gpu(table._backing, batch.sparse)
            self._graph.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        return self._loss.clone()

    def _batch(self) -> Batch:
        """Its slots are new, since old ones may remember selections that were made outside the graph."""
        slots = Slots(self._like.sparse.names, self._ids, self._like.sparse.offsets)
        return dataclasses.replace(self._like, sparse=slots, **self._tensors)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[torch.cuda.Stream]:
        """Passes on a stream of their own, as a capture needs. Batch norms forget them."""
        buffers = [(buffer, buffer.clone()) for buffer in self._replica.model.buffers()]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                yield stream
        finally:
            torch.cuda.current_stream().wait_stream(stream)
            self._optimizer.zero_grad()
            for buffer, before in buffers:
                buffer.copy_(before)


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Within this, torch raises a RuntimeError where the host would wait for the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
