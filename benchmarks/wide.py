"""The wide job as a user would write it, for the benchmarks that look inside its loop."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import oarlock
from oarlock import fleet

SCHEMA = oarlock.Schema(label="label", dense=["dense[13]"], sparse=["C1..C26"])


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = oarlock.SparseEmbedding(16, optimizer=oarlock.RowAdagrad(lr=0.02))
        self.head = torch.nn.Linear(26 * 16 + 13, 1)

    def forward(self, batch):
        return self.head(torch.cat([self.embed(batch.sparse).flatten(1), batch.dense], 1)).squeeze(1)


class Trainer:
    def __init__(self):
        self.model = fleet.distributed_model(Net())
        self.optimizer = fleet.distributed_optimizer(torch.optim.Adam(self.model.parameters(), fused=True), self.model)

    def step(self, batch):
        loss = binary_cross_entropy_with_logits(self.model(batch), batch.label)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
