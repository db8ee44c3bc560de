"""Entire Space Multi-task Model (Ma et al. 2018): clicks and purchases, learned together on one table.

    python examples/esmm.py
    oarlock launch --workers 3 examples/esmm.py

In the generated log, what makes people click an item says nothing about whether they then buy it.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

import oarlock
from oarlock import fleet

SCHEMA = oarlock.Schema(label=["click", "buy"], sparse=["user", "item"])
DIM = 8


class ESMM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = oarlock.SparseEmbedding(DIM, optimizer=oarlock.RowAdagrad(lr=0.1), init_range=0.1)
        self.towers = nn.ModuleList(nn.Sequential(nn.Linear(2 * DIM, 32), nn.SiLU(), nn.Linear(32, 1)) for _ in "12")

    def forward(self, batch):
        """`[rows, 2]`: the logits of a click, and of a purchase given a click."""
        fields = self.embed(batch.sparse).flatten(1)
        return torch.cat([tower(fields) for tower in self.towers], 1)


def both_losses(logits, labels):
    click, buy = labels.unbind(1)
    # The paper's two losses are over every row, and so are plain means.
    loss = binary_cross_entropy_with_logits(logits[:, 0], click) + binary_cross_entropy(logits.sigmoid().prod(1), buy)
    # This one is over the clicked rows, of which each worker has its own number, and some have none.
    return loss + fleet.mean(binary_cross_entropy_with_logits(logits[:, 1], buy, reduction="none"), weight=click)


def generate(path, rows=40_000, ids=150):
    rng = np.random.default_rng(0)
    user, item = rng.integers(ids, size=(2, rows))
    curious, shiny, wealthy, useful = rng.normal(scale=1.5, size=(4, ids))
    click = curious[user] + shiny[item] + rng.logistic(size=rows) > 2
    buy = click & (wealthy[user] + useful[item] + rng.logistic(size=rows) > 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table({"user": user, "item": item, "click": click, "buy": buy}), path)


def main(folder=Path("runs/esmm"), net=ESMM, losses=both_losses):
    fleet.init()
    if fleet.is_first_worker():
        generate(folder / "log.parquet")
    fleet.barrier_worker()
    train, test = oarlock.QueueDataset(folder / "log.parquet", SCHEMA, batch_size=1024).split(0.2)

    torch.manual_seed(0)
    model = fleet.distributed_model(net())
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), 0.02), model)
    for batch in train:
        loss = losses(model(batch), batch.label)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    fleet.save(folder / "model", model)

    metrics = {"click_auc": fleet.AUC(), "conversion_auc": fleet.AUC(), "purchase_calibration": fleet.Calibration()}
    model.eval()
    with torch.no_grad():
        for batch in test:
            chances, (click, buy) = model(batch).sigmoid(), batch.label.unbind(1)
            metrics["click_auc"].update(chances[:, 0], click)
            metrics["conversion_auc"].update(chances[:, 1], buy, weight=click)
            metrics["purchase_calibration"].update(chances.prod(1), buy)
    return {name: metric.compute() for name, metric in metrics.items()}


if __name__ == "__main__":
    results = main()
    if fleet.is_first_worker():
        print(results)
