"""The built-in models, and what a job needs to know of each without importing torch."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class ModelEntry(NamedTuple):
    """What a job knows of a model.

    Attributes:
        path: Its `module:Class` within this package. The class gets the keys of `[model]` that it has parameters for.
        defaults: Its own defaults for a job's dotted keys.
        table_rate: Its own default rate for a table with Adagrad.
        pooling: Its own default pooling.
        shallow: It has no hidden layer to amplify its weights, which so need larger learning rates.
        additive: It adds the ids' rows straight to the logit.
        needs_history: It reads a list of ids in order.
        retrieves: It is for a `softmax` task.
    """

    path: str
    defaults: Mapping[str, Any] = {}
    table_rate: float | None = None
    pooling: Literal["sum", "mean"] | None = None
    shallow: bool = False
    additive: bool = False
    needs_history: bool = False
    retrieves: bool = False

    @property
    def reads_histories(self) -> bool:
        return self.needs_history or self.retrieves


BUILT_IN = {
    "lr": ModelEntry("lr:LR", shallow=True, additive=True),
    "fm": ModelEntry("fm:FM", shallow=True, additive=True),
    "dnn": ModelEntry("dnn:DNN"),
    "wide_deep": ModelEntry("wide_deep:WideDeep", additive=True),
    "deepfm": ModelEntry("deepfm:DeepFM", additive=True),
    "dcn": ModelEntry("dcn:DCN"),
    "mmoe": ModelEntry("mmoe:MMoE", {"model.experts": 4}),
    "ple": ModelEntry("ple:PLE", {"model.experts": 2}),
    "din": ModelEntry("din:DIN", {"table.init_range": 0.1}, table_rate=0.1, needs_history=True),
    "two_tower": ModelEntry(
        "retrieval.two_tower:TwoTower",
        {
            "model.dim": 64,
            "model.hidden": [256],
            "model.negatives": 2048,
            "model.temperature": 0.1,
            "table.init_range": 0.05,
        },
        table_rate=0.05,
        pooling="mean",
        retrieves=True,
    ),
    "sasrec": ModelEntry(
        "retrieval.sasrec:SASRec",
        {
            "model.dim": 64,
            "model.dropout": 0.5,
            "model.blocks": 2,
            "model.negatives": 2048,
            "table.init_range": 0.02,
        },
        table_rate=0.03,
        needs_history=True,
        retrieves=True,
    ),
}
