"""A two-tower retriever, whose negatives are the other items of the global batch. It exports its item vectors.

    python examples/two_towers.py
    oarlock launch --workers 3 examples/two_towers.py

In the generated log, each user mostly picks from ten favourite items, and all items are equally popular.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from torch import nn

import oarlock
from oarlock import fleet

SCHEMA = oarlock.Schema(sparse=["user", "item"])
DIM, ITEMS, TEMPERATURE = 16, 200, 0.2


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = oarlock.SparseEmbedding(DIM, optimizer=oarlock.RowAdagrad(lr=0.1), init_range=0.1)
        self.layers = nn.Sequential(nn.Linear(DIM, 32), nn.SiLU(), nn.Linear(32, DIM))

    def forward(self, ids):
        return nn.functional.normalize(self.layers(self.embed(ids)))


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = Tower(), Tower()

    def forward(self, batch):
        return self.user(batch.sparse["user"]), self.item(batch.sparse["item"])


def in_batch_loss(users, items, ids):
    # Every worker's items are negatives here, and their gradients flow back to the workers that they came from.
    logits = users @ fleet.all_gather(items).T / TEMPERATURE
    other = ids.unsqueeze(1) != fleet.all_gather(ids)  # A second copy of the right item is no negative.
    return (logits.logsumexp(1) - logits.masked_fill(other, -torch.inf).logsumexp(1)).mean()


def generate(path, rows=24_000, users=400, tastes=20):
    rng = np.random.default_rng(0)
    user, anything = rng.integers(users, size=rows), rng.integers(ITEMS, size=rows)
    item = np.where(rng.random(rows) < 0.9, anything - anything % tastes + user % tastes, anything)
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table({"user": user, "item": item}), path)


def main(folder=Path("runs/two_towers"), net=TwoTowers):
    fleet.init()
    if fleet.is_first_worker():
        generate(folder / "log.parquet")
    fleet.barrier_worker()
    train, test = oarlock.QueueDataset(folder / "log.parquet", SCHEMA, batch_size=512).split(0.1)

    torch.manual_seed(0)
    model = fleet.distributed_model(net())
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), 0.01), model)
    for batch in train:
        loss = in_batch_loss(*model(batch), batch.sparse["item"].ids)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    fleet.save(folder / "model", model)

    model.eval()
    hits = rows = 0
    with torch.no_grad():
        catalogue = np.arange(ITEMS)
        ids = oarlock.hash_ids("item", catalogue)
        vectors = model.item(ids)
        for batch in test:
            best = (model(batch)[0] @ vectors.T).topk(10).indices
            hits += int((ids[best] == batch.sparse["item"].ids.unsqueeze(1)).sum())
            rows += len(batch)
    if fleet.is_first_worker():  # For a nearest-neighbour index.
        pyarrow.parquet.write_table(pa.table({"item": catalogue, "vector": vectors.tolist()}), folder / "items.parquet")
    return {"recall_at_10": fleet.all_reduce(hits) / fleet.all_reduce(rows)}


if __name__ == "__main__":
    results = main()
    if fleet.is_first_worker():
        print(results)
