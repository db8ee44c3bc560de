"""Layers that would notice how a batch is split: batch norm, and those that draw random numbers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import xxhash
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.overrides import TorchFunctionMode

from oarlock.nn import context
from oarlock.parallel.loss import summing
from oarlock.profiler import phases
from oarlock.runtime import comm

# The top bits of the seed of a worker's own stream. They come back with a state that a recomputation restores.
_OWN_STREAM = 0x0A12


class _Forward:
    """Takes the place of one module's `forward`. A copy of the module gets the plain one back."""

    def __init__(self, module: torch.nn.Module, run: Callable[..., Any]) -> None:
        self._module = module
        self._run = run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, "forward")


def use_global_batch(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Make the model's batch norms take their statistics over all workers' rows, and return them."""
    norms: list[torch.nn.Module] = []
    for path, module in model.named_modules():
        if isinstance(module, _BatchNorm):
            # Torch's own SyncBatchNorm refuses the CPU, and knows nothing of our weights.
            plain = module.forward
            if isinstance(module, torch.nn.SyncBatchNorm):
                plain = functools.partial(_BatchNorm.forward, module)
            module.forward = _Forward(module, functools.partial(_normalize, module, path, plain))  # type: ignore[method-assign]
            norms.append(module)
    return norms


def spans_workers(norm: torch.nn.Module) -> bool:
    return norm.training and isinstance(norm.forward, _Forward)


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
    # In float64, where a variance survives being the difference of two large numbers.
    moments = torch.stack([own_mean.double(), own_variance.double() + own_mean.double().square()])
    with phases.during(phases.PEERS):
        count = sum(comm.roll_call(own_count, what))
    totals = summing.total(moments * own_count if own_count else moments.nan_to_num(0, 0, 0) * 0, what)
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


def draw_apart(model: torch.nn.Module) -> None:
    """Give each worker its own masks in layers that are called directly, and not through `model(...)`."""
    for module in model.modules():
        with_dropout = isinstance(module, torch.nn.MultiheadAttention | torch.nn.RNNBase) and module.dropout > 0
        if with_dropout or isinstance(module, _DropoutNd):
            module.forward = _Forward(module, functools.partial(_draw, module, module.forward))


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
