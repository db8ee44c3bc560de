"""Jobs that are slow for a known reason. Worker 0 stores each one's verdict and timings. Worker 1's clock is behind."""

import dataclasses
import json
import os
import time
from pathlib import Path

import torch

if os.environ["OARLOCK_INDEX"] == "1":
    time.perf_counter = lambda clock=time.perf_counter: clock() - 500

import oarlock
from oarlock import fleet, profiler
from oarlock.runtime import comm

PAUSE, STEPS = 0.1, 6


class Net(torch.nn.Module):
    def __init__(self, name, pause, width):
        super().__init__()
        self.embed, self.head, self.pause = oarlock.SparseEmbedding(4, name=name), torch.nn.Linear(4, 1), pause
        self.square = torch.nn.Parameter(torch.eye(256)) if width else None
        self.width = width

    def forward(self, ids):
        time.sleep(self.pause)
        scores = self.head(self.embed(ids))
        return scores + (scores.new_ones(self.width, 256) @ self.square).tanh().mean() if self.width else scores


@dataclasses.dataclass
class Rows:
    pause: float

    def __len__(self):
        return 64 * STEPS

    def __getitem__(self, index):
        time.sleep(self.pause * (index % 32 == 0))
        return index


def train(table="quick", reader=0.0, forward=0.0, width=0, loop=0.0, mean=torch.mean):
    model = fleet.distributed_model(Net(table, forward, width))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    fleet.barrier_worker()
    profiler.reset()
    fleet.barrier_worker()
    start = time.monotonic()
    for ids in fleet.distributed_loader(Rows(reader), batch_size=64):
        loss = mean(model(ids).square())
        optimizer.zero_grad()
        loss.backward()
        with profiler.timer("my step"):
            optimizer.step()
        time.sleep(loop)
    seconds = fleet.all_gather(torch.tensor([time.monotonic() - start])).tolist()
    timings = {": ".join(key): dataclasses.asdict(timing) for key, timing in profiler.stats(by="worker").items()}
    return {"verdict": profiler.verdict(), "timings": timings, "seconds": seconds}


def slow_all_reduce():
    real = comm.start_all_reduce
    comm.start_all_reduce = lambda *args, **named: time.sleep(PAUSE) or real(*args, **named)
    try:
        return train()
    finally:
        comm.start_all_reduce = real


fleet.init()
second = fleet.worker_index() == 1
results = {
    "reader": train(reader=PAUSE),
    "worker": train(forward=2 * PAUSE * second),
    "worker behind a mean": train(forward=2 * PAUSE * second, mean=fleet.mean),
    "one reader": train(reader=2 * PAUSE * second),
    "server": train("slow"),
    "link": train("far"),
    # Mostly a pause, since on a busy machine real work alone makes one worker the slower.
    "network": train(forward=2 * PAUSE, width=2000),
    "all-reduce": slow_all_reduce(),
    "loop": train(loop=PAUSE),
}
with profiler.Profiler("window.json", skip=1, steps=3):
    train()
fleet.barrier_worker()
if fleet.is_first_worker():
    Path("results.json").write_text(json.dumps(results))
