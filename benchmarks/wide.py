"""The click job as a user would write it. Run by itself or by the launcher, it prints its speed as JSON."""

import itertools
import json
import time

import clicks
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import oarlock
from oarlock import fleet

SCHEMA = oarlock.Schema(label="label", dense=["dense[13]"], sparse=["C1..C26"])


class Net(torch.nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.embed = oarlock.SparseEmbedding(16, optimizer=oarlock.RowAdagrad(lr=0.02))
        self.tower = torch.nn.Sequential()
        for before, after in itertools.pairwise([26 * 16 + 13, *hidden, 1]):
            self.tower.extend([torch.nn.Linear(before, after), torch.nn.ReLU(inplace=True)])
        del self.tower[-1]

    def forward(self, batch):
        return self.tower(torch.cat([self.embed(batch.sparse).flatten(1), batch.dense], 1)).squeeze(1)


class Trainer:
    def __init__(self, hidden=()):
        self.model = fleet.distributed_model(Net(hidden))
        self.optimizer = fleet.distributed_optimizer(torch.optim.Adam(self.model.parameters(), fused=True), self.model)

    def step(self, batch):
        loss = binary_cross_entropy_with_logits(self.model(batch), batch.label)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


if __name__ == "__main__":
    trainer = Trainer()
    data = oarlock.QueueDataset(clicks.DATA / "train", SCHEMA, batch_size=1024 * fleet.worker_num())
    start = time.perf_counter()
    rows = 0
    for batch in data:
        trainer.step(batch)
        rows += len(batch)
    speed = fleet.all_reduce(rows) / (time.perf_counter() - start)
    if fleet.is_first_worker():
        print(json.dumps({"speed": speed}))
