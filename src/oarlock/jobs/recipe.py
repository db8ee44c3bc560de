"""Builds a job's model, and rebuilds a model from what is stored beside its weights."""

import dataclasses
import functools
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from oarlock import models
from oarlock.checkpoint import Reader
from oarlock.data import HASH_NAMES, Batch, Schema
from oarlock.errors import ConfigError, NewerFormatError, StoreError
from oarlock.jobs import modules
from oarlock.jobs.config import RECORD, Job, Table
from oarlock.jobs.modules import Maker
from oarlock.jobs.warm_start import stored_job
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


class Blank(NamedTuple):
    """A stored model without its weights. `job` is None for one that a script saved."""

    model: torch.nn.Module
    schema: Schema
    format: str
    job: Job | None


def build(job: Job, transforms: Transforms, maker: Maker | None) -> torch.nn.Module:
    """A new model. Its first weights are drawn from torch's random state. `maker` is the user's class, if any."""
    schema, config = job.data.to_schema(), job.model
    table = functools.partial(SparseEmbedding, seed=job.train.seed, **job.table.arguments())
    if maker is not None:
        # Only the keys that the job sets, so that the class's own defaults hold.
        keys = config.model_dump(exclude={"name", "arguments"}, exclude_unset=True)
        offered = {"schema": schema, "table": table, "transform": transforms.dense}
        model = modules.make(maker, offered | keys, config.arguments or {})
        kept = any(isinstance(part, models.DenseTransform) for part in model.modules())
        if modules.asks_for(maker, "transform") and not kept:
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
    match config.name:
        case "lr":
            return models.LR(inputs)
        case "fm":
            return models.FM(inputs, config.dim)
        case "dnn":
            return models.DNN(inputs, config.dim, hidden)
        case "wide_deep":
            return models.WideDeep(inputs, config.dim, hidden)
        case "deepfm":
            return models.DeepFM(inputs, config.dim, hidden)
        case _:
            return models.DCN(inputs, config.dim, hidden, config.cross_layers)


def named_class(job: Job) -> Maker | None:
    """The user's class, for a job that the user has given."""
    if job.model.file is None:
        return None
    maker = modules.find(job.model.name)
    usual = vars(Table(pooling="sum"))
    idle = [key for key, value in job.table if value not in (None, usual[key]) and not key.startswith("shrink_")]
    if idle and not modules.asks_for(maker, "table"):
        raise ConfigError(
            f"table.{idle[0]} would do nothing, because {job.model.name} makes its own tables. Remove the key, "
            "or give the class a parameter `table`, and call table(dim) in place of SparseEmbedding(dim)"
        )
    return maker


def meta(job: Job, transforms: Transforms, chosen: list[str], files: dict[str, Any]) -> dict[str, Any]:
    """What to store with a model: enough to rebuild it.

    `chosen` names the keys that were picked from the data, and `files` holds the data's fingerprints.
    """
    record = {
        "job": job.redacted().to_dict(),
        "chosen": chosen,
        "files": files,
        "hash": HASH_NAMES[max(HASH_NAMES)],
        **transforms.record(),
    }
    return {RECORD: record}


def locate(path: str | os.PathLike[str]) -> Path:
    """A model's folder, given that or its run's."""
    return Path(path, "model") if Path(path, "model").is_dir() else Path(path)


def rebuild(reader: Reader, module: torch.nn.Module | Maker | None) -> Blank:
    """A model that the stored weights may fit. The only code of the user's that runs is `module`."""
    path, inputs = reader.path, reader.manifest.inputs
    if (job := stored_job(reader)) is not None:
        schema, format = job.data.to_schema(), str(job.data.format)
    elif inputs is not None:
        try:
            schema, format = Schema(**inputs.columns), inputs.format
        except TypeError as error:
            raise NewerFormatError(f"{path} has a schema that this Oarlock lacks ({error}); upgrade it") from None
    else:
        raise StoreError(
            f"{path} has no schema, because it was not trained on the batches of an Oarlock dataset; "
            "load it in Python with fleet.load(path, module)"
        )
    hashed_by = reader.meta[RECORD]["hash"] if inputs is None else inputs.hash
    if hashed_by not in HASH_NAMES.values():
        raise NewerFormatError(f"{path} hashes ids with {hashed_by}, which this Oarlock lacks; upgrade it")
    if job is not None and job.model.file is None:
        if module is not None:
            raise ConfigError(f"{path} holds the built-in model {job.model.name}, so it takes no module")
    elif module is None:
        name, lead = ("FILE.py:CLASS", "Give") if job is None else (job.model.name, "If you trust this file, give")
        raise ConfigError(
            f"{path} needs the code of its module, and a stored model never runs code that you do not name. "
            f"{lead} --module {shlex.quote(name)}, or Predictor(path, module={name!r})"
        )
    if isinstance(module, torch.nn.Module):
        return Blank(module, schema, format, job)
    with torch.random.fork_rng(devices=[]):  # Loading a model leaves the caller's random numbers alone.
        if job is not None:
            return Blank(build(job, Transforms.stored(reader.meta[RECORD], schema), module), schema, format, job)
        assert module is not None
        return Blank(modules.make(module, {"schema": schema}, {}), schema, format, None)
