"""Builds a job's model."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from oarlock import models
from oarlock.data import Batch, Schema
from oarlock.errors import ConfigError
from oarlock.jobs import modules
from oarlock.jobs.config import BUILT_IN, Job, Table
from oarlock.jobs.modules import ModuleClass
from oarlock.nn import SparseEmbedding


class Transforms(NamedTuple):
    """What is fitted to a sample of the data before training."""

    dense: models.DenseTransform
    weights: models.WeightTransform

    @classmethod
    def fit(cls, sample: Batch) -> "Transforms":
        return cls(models.DenseTransform.fit(sample.dense), models.WeightTransform.fit(sample.sparse))

    @classmethod
    def stored(cls, record: Mapping[str, Any], schema: Schema) -> "Transforms":
        """The dense transform has only its shape: its terms come with the model's weights."""
        dense = models.DenseTransform(schema.dense_width, record["flagged_dense"])
        return cls(dense, models.WeightTransform(record["id_weights"]["fitted"], record["id_weights"]["scale"]))

    def record(self) -> dict[str, Any]:
        """What `stored` takes."""
        return {"flagged_dense": self.dense.flagged, "id_weights": dataclasses.asdict(self.weights)}


def build(job: Job, transforms: Transforms, user_class: ModuleClass | None) -> torch.nn.Module:
    """A new model. Its first weights are drawn from torch's random state."""
    schema = job.data.to_schema()
    config = job.model
    table = functools.partial(SparseEmbedding, seed=job.train.seed, **job.table.arguments())
    if user_class is not None:
        # Only the keys that the job sets, so that the class's own defaults hold.
        keys = config.model_dump(exclude={"name", "arguments"}, exclude_unset=True)
        offered = {"schema": schema, "table": table, "transform": transforms.dense}
        model = modules.make(user_class, offered | keys, config.arguments or {})
        kept = any(isinstance(part, models.DenseTransform) for part in model.modules())
        if modules.asks_for(user_class, "transform") and not kept:
            raise ConfigError(f"{config.name} must keep `transform` as an attribute, or it would not be stored")
        return model
    inputs = models.Inputs(
        slots=len(schema.slot_names),
        dense=transforms.dense,
        labels=len(schema.label_names) if schema.has_label_list else None,
        table=table,
        count_clicks=job.table.show_click,
        weights=transforms.weights,
    )
    hidden = models.Hidden(config.hidden, config.dropout, config.batch_norm)
    built_in = getattr(models, BUILT_IN[config.name].class_name)
    return modules.make(built_in, dict(config) | {"inputs": inputs, "hidden": hidden}, {})


def user_class(job: Job) -> ModuleClass | None:
    """The class that `model.name` names, if it is not built in. `job` must come from the user, since a file is run."""
    if job.model.file is None:
        return None
    found = modules.find(job.model.name)
    usual = dict(Table(pooling="sum"))
    changed = [key for key, value in job.table if value not in (None, usual[key]) and not key.startswith("shrink_")]
    if changed and not modules.asks_for(found, "table"):
        raise ConfigError(
            f"table.{changed[0]} would do nothing, because {job.model.name} makes its own tables. Remove the key, "
            "or give the class a parameter `table`, and call table(dim) in place of SparseEmbedding(dim)"
        )
    return found
