"""A model remembers how the batches that train it were read, so that this can be stored with the weights."""

from collections.abc import Iterable
from typing import Any

import torch

from oarlock.checkpoint.manifest import Inputs
from oarlock.data import HASH_NAMES
from oarlock.data.batch import Batch
from oarlock.data.datasets.base import Dataset
from oarlock.data.names import listed
from oarlock.data.parsing.spelling import Origin, Spelling
from oarlock.data.schema import Schema
from oarlock.data.slots import Slots
from oarlock.errors import DataError

# The `Inputs` that the model was loaded with, and the `Origin` of the last batch that has trained it since.
_STORED = "_oarlock_inputs"
_ORIGIN = "_oarlock_origin"


def note(model: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
    """Remember how the batch among a forward's `arguments` was read."""
    origin = _origin_of(arguments)
    last = getattr(model, _ORIGIN, None)
    if origin is None or (last is not None and last.spelling is origin.spelling):
        return
    if (earlier := spelling_of(model)) is not None:
        _check_hash(model, arguments, {})
        origin.spelling.follow(earlier)
    vars(model)[_ORIGIN] = origin


def of(model: torch.nn.Module) -> Inputs | None:
    """What to store with a model."""
    if (origin := getattr(model, _ORIGIN, None)) is None:
        return getattr(model, _STORED, None)
    schema, format, spelling = origin
    return Inputs(
        columns=schema.to_dict(), format=format, hash=HASH_NAMES[spelling.version], spelling=spelling.describe()
    )


def restore(model: torch.nn.Module, stored: Inputs | None) -> None:
    """Take over what a model's weights were stored with."""
    if stored is None:
        return
    if stored.hash == HASH_NAMES[1] and _check_hash not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_check_hash, with_kwargs=True)
    vars(model)[_STORED] = stored
    vars(model).pop(_ORIGIN, None)


def spelling_of(model: torch.nn.Module) -> Spelling | None:
    """How values became ids in the data that a model has been trained on, if we know of any."""
    origin: Origin | None = getattr(model, _ORIGIN, None)
    if origin is not None:
        return origin.spelling
    stored = getattr(model, _STORED, None)
    if stored is None or stored.hash not in HASH_NAMES.values():
        return None
    return Spelling.stored(Schema(sparse=list(stored.spelling)), stored.hash, stored.spelling)


def follow(model: torch.nn.Module, data: object) -> None:
    """If `data` is one of our datasets, have it give the ids that the model knows."""
    if isinstance(data, Dataset) and (spelling := spelling_of(model)) is not None:
        data.follow(spelling)


def _origin_of(arguments: Iterable[object]) -> Origin | None:
    for argument in arguments:
        slots = argument.sparse if isinstance(argument, Batch) else argument
        if isinstance(slots, Slots) and (origin := (slots if slots._root is None else slots._root)._origin):
            return origin
    return None


def _check_hash(model: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    """Refuse a batch whose ids come from another hash than the model's. Only a run tells a dataset which to use."""
    origin = _origin_of((*arguments, *named.values()))
    if origin is None or not origin.spelling.respelled or (trained := spelling_of(model)) is None:
        return
    if origin.spelling.version != trained.version:
        raise DataError(
            f"this model has version {trained.version} of the id hash, which gives other ids to some values of "
            f"{listed(sorted(origin.spelling.respelled))}; give the dataset hash_version={trained.version}"
        )
