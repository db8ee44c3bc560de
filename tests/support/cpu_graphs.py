"""A stand-in for CUDA graphs on the CPU. A replay repeats operators and kernels on the same memory, and no Python."""

import contextlib
import functools
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from oarlock.table.stores.gpu import row_kernels

aten = torch.ops.aten
# A GPU's host would have to wait for these, or for the copy of the tensor that it has just made.
WAITS = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.masked_select, aten.equal, aten.lift_fresh}


class NoWaits(TorchDispatchMode):
    """`on_host` are tensors that would be in the host's memory."""

    def __init__(self, on_host=()):
        super().__init__()
        self._on_host = on_host

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in WAITS and not any(args[0] is each for each in self._on_host):
            raise RuntimeError(f"{operator} would wait for the GPU")
        return operator(*args, **(kwargs or {}))


class Graph(NoWaits):
    capturing = None

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if not operator.is_view and operator.namespace != "profiler":
            self.work.append(functools.partial(_repeat, operator, *_same_memory((args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for work in self.work:
            work()


def _same_memory(values):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


def _repeat(operator, args, kwargs, result):
    for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
        if old is not None:
            old.data.copy_(new)


@contextlib.contextmanager
def _capture(graph, **_):
    Graph.capturing = graph
    try:
        with graph:
            yield
    finally:
        Graph.capturing = None


def install(monkeypatch):
    stream = types.SimpleNamespace(wait_stream=lambda other: None)
    stand_ins = {
        "CUDAGraph": Graph,
        "graph": _capture,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": contextlib.nullcontext,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("oarlock.nn.capture.is_capturing", lambda: Graph.capturing is not None)
    kernels = type(row_kernels.find)
    with_grid = kernels.__getitem__

    def launch(kernel, grid, *arguments, **constants):
        with _disable_current_modes():  # The interpreter's own operators are no part of a graph.
            work = functools.partial(with_grid(kernel, grid), *_same_memory(arguments), **constants)
            work()
        if Graph.capturing is not None:
            Graph.capturing.work.append(work)

    monkeypatch.setattr(kernels, "__getitem__", lambda kernel, grid: functools.partial(launch, kernel, grid))
