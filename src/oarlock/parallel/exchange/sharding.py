"""Splitting dense state between workers: ZeroRedundancyOptimizer for stage 1, FSDP2 for stage 3.

Stored state is always whole, so a checkpoint does not depend on the stage or on the number of workers.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from oarlock.checkpoint import tree
from oarlock.errors import ConfigError
from oarlock.nn.context import Backward
from oarlock.parallel import recompute
from oarlock.parallel.exchange.reducers import Notes, Reducer
from oarlock.parallel.replica import Replica
from oarlock.profiler import phases
from oarlock.runtime import comm
from oarlock.runtime.world import world


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(values: Any) -> Any:
    """Gather the sharded tensors among `values`. Every worker calls this."""
    return tree_map_only(torch.Tensor, lambda x: x.full_tensor().cpu() if is_sharded(x) else x, values)


def like(model: Any, value: Any) -> Any:
    """`value`, which every worker has whole, sharded as `model` is if it has that shape."""
    if not is_sharded(model) or not isinstance(value, torch.Tensor) or value.shape != model.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)


def split_optimizer(plain: torch.optim.Optimizer) -> torch.optim.Optimizer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def build(groups: list[dict[str, Any]], **_: object) -> torch.optim.Optimizer:
        # Each group carries all its settings, whereas a constructor need not accept all its own defaults.
        return type(plain)(groups, **{key: value for key, value in plain.defaults.items() if key in accepted})

    accepted = inspect.signature(type(plain)).parameters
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
    state: dict[str, Any] = whole(
        torch.optim.Optimizer.state_dict(optimizer) if hasattr(optimizer, "optim") else optimizer.state_dict()
    )
    if hasattr(optimizer, "optim"):  # ZeRO's own consolidation pickles.
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        own = {k: optimizer.optim.state[p] for k, p in enumerate(parameters) if p in optimizer.optim.state}
        pieces = comm.all_gather_arrays(
            np.frombuffer(tree.pack(own, "optimizer"), np.uint8), "gathering optimizer state"
        )
        state["state"] = dict(sorted(item for piece in pieces for item in tree.unpack(piece.tobytes()).items()))
    return state


def load_optimizer_state(optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = {
        k: {key: like(parameters[k], value) for key, value in entry.items()} for k, entry in stored["state"].items()
    }
    optimizer.load_state_dict({"state": state, "param_groups": stored["param_groups"]})
    if hasattr(optimizer, "optim"):  # ZeRO keeps a second copy, which nothing reads.
        optimizer.state.clear()


class Scattered(Reducer):
    """FSDP2, with its two collectives run by us, which gives them row weights and our deadlines."""

    def __init__(self, replica: Replica) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise ConfigError(
                "sharding 3 needs torch 2.13: earlier ones crash when workers use different parameters. "
                "Upgrade torch, or use sharding 1"
            )
        super().__init__(lambda: replica.parameters)
        model = replica.model
        before = dict(replica.model.named_parameters())
        if scalars := [name for name, parameter in before.items() if not parameter.ndim]:
            raise ConfigError(f"sharding 3 cannot split {scalars[0]}, which has no dimensions; give it the shape [1]")
        self.on_gradient: Callable[[], None] = lambda: None
        self._fault = False
        self._used: set[str] = set()
        self._watched: set[str] = set()
        self._earlier: set[str] = set()
        units = recompute.named(model, replica.strategy.sharding_units, "sharding_units")
        _check_ties(model, units)
        mesh = init_device_mesh(next((p.device.type for p in before.values()), "cpu"), (comm.size(),))
        for module in [*reversed(units), model]:
            unit: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True)
            unit.set_custom_all_gather(_Exchange(self._gather))
            unit.set_custom_reduce_scatter(_Exchange(self._scatter))
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_reduce_scatter_unused_params(True, recurse=False)
            module.register_forward_pre_hook(self._watch_use)
        self._model = model
        model.register_forward_pre_hook(_all_present, prepend=True)
        replica.replaced = {before[name]: parameter for name, parameter in model.named_parameters()}

    def begin(self, current: Backward) -> None:
        super().begin(current)
        self._fault = False
        # A gradient from an earlier backward pass stays.
        self._earlier = {name for name, parameter in self._parameters().items() if parameter.grad is not None}

    def finish(self, own: Notes, meanwhile: object) -> list[Notes]:
        parameters = self._parameters()
        used = torch.tensor([self._pass.rows > 0 and name in self._used for name in parameters], dtype=torch.float32)
        self._used = set()
        comm.all_reduce(used, what="the exchange of gradients")
        for (name, parameter), is_used in zip(parameters.items(), used.tolist(), strict=True):
            # FSDP has given it zeros, on which momentum and weight decay would act.
            if not is_used and name not in self._earlier:
                parameter.grad = None
        table = torch.zeros(comm.size(), len(own))
        table[comm.index()] = torch.tensor(own._replace(dense_fault=self._fault))
        comm.all_reduce(table, what="a check for NaN")
        return [Notes(*row) for row in table.tolist()]

    def _watch_use(self, *_: object) -> None:
        """Called when a unit's parameters are whole. FSDP keeps one tensor for each, which autograd then sees."""
        if len(self._watched) == len(self._parameters()):
            return
        for name, parameter in self._model.named_parameters():
            if name not in self._watched and parameter.requires_grad and not is_sharded(parameter):
                self._watched.add(name)
                parameter.register_post_accumulate_grad_hook(functools.partial(self._note_use, name))

    def _note_use(self, name: str, _: torch.Tensor) -> None:
        self._used.add(name)

    def _gather(self, output: torch.Tensor, own: torch.Tensor) -> None:
        assert world.peers is not None
        pieces = list(output.chunk(comm.size()))
        with phases.during(phases.ALL_REDUCE):
            world.peers.run(functools.partial(dist.all_gather, pieces, own), "gathering sharded parameters")

    def _scatter(self, output: torch.Tensor, gradients: torch.Tensor) -> None:
        assert world.peers is not None
        self.on_gradient()
        if self._pass.rows:
            gradients.mul_(self._pass.share)
        else:
            gradients.zero_()
        if not gradients.sum().isfinite():
            self._fault = True
        # Gloo's own reduce-scatter is a whole all-reduce, which sends twice the bytes.
        received = torch.empty_like(gradients)
        with phases.during(phases.ALL_REDUCE):
            world.peers.run(functools.partial(dist.all_to_all_single, received, gradients), "the exchange of gradients")
        torch.sum(received.view(comm.size(), -1), 0, out=output)


def _check_ties(model: torch.nn.Module, units: Sequence[torch.nn.Module]) -> None:
    """FSDP would split a parameter that two units share into two. `units` has parents first."""
    owners = {module: unit for unit in [model, *units] for module in unit.modules()}
    seen: dict[torch.Tensor, tuple[str, torch.nn.Module]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            first, owner = seen.setdefault(parameter, (name, owners[module]))
            if owner is not owners[module]:
                raise ConfigError(f"{first} and {name} are tied, so sharding_units must keep them in one unit or none")


def _all_present(model: torch.nn.Module, _: object) -> None:
    """If one worker evaluated alone, its gathers would pair with the others' training, and Gloo would abort."""
    with phases.during(phases.PEERS):
        comm.barrier(
            f"a {'training' if model.training and torch.is_grad_enabled() else 'scoring'} forward under sharding 3"
        )


class _Exchange:
    """The shape that FSDP2 asks of a collective."""

    def __init__(self, run: Any) -> None:
        self._run = run

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: object) -> None:
        self._run(output_tensor, input_tensor)
