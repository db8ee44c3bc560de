"""Sharding stage 3: torch's FSDP2 splits the parameters and their gradients between workers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from oarlock.errors import ConfigError
from oarlock.nn.context import Backward
from oarlock.parallel import recompute
from oarlock.parallel.exchange.reducers import Notes, Reducer
from oarlock.parallel.exchange.sharding import is_sharded
from oarlock.parallel.loss.weighting import EXCHANGE
from oarlock.parallel.replica import Replica
from oarlock.profiler import phases
from oarlock.runtime import comm
from oarlock.runtime.world import world


class FullySharded(Reducer):
    """FSDP2, with its two collectives run by us, which gives them row weights and our deadlines."""

    def __init__(self, replica: Replica, on_gradient: Callable[[], None]) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise ConfigError(
                "sharding 3 needs torch 2.13: earlier ones crash when workers use different parameters. "
                "Upgrade torch, or use sharding 1"
            )
        super().__init__(lambda: replica.parameters)
        model = replica.model
        before = dict(model.named_parameters())
        if scalars := [name for name, parameter in before.items() if not parameter.ndim]:
            raise ConfigError(f"sharding 3 cannot split {scalars[0]}, which has no dimensions; give it the shape [1]")
        self._on_gradient = on_gradient
        self._fault = False
        self._used: set[str] = set()
        self._watched: set[str] = set()
        self._had_gradient: set[str] = set()
        units = recompute.named(model, replica.strategy.sharding_units, "sharding_units")
        _check_ties(model, units)
        mesh = init_device_mesh(next((p.device.type for p in before.values()), "cpu"), (comm.size(),))
        for module in [*reversed(units), model]:
            unit: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True)
            unit.set_custom_all_gather(_Collective(self._gather))
            unit.set_custom_reduce_scatter(_Collective(self._scatter))
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_reduce_scatter_unused_params(True, recurse=False)
            module.register_forward_pre_hook(self._watch_use)
        self._model = model
        model.register_forward_pre_hook(_wait_for_all, prepend=True)
        replica.replaced = {before[name]: parameter for name, parameter in model.named_parameters()}

    def begin(self, current: Backward) -> None:
        super().begin(current)
        self._fault = False
        # A gradient from an earlier backward pass stays.
        self._had_gradient = {name for name, parameter in self._parameters().items() if parameter.grad is not None}

    def finish(self, own: Notes, meanwhile: object) -> list[Notes]:
        parameters = self._parameters()
        used = torch.tensor([self._pass.rows > 0 and name in self._used for name in parameters], dtype=torch.float32)
        self._used = set()
        comm.all_reduce(used, what=EXCHANGE)
        for (name, parameter), is_used in zip(parameters.items(), used.tolist(), strict=True):
            # FSDP has given it zeros, on which momentum and weight decay would act.
            if not is_used and name not in self._had_gradient:
                parameter.grad = None
        table = torch.zeros(comm.size(), len(own.numbers()))
        table[comm.index()] = torch.tensor(own._replace(dense_fault=self._fault).numbers())
        comm.all_reduce(table, what="a check for NaN")
        return [Notes.of(row) for row in table.tolist()]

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
            world.peers.groups.run(functools.partial(dist.all_gather, pieces, own), "gathering sharded parameters")

    def _scatter(self, output: torch.Tensor, gradients: torch.Tensor) -> None:
        assert world.peers is not None
        self._on_gradient()
        if self._pass.rows:
            gradients.mul_(self._pass.share)
        else:
            gradients.zero_()
        if not gradients.sum().isfinite():
            self._fault = True
        # Gloo's own reduce-scatter is a whole all-reduce, which sends twice the bytes.
        received = torch.empty_like(gradients)
        with phases.during(phases.ALL_REDUCE):
            world.peers.groups.run(functools.partial(dist.all_to_all_single, received, gradients), EXCHANGE)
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


def _wait_for_all(model: torch.nn.Module, _: object) -> None:
    """If one worker evaluated alone, its gathers would pair with the others' training, and Gloo would abort."""
    kind = "training" if model.training and torch.is_grad_enabled() else "scoring"
    with phases.during(phases.PEERS):
        comm.barrier(f"a {kind} forward under sharding 3")


class _Collective:
    """The interface that FSDP2 asks of a custom collective."""

    def __init__(self, run: Any) -> None:
        self._run = run

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: object) -> None:
        self._run(output_tensor, input_tensor)
