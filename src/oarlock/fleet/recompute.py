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
from oarlock.runtime.world import world


def named(model: torch.nn.Module, patterns: Sequence[str], key: str) -> list[torch.nn.Module]:
    """The modules that `patterns` name, parents first. A container that cannot be called stands for its members."""
    modules, found = dict(model.named_modules()), set()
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
    if world.standing_in or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Torch replays dropout only on the devices of the tensors that it is passed, and sees none in a `Batch`.
    own = next(itertools.chain(module.parameters(), module.buffers()), None)
    return checkpoint(
        lambda _, kwargs, *args: forward(*args, **kwargs),
        None if own is None else torch.empty(0, device=own.device),
        kwargs,
        *args,
        use_reentrant=False,
        context_fn=lambda: (contextlib.nullcontext(), _statistics_kept(module)),
    )


@contextlib.contextmanager
def _statistics_kept(root: torch.nn.Module) -> Iterator[None]:
    """Batch norm must not count a batch a second time, so the recomputation gets copies of its buffers."""
    norms = [module for module in root.modules() if getattr(module, "track_running_stats", False)]
    kept = [(module, name, buffer) for module in norms for name, buffer in module.named_buffers(recurse=False)]
    for module, name, buffer in kept:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in kept:
            setattr(module, name, buffer)
