"""A module of your own for a job: oarlock train examples/ten_rows.toml --set model.name=net.py:Net"""

import torch


class Net(torch.nn.Module):
    def __init__(self, schema, table, transform, dim=8, width=64):
        super().__init__()
        self.embed, self.transform = table(dim), transform
        inputs = len(schema.slot_names) * dim + transform.width
        self.head = torch.nn.Sequential(torch.nn.Linear(inputs, width), torch.nn.ReLU(), torch.nn.Linear(width, 1))

    def forward(self, batch):
        return self.head(torch.cat([self.embed(batch.sparse).flatten(1), self.transform(batch.dense)], 1))
