"""One worker's training on a dataset, which fetches rows early, and on a list of its batches, which cannot."""

import sys
from pathlib import Path

import numpy as np
import torch

import oarlock
from oarlock import fleet


def write(folder):
    rng = np.random.default_rng(0)
    lines = [f"1 {k % 2} 1 {rng.integers(30)} 2 {rng.integers(90)} {rng.integers(2**63)}\n" for k in range(200)]
    (folder / "rows.txt").write_text("".join(lines))
    return folder / "rows.txt"


def dataset(path):
    return oarlock.QueueDataset(path, oarlock.Schema("label", sparse=["a", "b"]), format="multislot", batch_size=10)


class Net(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.embed, self.head = oarlock.SparseEmbedding(9, **options), torch.nn.Linear(9, 1)

    def forward(self, slots):
        return self.head(self.embed(slots).sum(1) * (1 + self.embed(slots["a"]))).squeeze(1)


def train(batches, meddle=lambda step, model, batch: None, **options):
    """Every step's outputs, and then the whole model."""
    torch.manual_seed(0)
    model = fleet.distributed_model(Net(**options))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    scheduler, seen = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
    for step, batch in enumerate(batches):
        factor = meddle(step, model, batch) or 1
        seen.append(model(batch.sparse))
        optimizer.zero_grad()
        (factor * (seen[-1] - batch.label).square().mean()).backward()
        optimizer.step()
        scheduler.step()
    return [*seen, *model.state_dict().values()]


def assert_same(path, *arguments, **options):
    early, plain = train(dataset(path), *arguments, **options), train(list(dataset(path)), *arguments, **options)
    torch.testing.assert_close(early, plain, rtol=0, atol=0)


def a_table_without_an_optimizer_stores_only_what_was_looked_up(path):
    table = fleet.distributed_model(oarlock.SparseEmbedding(2))
    for batch in dataset(path):
        with torch.no_grad():
            table(batch.sparse)
        assert len(table) == len(batch.sparse.ids.unique())
        break


if __name__ == "__main__":
    fleet.init(fleet.DistributedStrategy(clip_norm=0.05))
    assert_same(Path(sys.argv[1]), optimizer=oarlock.Adam(0.1))
    a_table_without_an_optimizer_stores_only_what_was_looked_up(Path(sys.argv[1]))
