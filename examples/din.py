"""Deep Interest Network (Zhou et al. 2018): attention over a click history that shares the item table.

    python examples/din.py
    oarlock launch --workers 3 examples/din.py

In the generated log, people click an item if they have lately clicked one of the same kind. No column names the kind.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from torch import nn

import oarlock
from oarlock import fleet

SCHEMA = oarlock.Schema(label="click", sparse=["user", "item", "history"], shared=[["item", "history"]])
DIM, HISTORY = 16, 8


class DIN(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = oarlock.SparseEmbedding(DIM)
        self.items = oarlock.SparseEmbedding(DIM, optimizer=oarlock.RowAdagrad(lr=0.2), init_range=0.1)
        self.attention = nn.Sequential(nn.Linear(3 * DIM, 32), nn.SiLU(), nn.Linear(32, 1))
        self.head = nn.Sequential(nn.Linear(4 * DIM, 32), nn.SiLU(), nn.Linear(32, 1))

    def interest(self, batch, item):
        history, mask = self.items.sequence(batch.sparse["history"], max_len=HISTORY)  # [rows, HISTORY, DIM]
        query = item.unsqueeze(1).expand_as(history)
        weights = self.attention(torch.cat([history, query, history * query], 2)).sigmoid() * mask.unsqueeze(2)
        return (weights * history).sum(1)  # As in the paper, no softmax: two matches count for more than one.

    def forward(self, batch):
        user, item = self.users(batch.sparse["user"]), self.items(batch.sparse["item"])
        interest = self.interest(batch, item)
        return self.head(torch.cat([user, item, interest, interest * item], 1)).squeeze(1)


def generate(path, rows=50_000, items=120, kinds=12):
    rng = np.random.default_rng(0)
    history, lengths = rng.integers(items, size=(rows, HISTORY)), rng.integers(HISTORY + 1, size=rows)
    item, present = rng.integers(items, size=rows), np.arange(HISTORY) < lengths[:, None]
    familiar = (present & (history % kinds == item[:, None] % kinds)).any(1)
    columns = {"user": rng.integers(50, size=rows), "item": item}
    columns["history"] = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), history[present])
    columns["click"] = rng.random(rows) < np.where(familiar, 0.95, 0.05)
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table(columns), path)


def main(folder=Path("runs/din"), net=DIN):
    fleet.init()
    if fleet.is_first_worker():
        generate(folder / "log.parquet")
    fleet.barrier_worker()
    train, test = oarlock.QueueDataset(folder / "log.parquet", SCHEMA, batch_size=512).split(0.1)

    torch.manual_seed(0)
    model = fleet.distributed_model(net())
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), 0.02), model)
    for batch in train:
        loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch.label)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    fleet.save(folder / "model", model)

    auc = fleet.AUC()
    model.eval()
    with torch.no_grad():
        for batch in test:
            auc.update(model(batch), batch.label)
    return {"auc": auc.compute()}


if __name__ == "__main__":
    results = main()
    if fleet.is_first_worker():
        print(results)
