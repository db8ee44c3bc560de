"""Train for ever on hourly folders, and export a base once a day and a delta in each hour between.

    oarlock launch --workers 2 --servers 1 examples/endless.py 'logs/*' runs/endless

A folder is taken once it holds `_SUCCESS`. Its files are CSV or Parquet with the columns of SCHEMA. Kill the job at
any moment and run it again: every hour is trained, shrunk and exported once. `oarlock serve` can follow the exports.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import oarlock
from oarlock import fleet

SCHEMA = oarlock.Schema(label="click", dense=["price"], sparse=["user", "item"])
DIM, HOURS_A_BASE = 8, 24


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = oarlock.SparseEmbedding(DIM, entry=oarlock.ShowClickEntry())
        self.head = nn.Sequential(nn.Linear(2 * DIM + 1, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch):
        fields = self.embed(batch.sparse, clicks=batch.label).flatten(1)
        return self.head(torch.cat([fields, batch.dense.nan_to_num().asinh()], 1)).squeeze(1)


def main(pattern, folder):
    fleet.init()
    torch.manual_seed(0)
    model = fleet.distributed_model(Net())
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()), model)
    run = fleet.Run(folder, model, optimizer)

    # region hours
    for hour in run.passes(fleet.watch(pattern, every=1)):  # A finished hour is never opened again, and may be deleted.
        for batch in run.batches(oarlock.QueueDataset(hour, SCHEMA, batch_size=256)):
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch.label)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)

        model.embed.shrink(decay=0.8, min_score=0.05)
        number = len(run.finished_passes)
        parent = Path(folder, f"exports/{number - 1:06}") if number % HOURS_A_BASE else None
        # An id that was shown once and not clicked is worth training on, but not yet worth a server's memory.
        fleet.save(Path(folder, f"exports/{number:06}"), model, parent=parent, min_score=0.1, meta={"hour": hour.name})
    # endregion


if __name__ == "__main__":
    main(*sys.argv[1:])
