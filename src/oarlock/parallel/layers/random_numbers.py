"""Giving each worker its own dropout masks, though a script has seeded them all alike."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import xxhash
from torch.nn.modules.dropout import _DropoutNd

from oarlock.parallel.layers.override import Override
from oarlock.runtime import comm

# The top 16 bits of a seed mark a generator as being on a worker's own stream already. The mark is in the seed, and
# not in a flag of ours, so that it comes back with the generator's state when a recomputation restores that.
_OWN_STREAM = 0x0A12


def vary_dropout(model: torch.nn.Module) -> None:
    """Give each worker its own masks in layers that are called directly, and not through `model(...)`."""
    for module in model.modules():
        with_dropout = isinstance(module, torch.nn.MultiheadAttention | torch.nn.RNNBase) and module.dropout > 0
        if with_dropout or isinstance(module, _DropoutNd):
            module.forward = Override(module, functools.partial(_draw, module, module.forward))


def _draw(module: torch.nn.Module, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not module.training:
        return plain(*args, **kwargs)
    first = args[0] if args else None
    with own_random_numbers(first.device if isinstance(first, torch.Tensor) else torch.device("cpu")):
        return plain(*args, **kwargs)


@contextlib.contextmanager
def own_random_numbers(device: torch.device) -> Iterator[None]:
    """Within this, each worker draws other numbers, even if all have the same seed.

    Outside it their generators stay equal, which a script may rely on to split or shuffle its data.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_forked(torch.default_generator))
        if device.type == "cuda":
            stack.enter_context(_forked(torch.cuda.default_generators[device.index]))
        yield


@contextlib.contextmanager
def _forked(generator: torch.Generator) -> Iterator[None]:
    if generator.initial_seed() >> 48 == _OWN_STREAM:
        yield
        return
    shared = generator.get_state()
    seed = xxhash.xxh3_64_intdigest(shared.numpy().data, seed=comm.index())
    generator.manual_seed(_OWN_STREAM << 48 | seed >> 16)
    start = generator.get_state()
    try:
        yield
    finally:
        used = not torch.equal(generator.get_state(), start)
        generator.set_state(shared)
        if used:  # Or the next call would repeat these numbers.
            torch.rand((), generator=generator, device=generator.device)
