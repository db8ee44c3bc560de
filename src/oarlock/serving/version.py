"""One version of a served model: all that a request reads."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.checkpoint import Reader
from oarlock.checkpoint.chain import Chain
from oarlock.data import Batch, Schema, from_columns
from oarlock.data.parsing.spelling import Spelling
from oarlock.errors import StoreError
from oarlock.jobs import devices
from oarlock.jobs.data.datasets import without_items
from oarlock.jobs.modules import ModuleClass
from oarlock.metrics.unknown_ids import UnknownIds
from oarlock.models.retrieval.base import Retriever
from oarlock.run import saving
from oarlock.serving import loading
from oarlock.serving.tables import ServedRows, copy_with

Module = torch.nn.Module | ModuleClass | None


class Version:
    """Nothing in it ever changes, so threads may share it. An update puts another in its place."""

    def __init__(
        self, reader: Reader, architecture: loading.Architecture, tables: Mapping[str, ServedRows], device: torch.device
    ) -> None:
        self.device = device
        self.reader = reader
        self.id = reader.manifest.id
        self.architecture = architecture
        self.schema = architecture.schema
        self.tables = tables
        self.model = copy_with(architecture.model, tables)
        saving.load_dense(self.model, saving.check_fit(reader, architecture.model))
        self.model.to(device)
        self.unknown_ids = UnknownIds(self.model, self.schema.slot_names)
        self.objective = architecture.objective
        self._features = _without_labels(self.schema)
        self._query_features = self._features
        if isinstance(self.model, Retriever):
            assert architecture.job is not None
            self._query_features = _without_labels(without_items(architecture.job).to_schema())
            self.model.all_vectors()  # Now, so that no request waits for them.
        inputs = reader.manifest.inputs
        self.spelling = None if inputs is None else Spelling.stored(self.schema, inputs.hash, inputs.spelling)
        traits = [trait for slot in inputs.spelling.values() for trait in slot] if inputs else []
        # Whether parsing checks that codes or dates are spelled as in training. It judges a column as a whole.
        self.checks_columns = any(trait.startswith(("padded", "ISO date")) or "%" in trait for trait in traits)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], module: Module, device: str, shared_folder: Path | None = None
    ) -> "Version":
        """A model, a run's model, or a delta with its whole chain. The tables stay on the host, whatever the device."""
        chosen = devices.choose(device)
        chain = Chain(loading.locate(path))
        base, *deltas = chain.links
        architecture = loading.rebuild(chain.head, module)
        saving.check_fit(chain.head, architecture.model)
        for delta in deltas:  # They are small, and damage in one should not cost the reading of the base.
            delta.verify(lambda: None)
        tables = {name: ServedRows.load(base, name, shared_folder) for name in chain.head.manifest.tables}
        for delta in deltas:
            tables = {name: rows.after(delta, name) for name, rows in tables.items()}
        return cls(chain.head, architecture, tables, chosen)

    def after(self, delta: Reader) -> "Version":
        """This version with the next delta applied."""
        parent = delta.manifest.parent
        assert parent is not None
        if parent.id == self.id:
            saving.check_fit(delta, self.architecture.model)
            tables = {name: rows.after(delta, name) for name, rows in self.tables.items()}
            return Version(delta, self.architecture, tables, self.device)
        if delta.manifest.id == self.id:
            return self
        raise StoreError(
            f"the chain has a gap: {delta.path} is a delta from {os.path.normpath(delta.path / '..' / parent.path)}"
            ", which is not the model being served. Give the deltas in order, or a base"
        )

    @property
    def input_schema(self) -> Schema:
        """The features that a plain request has."""
        return self._features if self.objective.valued else self._query_features

    def parse(self, columns: Any, top: int | None = None) -> Batch:
        """`top` is what `objective.top_count` gave."""
        schema = self._features if top is None else self._query_features
        return from_columns(schema, columns, self.architecture.format, self.spelling)

    def score(self, batch: Batch, top: int | None = None) -> NDArray[Any]:
        if not len(batch) and top is None:  # Ordinary code, such as `x.view(len(x), -1)`, fails on no rows.
            return np.empty(self.objective.shape(0))
        return self.objective.predict(self.model, batch, top)


def _without_labels(schema: Schema) -> Schema:
    return schema.replace(label=None, positive=None, negative=None, continuous=(), nullable=(), columns=None)
