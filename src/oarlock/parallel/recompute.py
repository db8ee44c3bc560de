"""Activation checkpointing of named modules, without changing the names in the model's state."""

import contextlib
import fnmatch
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from oarlock.errors import ConfigError
from oarlock.nn import context
from oarlock.parallel.layers.batch_norm import statistics_kept


def named(model: torch.nn.Module, patterns: Sequence[str], key: str) -> list[torch.nn.Module]:
    """The modules that `patterns` name, parents first. A container that cannot be called stands for its members."""
    modules = dict(model.named_modules())
    found = set()
    for pattern in patterns:
        paths = [
            path
            for path in modules
            if path and path.count(".") == pattern.count(".") and fnmatch.fnmatchcase(path, pattern)
        ]
        if not paths:
            known = ", ".join(path for path in modules if path and path.count(".") <= max(pattern.count("."), 1))
            raise ConfigError(
                f"the strategy's {key} names {pattern!r}, which is no module; the model has {known[:500]}"
            )
        for module in map(modules.__getitem__, paths):
            found |= set(
                module.children() if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict) else [module]
            )
    return [module for module in modules.values() if module in found]


def apply(model: torch.nn.Module, patterns: Sequence[str]) -> None:
    for module in named(model, patterns, "recompute"):
        if getattr(module.forward, "func", None) is not _forward:
            # A partial, unlike a closure, follows the module through `copy.deepcopy`.
            module.forward = functools.partial(_forward, module, module.forward)


def _forward(module: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Torch replays dropout only on the devices of the tensors that it is passed, and sees none in a `Batch`.
    own = next(itertools.chain(module.parameters(), module.buffers()), None)
    call = context.forward()
    return checkpoint(
        lambda _, kwargs, *args: forward(*args, **kwargs),
        None if own is None else torch.empty(0, device=own.device),
        kwargs,
        *args,
        use_reentrant=False,
        context_fn=lambda: (contextlib.nullcontext(), _again(module, call)),
    )


@contextlib.contextmanager
def _again(module: torch.nn.Module, call: context.Forward | None) -> Iterator[None]:
    """Batch norm must not count a batch a second time."""
    with context.in_forward(call), statistics_kept(module.modules()):
        yield
