"""Copying state dicts after every step, far quicker than `copy.deepcopy` does."""

import collections
import copy
from typing import Any

import torch
from llvmlite import ir
from numba import types

from oarlock.kernels.jit import intrinsic, jit

# A cache line. Torch's tensors start at one.
_LINE = 64
_LEAST_STREAMED_BYTES = 64 << 10


def copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _copy_tensor(value.detach())
    if type(value) in (dict, collections.OrderedDict):
        return {key: copied(item) for key, item in value.items()}
    if type(value) is list:
        return [copied(item) for item in value]
    return value if value is None or type(value) in (bool, int, float, str) else copy.deepcopy(value)


def _copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A copy is hardly ever read, so a large one is written past the caches, which takes half the time."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_floating_point()
    if not is_plain or not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_neg():
        return tensor.clone()
    # Torch's own copy can use several threads, and ours cannot.
    if tensor.nbytes < _LEAST_STREAMED_BYTES or tensor.nbytes % _LINE or torch.get_num_threads() > 1:
        return tensor.clone()
    result = torch.empty_like(tensor)
    if result.data_ptr() % _LINE:  # Another allocator has been put in torch's place.
        return result.copy_(tensor)
    _stream(result.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return result


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(8), _LINE).as_pointer()
        value = builder.load(builder.inttoptr(args[1], line), align=1)
        store = builder.store(value, builder.inttoptr(args[0], line), align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), build


@intrinsic
def _show_to_other_threads(_: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), build


@jit
def _stream(target: int, source: int, size: int) -> None:
    for offset in range(0, size, _LINE):
        _stream_line(target + offset, source + offset)
    _show_to_other_threads()
