"""The feed-forward network inside the deep models."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from oarlock.errors import ConfigError
from oarlock.nn.dropout import RowDropout
from oarlock.parallel.layers import spans_workers


@dataclasses.dataclass(frozen=True)
class Hidden:
    """The hidden layers of a network. Each is linear, then batch norm if asked, ReLU, and dropout if asked."""

    widths: Sequence[int]
    dropout: float = 0.0
    batch_norm: bool = False

    def after(self, width: int) -> list[torch.nn.Module]:
        """What follows a linear layer of this width."""
        norm: list[torch.nn.Module] = [_BatchNorm(width)] if self.batch_norm else []
        drop: list[torch.nn.Module] = [RowDropout(self.dropout)] if self.dropout else []
        return [*norm, torch.nn.ReLU(inplace=True), *drop]

    def layers(self, width: int) -> list[torch.nn.Module]:
        """All of them, over an input of this width."""
        sizes = itertools.pairwise([width, *self.widths])
        return [layer for before, after in sizes for layer in (torch.nn.Linear(before, after), *self.after(after))]

    def split(self) -> tuple["Hidden", "Hidden"]:
        """The layers of experts, and those of the towers above them: the last, unless it is the only one."""
        if not self.widths:
            raise ConfigError("a mixture of experts needs hidden layers; give model.hidden a width, as in [64]")
        cut = max(len(self.widths) - 1, 1)
        return dataclasses.replace(self, widths=self.widths[:cut]), dataclasses.replace(self, widths=self.widths[cut:])


class Tower(torch.nn.Module):
    """Hidden layers and a linear output, over embeddings and dense values side by side.

    The first layer has one weight matrix for each of the two inputs. That equals a layer over their
    concatenation, without copying the embeddings on the way in and their gradient on the way back.
    """

    def __init__(self, sparse: int, dense: int, hidden: Hidden, outputs: int) -> None:
        super().__init__()
        widths = [*hidden.widths, outputs]
        first = torch.nn.Linear(sparse + dense, widths[0])
        weight = first.weight.detach()
        self.sparse_weight = torch.nn.Parameter(weight[:, :sparse].clone()) if sparse else None
        self.dense_weight = torch.nn.Parameter(weight[:, sparse:].clone()) if dense else None
        self.bias = first.bias
        self.rest = torch.nn.Sequential()
        for before, after in itertools.pairwise(widths):
            for layer in [*hidden.after(before), torch.nn.Linear(before, after)]:
                self.rest.append(layer)
        if hidden.batch_norm:
            # Batch norm cancels these. Their gradients are rounding errors, which Adam would turn into whole steps.
            biases = [self.bias, *(layer.bias for layer in self.rest if isinstance(layer, torch.nn.Linear))]
            for bias in biases[:-1]:
                bias.requires_grad_(False)

    def forward(self, fields: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        """`[rows, slots, dim]` and `[rows, width]` to `[rows, outputs]`."""
        total: torch.Tensor = self.bias
        if self.dense_weight is not None:
            total = functional.linear(dense, self.dense_weight, total)
        if self.sparse_weight is not None:
            # Adding in place spares a copy of the widest activation, but autocast leaves such operators alone.
            in_place = total is not self.bias and total.dtype == fields.dtype == self.sparse_weight.dtype
            total = (torch.Tensor.addmm_ if in_place else torch.addmm)(total, fields.flatten(1), self.sparse_weight.t())
        logits: torch.Tensor = self.rest(total)
        return logits

    @torch.no_grad()
    def start_at(self, logits: torch.Tensor) -> None:
        """Give about these outputs. The last weights shrink, but with zeros no other layer would get a gradient."""
        last: Any = self.rest[-1] if self.rest else self
        last.bias.copy_(logits)
        if self.rest:
            last.weight.mul_(0.2)

    def feature_axes(self) -> dict[str, tuple[str, ...]]:
        return {"sparse_weight": ("", "slots"), "dense_weight": ("", "dense")}


class Mixture(torch.nn.Module):
    """Experts over embeddings and dense values, and gates. Each of `choices` lists the experts that one gate mixes."""

    def __init__(self, sparse: int, dense: int, hidden: Hidden, experts: int, choices: list[list[int]]) -> None:
        super().__init__()
        first, *rest = hidden.widths
        self.choices = choices
        self._sizes = [first] * experts + [len(choice) for choice in choices]
        # One product gives every expert's first layer and every gate.
        self.first = Tower(sparse, dense, Hidden([]), sum(self._sizes))
        later = dataclasses.replace(hidden, widths=rest)
        self.experts = torch.nn.ModuleList(
            torch.nn.Sequential(*hidden.after(first), *later.layers(first)) for _ in range(experts)
        )

    def forward(self, fields: torch.Tensor, dense: torch.Tensor) -> list[torch.Tensor]:
        """Each gate's mixture."""
        parts = self.first(fields, dense).split(self._sizes, 1)
        outputs = [expert(part.clone()) for expert, part in zip(self.experts, parts, strict=False)]
        return self.mix(outputs, parts[len(outputs) :], self.choices)

    @staticmethod
    def mix(experts: list[torch.Tensor], gates: Sequence[torch.Tensor], choices: list[list[int]]) -> list[torch.Tensor]:
        return [
            (gate.softmax(1).unsqueeze(2) * torch.stack([experts[k] for k in choice], 1)).sum(1)
            for gate, choice in zip(gates, choices, strict=True)
        ]


def heads(width: int, hidden: Hidden, count: int) -> torch.nn.ModuleList:
    """Networks with one output each."""
    last = [width, *hidden.widths][-1]
    return torch.nn.ModuleList(
        torch.nn.Sequential(*hidden.layers(width), torch.nn.Linear(last, 1)) for _ in range(count)
    )


class Linear(torch.nn.Module):
    """The first-order term, `bias + w·x`. The weights of the ids are in the table; the rest start at zero."""

    def __init__(self, dense: int, outputs: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(outputs, dense)) if dense else None
        self.bias = torch.nn.Parameter(torch.zeros(outputs))

    def forward(self, ids: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        """Add the term of the dense columns to `ids`, the `[rows, outputs]` sum of the ids' weights."""
        return ids + (self.bias if self.weight is None else functional.linear(dense, self.weight, self.bias))

    def feature_axes(self) -> dict[str, tuple[str, ...]]:
        return {"weight": ("", "dense")}


class _BatchNorm(torch.nn.BatchNorm1d):
    """Batch norm that uses its running statistics for a batch of one row, which has no variance."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training or len(input) > 1 or spans_workers(self):
            return super().forward(input)
        return functional.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
