"""Builds a job's model."""

import dataclasses
import functools
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from oarlock.data import Batch, Schema
from oarlock.errors import ConfigError
from oarlock.jobs import modules
from oarlock.jobs.config import Job
from oarlock.jobs.data import catalogue, histories
from oarlock.jobs.modules import ModuleClass
from oarlock.jobs.sections import Table
from oarlock.models.base import Inputs, Model
from oarlock.models.dense import DenseTransform
from oarlock.models.layers import Hidden, Tower
from oarlock.models.retrieval.base import Items
from oarlock.models.retrieval.catalogue import Catalogue
from oarlock.models.weights import WeightTransform
from oarlock.nn import SparseEmbedding
from oarlock.tasks import kinds
from oarlock.tasks.objective import Objective, own_loss

_KINDS = {"bce": kinds.Binary, "mse": kinds.Regression, "softmax": kinds.Retrieval}


class Transforms(NamedTuple):
    """What is fitted to the data before training. `labels` has the mean and the spread of each continuous one."""

    dense: DenseTransform
    weights: WeightTransform
    labels: Mapping[str, list[float]]
    catalogue: Catalogue | None = None

    @classmethod
    def fit(cls, job: Job, sample: Batch) -> "Transforms":
        labels = {}
        unscaled = objective(job, {}, None)
        for task in unscaled.valued:
            values = unscaled.labels(sample, task.name)[unscaled.row_weights(sample, task) > 0].double()
            if isinstance(task, kinds.Regression):
                values = values if len(values) else unscaled.labels(sample, task.name).nan_to_num(0.0).double()
                labels[task.name] = [float(values.mean()), float(values.std(correction=0)) or 1.0]
        widths = unscaled.schema.dense_widths
        buckets = [job.feature(name).buckets or 0 for name, width in widths.items() for _ in range(width)]
        dense = DenseTransform.fit(sample.dense, pieces=job.model.pieces or 0, buckets=buckets)
        return cls(dense, WeightTransform.fit(sample.sparse), labels)

    @classmethod
    def stored(cls, record: Mapping[str, Any], schema: Schema) -> "Transforms":
        """The dense transform and the catalogue have only their shapes. The rest comes with the model's weights."""
        return cls(
            DenseTransform(schema.dense_width, record["flagged_dense"], **record.get("bins", {})),
            WeightTransform(record["id_weights"]["fitted"], record["id_weights"]["scale"]),
            record.get("label_scales", {}),
            Catalogue.blank(record["catalogue"]) if "catalogue" in record else None,
        )

    def record(self) -> dict[str, Any]:
        """What `stored` takes."""
        record: dict[str, Any] = {"flagged_dense": self.dense.flagged, "id_weights": dataclasses.asdict(self.weights)}
        if self.dense.bins:
            record["bins"] = {each.axis: each.counts for each in self.dense.bins}
        if self.labels:
            record["label_scales"] = dict(self.labels)
        if self.catalogue is not None:
            record["catalogue"] = self.catalogue.shapes()
        return record


def objective(job: Job, scales: Mapping[str, list[float]], model: torch.nn.Module | None) -> Objective:
    """A module with a loss of its own compares its outputs with the labels as they are."""
    scales = {} if own_loss(model) else scales
    tasks = [
        _KINDS[(keys := job.task(name)).loss](name, keys.weight, keys.where, *scales.get(name, ()))
        for name in job.labels
    ]
    return Objective(job.to_schema(), tasks)


def build(job: Job, transforms: Transforms, user_class: ModuleClass | None) -> torch.nn.Module:
    """A new model. Its first weights are drawn from torch's random state."""
    schema = job.to_schema()
    config = job.model
    table = functools.partial(SparseEmbedding, seed=job.train.seed, **job.table.arguments())
    if user_class is not None:
        # Only the keys that the job sets, so that the class's own defaults hold.
        keys = config.model_dump(exclude={"name", "arguments", "pieces"}, exclude_unset=True)
        offered = {"schema": schema, "table": table, "transform": transforms.dense, "features": job.features}
        model = modules.make(user_class, offered | keys, config.arguments or {})
        kept = any(isinstance(part, DenseTransform) for part in model.modules())
        if modules.asks_for(user_class, "transform") and not kept:
            raise ConfigError(f"{config.name} must keep `transform` as an attribute, or it would not be stored")
        return model
    features = dict(enumerate(map(job.feature, schema.slot_names))) if job.features else {}
    inputs = Inputs(
        slots=len(schema.slot_names),
        dense=transforms.dense,
        labels=len(schema.label_names) if schema.has_label_list else None,
        table=table,
        count_clicks=job.table.show_click,
        weights=transforms.weights,
        poolings={slot: keys.pooling for slot, keys in features.items() if keys.pooling},
        max_lens={slot: keys.max_len for slot, keys in features.items() if keys.max_len},
        histories=histories.items_of(job) if config.built_in.reads_histories else {},
    )
    offered = dict(config) | {"inputs": inputs, "hidden": Hidden(config.hidden, config.dropout, config.batch_norm)}
    if job.target:
        assert transforms.catalogue is not None and config.negatives is not None
        slots, columns = catalogue.item_features(job)
        offered["items"] = Items(
            transforms.catalogue,
            target=schema.slot_names.index(job.target),
            slots=list(slots.values()),
            columns=list(columns.values()),
            negatives=config.negatives,
            has_labels=bool(schema.label_names),
        )
    module, name = config.built_in.path.split(":")
    return modules.make(getattr(importlib.import_module(f"oarlock.models.{module}"), name), offered, {})


def start_at_base_rates(model: Model, objective: Objective, sample: Batch) -> None:
    """Make a new model predict about each label's mean, whatever its inputs."""
    logits = torch.zeros(len(objective.valued))  # A continuous label is standardised, so its mean is an output of 0.
    for place, task in enumerate(objective.valued):
        if isinstance(task, kinds.Binary):
            weights = objective.row_weights(sample, task).double()
            weights = weights / (float(weights.mean()) or 1.0)
            positives = weights[objective.labels(sample, task.name) == 1].sum()
            logits[place] = torch.logit((positives + 0.5) / (weights.sum() + 1))
    model.start_at(logits)
    _mute_constant_numbers(model, sample.dense)


@torch.no_grad()
def _mute_constant_numbers(model: Model, raw: torch.Tensor) -> None:
    """Zero the first weights of the numbers that are constant, or always missing.

    Training would leave them random, and they would shift every score once such a number has another value.
    """
    values = raw.nan_to_num(torch.inf)
    is_constant = (values == values[:1]).all(0)[model.dense.sources]
    for module in model.modules():
        if isinstance(module, Tower) and module.dense_weight is not None:
            module.dense_weight[:, is_constant] = 0


def dense_optimizer(job: Job, parameters: list[torch.Tensor]) -> torch.optim.Optimizer | None:
    makers: dict[str, Any] = {
        "adam": functools.partial(torch.optim.Adam, fused=True),
        "adamw": functools.partial(torch.optim.AdamW, fused=True),
        "adagrad": torch.optim.Adagrad,
        "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
    }
    decay = {} if job.train.weight_decay is None else {"weight_decay": job.train.weight_decay}
    return makers[job.train.optimizer_name](parameters, job.train.lr, **decay) if parameters else None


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
    has_bins = job.model.pieces or any(keys.buckets for keys in job.features.values())
    if has_bins and not modules.asks_for(found, "transform"):
        raise ConfigError(
            f"pieces and buckets would do nothing, because {job.model.name} reads the numbers raw. Remove those "
            "keys, or give the class a parameter `transform`"
        )
    if any(keys.pooling or keys.max_len for keys in job.features.values()) and not modules.asks_for(found, "features"):
        raise ConfigError(
            f"[features] would do nothing, because {job.model.name} reads the batch itself. Remove those sections, "
            "or give the class a parameter `features`"
        )
    return found
