"""A made-up shop, in which people stay with one kind of item, and jobs that train on its log."""

import json

import numpy as np
import pandas as pd

from oarlock.jobs import jobfile, training
from oarlock.jobs.data import inference

KINDS = 8
ITEMS = 120
RANKING = {"label": ["click", "seconds", "buy"], "dense": ["hour"], "sparse": ["item", "history", "device"]}
TASKS = {"seconds": {"loss": "mse", "weight": 0.5, "where": "click"}, "buy": {"where": "click"}}
RETRIEVAL = {"label": "liked", "dense": ["hour"], "sparse": ["history", "device"]}


def make_log(rows, seed):
    """People click an item of the kind in their history, and `liked` is one of that kind which they do not have."""
    rng = np.random.default_rng(seed)
    kind = rng.integers(KINDS, size=rows)
    own = rng.permuted(np.tile(np.arange(ITEMS // KINDS), (rows, 1)), axis=1) * KINDS + kind[:, None]
    lengths = rng.integers(8, size=rows)
    item = np.where(rng.random(rows) < 0.3, own[:, -2], rng.integers(ITEMS, size=rows))
    hour = rng.integers(24, size=rows)
    device = rng.integers(3, size=rows)
    click = rng.random(rows) < np.where((item % KINDS == kind) & (lengths > 0), 0.9, 0.1)
    return pd.DataFrame(
        {
            "history": ["|".join(f"商品 {k}" for k in row[:length]) for row, length in zip(own, lengths, strict=True)],
            "item": [f"商品 {k}" for k in item],
            "liked": [f"商品 {k}" for k in own[:, -1]],
            "brand": [f"b{k % 30}" for k in own[:, -1]],
            "price": 5.0 + own[:, -1] % 17,
            "hour": hour,
            "device": [f"d{k}" for k in device],
            "click": click.astype(int),
            "seconds": np.where(click, 2000 + 100 * hour + rng.normal(0, 50, rows), np.nan).round(1),
            "buy": np.where(rng.random(rows) < 0.2, "", np.where(click & (device == 1), "yes", "no")),
        }
    )


def write_log(folder, rows=2000):
    make_log(rows, 0).to_csv(folder / "train.csv", index=False)
    make_log(400, 1).to_csv(folder / "test.csv", index=False)
    return folder


def job_of(folder, data, *settings, **sections):
    files = {"train": "train.csv", "test": "test.csv"}
    values = {"data": files | data, "model": {"dim": 8, "hidden": [16, 8]}}
    values["train"] = {"epochs": 3, "lr": 0.01, "batch_size": 50, "checkpoint_every": 0}
    values = json.loads(json.dumps(values | sections))
    return inference.name_columns(jobfile.build(values, settings, folder=folder, source="test"))


def train(folder, out, data, *settings, **sections):
    """Train in this process, and return the metrics."""
    training.train(job_of(folder, data, *settings, **sections), out)
    return json.loads((out / "metrics.json").read_text())
