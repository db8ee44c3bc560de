"""Keeping workers' weights and learning rates equal. Once they come apart, the mean gradient fits none of them."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
import xxhash

from oarlock.errors import ConfigError
from oarlock.runtime import comm

_WHAT = "comparing the workers' weights"
# Different kinds of CPU round an optimizer's step differently, by this many units in the last place at most.
_ROUNDING = 16


def share(tensors: Sequence[torch.Tensor]) -> None:
    """Give every worker the values that worker 0 has."""
    if comm.size() == 1:
        return
    with torch.no_grad():
        for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors if tensor.numel()):
            group = [tensor for tensor in tensors if (tensor.dtype, tensor.device) == kind]
            flat = torch.cat([tensor.reshape(-1) for tensor in group])
            comm.broadcast(flat.view(torch.uint8), "sharing worker 0's weights")
            for tensor, values in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(values.view_as(tensor))


def fingerprint(parameters: Iterable[torch.Tensor], rates: Sequence[float]) -> int:
    """A hash of 24 bits, which a float32 holds exactly, so that it can travel with the gradients."""
    digest = xxhash.xxh3_64(repr(rates).encode())
    on_gpu = []
    for parameter in parameters:
        if parameter.is_cpu:
            digest.update(parameter.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            on_gpu.append(parameter.detach())
    if on_gpu:
        digest.update(repr(torch.stack(torch._foreach_norm(on_gpu)).tolist()).encode())
    return digest.intdigest() >> 40


@torch.no_grad()
def check(parameters: Mapping[str, torch.Tensor], rates: Sequence[float]) -> None:
    """Raise if the workers differ by more than rounding, and otherwise make them equal. Every worker calls this."""
    reports = comm.all_gather_json([rates, fingerprint(parameters.values(), [])], _WHAT)
    first_rates, first_weights = reports[0]
    for worker, (its_rates, _) in enumerate(reports):
        if len(its_rates) != len(first_rates) or not all(map(math.isclose, its_rates, first_rates)):
            raise ConfigError(
                f"the learning rates of workers 0 and {worker} differ: {first_rates} and {its_rates}. Give a "
                "scheduler such as ReduceLROnPlateau the same figure on every worker, as fleet.mean(losses) is"
            )
    if all(weights == first_weights for _, weights in reports) and all(each.is_cpu for each in parameters.values()):
        return
    changed = []
    for name, parameter in parameters.items():
        first = parameter.detach().clone(memory_format=torch.contiguous_format)
        comm.broadcast(first.view(-1).view(torch.uint8), _WHAT)
        if not _within_rounding(parameter, first):
            changed.append(name)
        elif not torch.equal(parameter, first):
            parameter.copy_(first)
    for worker, names in enumerate(comm.all_gather_json(changed[:1], _WHAT)):
        if names:
            raise ConfigError(
                f"the weights of workers 0 and {worker} differ in {names[0]}. Outside optimizer.step(), change "
                "or load parameters in the same way on every worker, or before fleet.distributed_model. "
                "An nn.Embedding with max_norm changes its own"
            )


def _within_rounding(own: torch.Tensor, first: torch.Tensor) -> bool:
    if not own.is_floating_point() or not own.numel():
        return torch.equal(own, first)
    tolerance = _ROUNDING * torch.finfo(own.dtype).eps * float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(own, first, rtol=0, atol=tolerance, equal_nan=True)
