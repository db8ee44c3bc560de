"""Trains each kind of model and task, as a worker of any job: `every_model.py SHOP OUT NAME...`."""

import sys
from pathlib import Path

from jobs.shop import RANKING, RETRIEVAL, TASKS, job_of

from oarlock import fleet
from oarlock.jobs import training

# The last batch has one row, so that some workers have none.
COMMON = ["train.epochs=2", "train.batch_size=100", "model.dropout=0.1", "train.lr=0.003", "data.negative_rate=0.5"]
ITEMS = RETRIEVAL | {"dense": ["hour", "price"], "sparse": ["brand", "history"]}
CASES = {
    "mmoe": (RANKING | {"test": 0.2, "order_by": "hour"}, TASKS, COMMON),
    "ple": (RANKING, TASKS, [*COMMON, "model.hidden=[8, 8, 8]", "features.history.pooling=max"]),
    "din": (RANKING, TASKS, [*COMMON, "features.history.max_len=4", "train.optimizer=sgd"]),
    "two_tower": (
        ITEMS | {"label": ["liked", "click"]},
        {"liked": {"loss": "softmax"}},
        [*COMMON, "model.negatives=9"],
    ),
    "sasrec": (ITEMS, {}, [*COMMON[:-1], "model.negatives=9", "features.history.max_len=5"]),
}


def job(shop, name, *more):
    data, tasks, settings = CASES[name]
    return job_of(shop, data, f"model.name={name}", *settings, *more, tasks=tasks)


if __name__ == "__main__":
    fleet.init()
    for name in sys.argv[3:]:
        training.train(job(Path(sys.argv[1]), name), Path(sys.argv[2], name))
