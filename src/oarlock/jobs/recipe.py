"""Builds a job's model, and rebuilds it from what is stored beside its weights."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from oarlock import fleet, models, store
from oarlock.data import HASH_NAME
from oarlock.errors import StoreError
from oarlock.jobs.config import Job
from oarlock.nn import SparseEmbedding


def build(job: Job, dense: models.DenseTransform, weights: models.WeightTransform) -> models.ClickModel:
    """A new model. Its first weights are drawn from torch's random state."""
    schema, config = job.data.to_schema(), job.model
    inputs = models.Inputs(
        slots=len(schema.slot_names),
        dense=dense,
        labels=len(schema.label_names) if schema.many_labels else None,
        table=functools.partial(SparseEmbedding, seed=job.train.seed, **job.table.arguments()),
        count_clicks=job.table.show_click,
        weights=weights,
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
        case "dcn":
            return models.DCN(inputs, config.dim, hidden, config.cross_layers)


def meta(job: Job, model: models.ClickModel, chosen: list[str], files: dict[str, Any]) -> dict[str, Any]:
    """What to store with a model: enough to rebuild it.

    `chosen` names the keys that were picked from the data, and `files` holds the data's fingerprints.
    """
    return {
        "job": job.to_dict(),
        "chosen": chosen,
        "files": files,
        "hash": HASH_NAME,
        "flagged_dense": model.dense.flagged,
        "id_weights": dataclasses.asdict(model.inputs.weights or models.WeightTransform()),
    }


def load(path: Path) -> tuple[Job, models.ClickModel]:
    """Rebuild a saved model, ready to score, from its folder or from its run's."""
    if (path / "model").is_dir():
        path = path / "model"
    stored = store.Reader(path).meta
    if not {"job", "hash", "flagged_dense", "id_weights"} <= stored.keys():
        raise StoreError(f"{path} is not a model from `oarlock train`; load it in Python with fleet.load(path, module)")
    if stored["hash"] != HASH_NAME:
        raise StoreError(f"{path} hashes ids with {stored['hash']}, and this Oarlock with {HASH_NAME}; upgrade it")
    try:
        # How it was trained has no bearing on its scores.
        job = Job.model_validate(stored["job"] | {"strategy": {}})
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"][:2]))
        raise StoreError(f"{path} sets {key} in a way that this Oarlock does not know; upgrade it") from None
    with torch.random.fork_rng(devices=[]):  # Loading a model leaves the caller's random numbers alone.
        dense = models.DenseTransform(job.data.to_schema().dense_width, stored["flagged_dense"])
        model = build(job, dense, models.WeightTransform(**stored["id_weights"]))
    fleet.load(path, model)
    return job, model.eval()
