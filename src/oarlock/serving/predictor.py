"""Scores raw values from memory, in a service."""

import os
import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.checkpoint import Reader
from oarlock.data import Schema
from oarlock.errors import ConfigError
from oarlock.jobs import modules
from oarlock.jobs.modules import ModuleClass
from oarlock.models.retrieval.base import Retriever
from oarlock.serving import loading
from oarlock.serving.tables import copy_with
from oarlock.serving.version import Version


class Predictor:
    """A stored model in this process. It needs no `fleet.init`, server or job file, and threads may share it.

    Args:
        path: The folder of a model, of its run, or of a delta, which is read with its whole chain.
        module: The code of a model that is not built in: a module, which is copied and left as it is, its
            class, or `"file.py:Class"`. Its `forward` takes a `Batch` and returns logits.
        device: Where the network runs: "cpu", "cuda", or "auto" for a GPU if there is one. Tables stay on the host.

    Examples:
        >>> predictor = oarlock.Predictor("runs/ten_rows/model")  # or Predictor("exports/000000", module=Net())
        >>> predictor.predict({"user": ["ann", "new"], "item": [7, 9], "price": [3.5, None]}).shape
        (2,)
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        module: torch.nn.Module | ModuleClass | str | None = None,
        *,
        device: str = "auto",
    ) -> None:
        if isinstance(module, torch.nn.Module):
            module = copy_with(module, {})
        elif isinstance(module, str):
            module = modules.find(module)
        elif module is not None and not callable(module):
            raise ConfigError(f'module is {module!r}; give a torch.nn.Module, its class, or "file.py:Class"')
        self._module = module
        self._updating = threading.Lock()
        self._version = Version.load(path, module, device)

    @property
    def schema(self) -> Schema:
        """The columns that the model was trained on."""
        return self._version.schema

    @property
    def id(self) -> str | None:
        """Which model is being served: the `id` that `oarlock inspect` shows."""
        return self._version.id

    def predict(self, columns: Any, *, top: int | None = None) -> NDArray[Any]:
        """Probabilities, or values for a continuous label: `[rows]`, or `[rows, n]` for a list of labels.

        `columns` is a pandas or Arrow table, or a dict from each feature's name to its raw values, one for each
        row. Other columns are ignored. A bad value is a `DataError` that names its row and column.

        Args:
            top: For a retrieval model, give the text of each row's best ids, `[rows, top]`, leaving out its history.
                It is 10 if the model has no other task.
        """
        version = self._version  # Read once, so that a request sees one model.
        top = version.objective.top_count(top)
        return version.score(version.parse(columns, top), top)

    def query_vectors(self, columns: Any) -> NDArray[np.float32]:
        """A retrieval model's vector for each row. Its dot product with an item's vector is that item's score."""
        version = self._version
        batch = version.parse(columns, version.objective.top_count(1))
        return np.asarray(version.objective.run(version.model, batch).queries.float().cpu().numpy())

    def item_vectors(self) -> tuple[list[str], NDArray[np.float32]]:
        """The text of every id that a retrieval model can give, and their vectors, as for a nearest-neighbour index."""
        version = self._version
        version.objective.top_count(1)  # Raises unless it is a retrieval model.
        assert isinstance(version.model, Retriever)
        return version.model.catalogue.texts().to_pylist(), version.model.all_vectors().cpu().numpy().copy()

    def update(self, path: str | os.PathLike[str]) -> None:
        """Go over to the next delta, or to any base. Requests go on meanwhile; each sees the old model or the new.

        A delta that was made from another model than the one being served is a `StoreError`, and so is damage.
        After any error the old model is still served. A delta costs time and memory in proportion to its own size.
        """
        with self._updating:
            reader = Reader(loading.locate(path))
            if reader.manifest.parent is None:
                self._version = Version.load(reader.path, self._module, self._version.device.type)
            else:
                self._version = self._version.after(reader)
