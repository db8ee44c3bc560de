"""Dense state that is split between workers: by ZeroRedundancyOptimizer in stage 1, and by `fsdp` in stage 3.

Stored state is always whole, so a checkpoint does not depend on the stage or on the number of workers.
"""

import inspect
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from oarlock.checkpoint import tree
from oarlock.errors import ConfigError
from oarlock.runtime import comm


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(values: Any) -> Any:
    """Gather the sharded tensors among `values`. Every worker calls this."""
    return tree_map_only(torch.Tensor, lambda x: x.full_tensor().cpu() if is_sharded(x) else x, values)


def like(template: Any, value: Any) -> Any:
    """`value`, which every worker has whole, sharded as the tensor `template` is if it has that shape."""
    if not is_sharded(template) or not isinstance(value, torch.Tensor) or value.shape != template.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, template.device_mesh, template.placements, src_data_rank=None)


def split_optimizer(plain: torch.optim.Optimizer) -> torch.optim.Optimizer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    accepted = inspect.signature(type(plain)).parameters

    def build(groups: list[dict[str, Any]], **_: object) -> torch.optim.Optimizer:
        # Each group carries all its settings, whereas a constructor need not accept all its own defaults.
        return type(plain)(groups, **{key: value for key, value in plain.defaults.items() if key in accepted})

    if len({parameter.dtype for group in plain.param_groups for parameter in group["params"]}) > 1:
        raise ConfigError("sharding 1 needs all parameters to have one dtype; use amp for mixed precision")
    groups = [dict(group) for group in plain.param_groups]
    split = ZeroRedundancyOptimizer(groups, build, **plain.defaults)  # type: ignore[arg-type]
    if plain.state:  # Adagrad makes its state at once, and an optimizer may have been stepped.
        split.load_state_dict(plain.state_dict())
        plain.state.clear()
    return split


def optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The state dict that the optimizer would have in one process. Every worker calls this."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not hasattr(optimizer, "optim"):  # Which is where ZeRO keeps the optimizer of this worker's parameters.
        stored = optimizer.state_dict()
        return dict(whole(stored)) if any(map(is_sharded, parameters)) else stored
    # ZeRO's own `consolidate_state_dict` would send pickles.
    own = {k: optimizer.optim.state[p] for k, p in enumerate(parameters) if p in optimizer.optim.state}
    pieces = comm.all_gather_arrays(np.frombuffer(tree.pack(own, "optimizer"), np.uint8), "gathering optimizer state")
    state = dict(sorted(item for piece in pieces for item in tree.unpack(piece.tobytes()).items()))
    return torch.optim.Optimizer.state_dict(optimizer) | {"state": state}


def load_optimizer_state(optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = {
        k: {key: like(parameters[k], value) for key, value in entry.items()} for k, entry in stored["state"].items()
    }
    optimizer.load_state_dict({"state": state, "param_groups": stored["param_groups"]})
    if hasattr(optimizer, "optim"):  # ZeRO keeps a second copy, which nothing reads.
        optimizer.state.clear()
