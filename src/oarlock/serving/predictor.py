"""Scores raw values from memory, in a service."""

import os
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.checkpoint import Reader
from oarlock.checkpoint.chain import Chain
from oarlock.data import Schema, from_columns
from oarlock.data.parsing.spelling import Spelling
from oarlock.errors import ConfigError, StoreError
from oarlock.jobs import modules
from oarlock.jobs.evaluation import label_shape, probabilities
from oarlock.jobs.modules import ModuleClass
from oarlock.run import saving
from oarlock.serving import loading
from oarlock.serving.tables import ServedRows, copy_with


class _Version(NamedTuple):
    """All that a request reads. Nothing in it ever changes: an update puts another in its place."""

    id: str | None
    architecture: loading.Architecture
    unlabelled: Schema
    spelling: Spelling | None
    tables: Mapping[str, ServedRows]
    model: torch.nn.Module


class Predictor:
    """A stored model in this process. It needs no `fleet.init`, server or job file, and threads may share it.

    Args:
        path: The folder of a model, of its run, or of a delta, which is read with its whole chain.
        module: The code of a model that is not built in: a module, which is copied and left as it is, its
            class, or `"file.py:Class"`. Its `forward` takes a `Batch` and returns logits.

    Examples:
        >>> predictor = oarlock.Predictor("runs/ten_rows/model")  # or Predictor("exports/000000", module=Net())
        >>> predictor.predict({"user": ["ann", "new"], "item": [7, 9], "price": [3.5, None]}).shape
        (2,)
    """

    def __init__(self, path: str | os.PathLike[str], module: torch.nn.Module | ModuleClass | str | None = None) -> None:
        if isinstance(module, torch.nn.Module):
            module = copy_with(module, {})
        elif isinstance(module, str):
            module = modules.find(module)
        elif module is not None and not callable(module):
            raise ConfigError(f'module is {module!r}; give a torch.nn.Module, its class, or "file.py:Class"')
        self._module = module
        self._updating = threading.Lock()
        self._version = self._load(Chain(loading.locate(path)))

    @property
    def schema(self) -> Schema:
        """The columns that the model was trained on."""
        return self._version.architecture.schema

    @property
    def id(self) -> str | None:
        """Which model is being served: the `id` that `oarlock inspect` shows."""
        return self._version.id

    def predict(self, columns: Any) -> NDArray[np.float64]:
        """Probabilities: `[rows]`, or `[rows, n]` for a list of labels.

        `columns` is a pandas or Arrow table, or a dict from each feature's name to its raw values, one for each
        row. Other columns are ignored. A bad value is a `DataError` that names its row and column.
        """
        version = self._version  # Read once, so that a request sees one model.
        schema = version.architecture.schema
        batch = from_columns(version.unlabelled, columns, version.architecture.format, version.spelling)
        # Ordinary code, such as `x.view(len(x), -1)`, fails on no rows.
        return probabilities(version.model, batch, schema) if len(batch) else np.empty(label_shape(batch, schema))

    def update(self, path: str | os.PathLike[str]) -> None:
        """Go over to the next delta, or to any base. Requests go on meanwhile; each sees the old model or the new.

        A delta that was made from another model than the one being served is a `StoreError`, and so is damage.
        After any error the old model is still served. Both are in memory until the update returns.
        """
        with self._updating:
            old = self._version
            reader = Reader(loading.locate(path))
            if (parent := reader.manifest.parent) is None:
                self._version = self._load(Chain(reader.path))
            elif parent.id == old.id:
                dense = saving.check_fit(reader, old.architecture.model)
                tables = {name: rows.after(reader, name) for name, rows in old.tables.items()}
                self._version = _assemble(reader, old.architecture, dense, tables)
            elif reader.manifest.id != old.id:
                raise StoreError(
                    f"the chain has a gap: {path} is a delta from {os.path.normpath(reader.path / '..' / parent.path)}"
                    ", which is not the model being served. Give the deltas in order, or a base"
                )

    def _load(self, chain: Chain) -> _Version:
        architecture = loading.rebuild(chain.head, self._module)
        dense = saving.check_fit(chain.head, architecture.model)
        tables = {name: ServedRows(chain.head, name, chain.rows(name)) for name in chain.head.manifest.tables}
        return _assemble(chain.head, architecture, dense, tables)


def _assemble(
    reader: Reader, architecture: loading.Architecture, dense: Mapping[str, Any], tables: Mapping[str, ServedRows]
) -> _Version:
    model = copy_with(architecture.model, tables)
    saving.load_dense(model, dense)
    unlabelled = architecture.schema.replace(label=None, positive=None, negative=None, columns=None)
    inputs = reader.manifest.inputs
    spelling = None if inputs is None else Spelling.stored(architecture.schema, inputs.hash, inputs.spelling)
    return _Version(reader.manifest.id, architecture, unlabelled, spelling, tables, model)
