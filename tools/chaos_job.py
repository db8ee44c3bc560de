"""The training script that `chaos.py` disturbs: `chaos_job.py FOLDER MODE [SECONDS_A_STEP]`.

It trains until the pass that the file `last-pass` names. Each worker lists the steps that it begins in
`FOLDER.steps-K`.
"""

import itertools
import random
import sys
import time
from pathlib import Path

import torch
from torch import nn

import oarlock
from oarlock import fleet

ROWS = 1920
BATCH = 32
# Rows that no step touches, so that a catch-up or a checkpoint lasts long enough to be hit.
BALLAST = 200_000


def ids() -> torch.Tensor:
    return (torch.rand(ROWS, 4, generator=torch.Generator().manual_seed(0)) ** 3 * 3000).long()


class Noisy(nn.Module):
    """It has state of every kind, so that any step that is lost, repeated or changed shows in its bits."""

    def __init__(self) -> None:
        super().__init__()
        entry = [oarlock.CountFilterEntry(2, forget_every=7), oarlock.ProbabilityEntry(0.7)]
        self.filtered = oarlock.SparseEmbedding(4, optimizer=oarlock.Adam(0.01), entry=entry)
        self.embed = oarlock.SparseEmbedding(8)
        self.head = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, ids: torch.Tensor, step: int) -> torch.Tensor:
        new_each_time = ids + step // 5 * 100
        logits = self.head(torch.cat([self.filtered(new_each_time).sum(1), self.embed(new_each_time).sum(1)], 1))
        return (logits[:, 0] - ids[:, 0] % 2 - random.random()).square().mean()


class Counter(nn.Module):
    """With SGD at rate 1, a row counts its id's occurrences, and `steps` all the workers' steps."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = oarlock.SparseEmbedding(8, optimizer=oarlock.SGD(1.0), init_range=0)
        self.steps = nn.Parameter(torch.zeros(4))

    def forward(self, ids: torch.Tensor, step: int) -> torch.Tensor:
        return -self.embed(ids).sum() - self.steps.sum()


def main(folder: str, mode: str, seconds_a_step: str = "0") -> None:
    is_sync = mode == "sync"
    fleet.init(fleet.DistributedStrategy(mode=mode, k_steps=4, clip_norm=5.0 if is_sync else None))
    torch.manual_seed(0)
    random.seed(fleet.worker_index())
    model = fleet.distributed_model(Noisy() if is_sync else Counter())
    inner = torch.optim.Adam(model.parameters(), 0.01) if is_sync else torch.optim.SGD(model.parameters(), 1.0)
    optimizer = fleet.distributed_optimizer(inner, model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9, 0.99 if is_sync else 1.0)
    model.embed.write_rows(-1 - torch.arange(BALLAST), torch.zeros(BALLAST, 8))
    data = fleet.distributed_loader(ids(), batch_size=BATCH, shuffle=True)
    run = fleet.Run(folder, model, optimizer, checkpoint_every=25, keep=2)
    with Path(f"{folder}.steps-{fleet.worker_index()}").open("a", buffering=1) as log:
        log.write("start\n")
        for number in run.passes(itertools.count()):
            if Path("last-pass").exists() and number > int(Path("last-pass").read_text()):
                break
            for batch in run.batches(data):
                log.write(f"{run.step}\n")
                optimizer.zero_grad()
                model(batch, run.step).backward()
                time.sleep(float(seconds_a_step))
                optimizer.step()
                scheduler.step()
    assert run.rows == number * ROWS, f"it counts {run.rows} rows in {number} passes"
    fleet.save(Path(folder, "model"), model)


if __name__ == "__main__":
    main(*sys.argv[1:])
