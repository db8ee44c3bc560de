"""Batch norm over all workers' rows, and protecting running statistics from forwards that must not count."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from oarlock.nn import context
from oarlock.parallel.layers.override import Override
from oarlock.parallel.loss import summing
from oarlock.profiler import phases
from oarlock.runtime import comm


def use_global_batch(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Make the model's batch norms take their statistics over all workers' rows, and return them."""
    norms: list[torch.nn.Module] = []
    for path, module in model.named_modules():
        if isinstance(module, _BatchNorm):
            # Torch's own SyncBatchNorm refuses the CPU, and knows nothing of our weights.
            plain = module.forward
            if isinstance(module, torch.nn.SyncBatchNorm):
                plain = functools.partial(_BatchNorm.forward, module)
            module.forward = Override(module, functools.partial(_normalize, module, path, plain))  # type: ignore[method-assign]
            norms.append(module)
    return norms


def spans_workers(norm: torch.nn.Module) -> bool:
    """Whether a call of this batch norm now would take its statistics over all workers."""
    return norm.training and isinstance(norm.forward, Override)


def _normalize(module: _BatchNorm, path: str, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not module.training:
        return plain(*args, **kwargs)
    return _normalize_globally(path, plain, *args, **kwargs)


@context.never_compiled
def _normalize_globally(path: str, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The module's own forward still runs, since a subclass may do more than normalize.
    with _GlobalStatistics(f"batch norm {path} in train() mode"):
        return plain(*args, **kwargs)


class _GlobalStatistics(TorchFunctionMode):
    def __init__(self, what: str) -> None:
        super().__init__()
        self._what = what

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.batch_norm and kwargs["training"]:
            return _batch_norm(self._what, *args, **kwargs)
        return function(*args, **(kwargs or {}))


def _batch_norm(
    what: str,
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    *,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    own_count = 0 if context.on_blank_rows() else values.numel() // values.shape[1]
    others = [0, *range(2, values.ndim)]
    if values.numel():
        own_variance, own_mean = torch.var_mean(values, others, correction=0)
    else:
        own_mean = values.sum(others)
        own_variance = own_mean
    # In float64, because the variance is then the difference of two moments that may be large and nearly equal.
    moments = torch.stack([own_mean.double(), own_variance.double() + own_mean.double().square()])
    with phases.during(phases.PEERS):
        count = sum(comm.roll_call(own_count, what))
    if not own_count:  # They may be NaN, which multiplying by zero would keep.
        moments = moments.nan_to_num(0, 0, 0)
    totals = summing.total(moments * own_count, what)
    mean = totals[0] / max(count, 1)
    variance = (totals[1] / max(count, 1) - mean.square()).clamp(min=0)
    if running_mean is not None and running_var is not None:
        if count > 1:
            running_mean.lerp_(mean.detach().to(running_mean), momentum)
            running_var.lerp_((variance.detach() * count / (count - 1)).to(running_var), momentum)
        else:  # One row has no variance.
            mean = running_mean.clone()
            variance = running_var.clone()
    shape = [-1] + [1] * (values.ndim - 2)
    factor = (variance + eps).rsqrt().to(values)
    if weight is not None:
        factor = factor * weight
    result = (values - mean.to(values).view(shape)) * factor.view(shape)
    if bias is not None:
        result = result + bias.view(shape)
    return result.to(input.dtype)


@contextlib.contextmanager
def statistics_kept(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Within this, the modules that keep running statistics change only copies of them."""
    kept = [(norm, name, buffer) for norm in _tracking(modules) for name, buffer in norm.named_buffers(recurse=False)]
    for norm, name, buffer in kept:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in kept:
            setattr(norm, name, buffer)


class StatisticsBackup:
    """A copy of running statistics. The forward of a step that is skipped may have left NaN in them."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._norms = _tracking(modules)
        self.take()

    def take(self) -> None:
        self._copies = [(buffer, buffer.clone()) for norm in self._norms for buffer in norm.buffers(recurse=False)]

    def restore(self) -> None:
        for buffer, copy in self._copies:
            buffer.copy_(copy)


def _tracking(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    return [module for module in modules if getattr(module, "track_running_stats", False)]
