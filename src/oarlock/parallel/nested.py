"""The tensors within a model's inputs and outputs.

Torch's own trees stop at dataclasses, and at a `UserDict` such as the one that a tokenizer returns.
"""

import collections
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from oarlock.data.batch import Batch
from oarlock.data.slots import Slots


def leaves(value: Any) -> list[Any]:
    found = []
    for leaf in tree_leaves(value):
        found += leaves(fields) if (fields := _fields(leaf)) else [leaf]
    return found


def replace(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to its leaves. If none changes it is not copied, since a model may fill it."""
    old, shape = tree_flatten(value)
    new = [_replace_within(function, leaf) for leaf in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else tree_unflatten(new, shape)


def replace_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    return replace(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def _replace_within(function: Callable[[Any], Any], leaf: Any) -> Any:
    if not (fields := _fields(leaf)):
        return function(leaf)
    if (changed := replace(function, fields)) is not fields:
        leaf = copy.copy(leaf)
        for name, value in changed.items():
            object.__setattr__(leaf, name, value)  # A dataclass may be frozen.
    return leaf


def _fields(leaf: Any) -> dict[str, Any]:
    if isinstance(leaf, torch.Tensor | Batch | Slots | torch.nn.Module | type):
        return {}
    if isinstance(leaf, collections.UserDict):
        return {"data": leaf.data}
    if dataclasses.is_dataclass(leaf):
        return {field.name: getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)}
    return {}
