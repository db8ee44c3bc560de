"""A model remembers the schema of the batches that train it, so that it can be stored with the weights."""

from collections.abc import Iterable

import torch

from oarlock.data import HASH_NAME
from oarlock.data.batch import Batch
from oarlock.data.slots import Slots
from oarlock.store.manifest import Inputs, Manifest

# Either `Inputs`, or the schema and format that they are made from when they are needed.
_ATTRIBUTE = "_oarlock_inputs"


def note(model: torch.nn.Module, arguments: Iterable[object]) -> None:
    """Look at what a model is being trained on."""
    for argument in arguments:
        slots = argument.sparse if isinstance(argument, Batch) else argument
        if isinstance(slots, Slots) and (origin := (slots if slots._root is None else slots._root)._origin):
            vars(model)[_ATTRIBUTE] = origin
            return


def of(model: torch.nn.Module) -> Inputs | None:
    known = getattr(model, _ATTRIBUTE, None)
    if isinstance(known, Inputs | None):
        return known
    schema, format = known
    return Inputs(columns=schema.to_dict(), format=format, hash=HASH_NAME)


def restore(model: torch.nn.Module, stored: Manifest) -> None:
    if stored.inputs is not None:
        vars(model)[_ATTRIBUTE] = stored.inputs
