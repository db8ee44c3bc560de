"""Rebuilds a model's modules from what is stored beside its weights."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

import torch

from oarlock.checkpoint import Reader
from oarlock.data import HASH_NAMES, Schema
from oarlock.errors import ConfigError, NewerFormatError, StoreError
from oarlock.jobs import building, modules
from oarlock.jobs.config import RECORD, Job
from oarlock.jobs.modules import ModuleClass
from oarlock.jobs.warm_start import stored_job
from oarlock.tasks.objective import Objective


class Architecture(NamedTuple):
    """A stored model without its weights. `job` is None for one that a script saved."""

    model: torch.nn.Module
    schema: Schema
    format: str
    job: Job | None
    objective: Objective


def locate(path: str | os.PathLike[str]) -> Path:
    """A model's folder, given that or its run's."""
    return Path(path, "model") if Path(path, "model").is_dir() else Path(path)


def rebuild(reader: Reader, module: torch.nn.Module | ModuleClass | None) -> Architecture:
    """A model that the stored weights may fit. The only code of the user's that runs is `module`."""
    job = stored_job(reader)
    schema, format = _columns(reader, job)
    if job is not None and job.model.file is None:
        if module is not None:
            raise ConfigError(f"{reader.path} holds the built-in model {job.model.name}, so it takes no module")
    elif module is None:
        name = "FILE.py:CLASS" if job is None else job.model.name
        give = "Give" if job is None else "If you trust this file, give"
        raise ConfigError(
            f"{reader.path} needs the code of its module, and a stored model never runs code that you do not name. "
            f"{give} --module {shlex.quote(name)}, or Predictor(path, module={name!r})"
        )
    with torch.random.fork_rng(devices=[]):  # Loading a model leaves the caller's random numbers alone.
        if isinstance(module, torch.nn.Module):
            model = module
        elif job is not None:
            model = building.build(job, building.Transforms.stored(reader.meta[RECORD], schema), module)
        else:
            assert module is not None
            model = modules.make(module, {"schema": schema}, {})
    if job is None:
        return Architecture(model, schema, format, job, Objective.of(schema))
    objective = building.objective(job, reader.meta[RECORD].get("label_scales", {}), model)
    return Architecture(model, schema, format, job, objective)


def _columns(reader: Reader, job: Job | None) -> tuple[Schema, str]:
    """The schema and the format of the training data."""
    inputs = reader.manifest.inputs
    if job is None and inputs is None:
        raise StoreError(
            f"{reader.path} has no schema, because it was not trained on the batches of an Oarlock dataset; "
            "load it in Python with fleet.load(path, module)"
        )
    id_hash = reader.meta[RECORD]["hash"] if inputs is None else inputs.hash
    if id_hash not in HASH_NAMES.values():
        raise NewerFormatError(f"{reader.path} hashes ids with {id_hash}, which this Oarlock lacks; upgrade it")
    if job is not None:
        return job.to_schema(), str(job.data.format)
    assert inputs is not None
    try:
        return Schema(**inputs.columns), inputs.format
    except TypeError as error:
        raise NewerFormatError(f"{reader.path} has a schema that this Oarlock lacks ({error}); upgrade it") from None
