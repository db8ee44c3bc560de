"""Step time, peak memory, bytes sent and final loss by strategy, beside hand-written DDP. Linux only.

    python benchmarks/strategies.py

Two workers train a residual network of 4.2 million parameters with Adam, on batches of 512. Each strategy has
processes of its own, in which its steps alternate with those of a second model under plain DDP, so that both
see the same machine. Memory is read before that second model exists.

The workers use sockets, as DDP does and as they would on two hosts, except in the row for shared memory.
"""

import ctypes
import json
import os
import statistics
import subprocess
import sys
import time

import psutil
from measuring import resident

WIDTH = 512
BLOCKS = 4
BATCH = 512
ROUND = 4
ROUNDS = 4
STRATEGIES = {
    "default": {},
    "default, shared memory": {},
    'amp="bf16"': {"amp": "bf16"},
    'recompute=["blocks"]': {"recompute": ["blocks"]},
    "gradient_merge=4": {"gradient_merge": 4},
    "sharding=1": {"sharding": 1},
    "sharding=3, by block": {"sharding": 3, "sharding_units": ["blocks"]},
    'compression="fp16"': {"compression": "fp16"},
    "local_sgd=4": {"local_sgd": 4},
    "clip_norm=1.0": {"clip_norm": 1.0},
}


def written():
    return psutil.Process().io_counters().write_chars


def keep_freed_blocks(size):
    """glibc keeps freed blocks up to this size for reuse, which is quick, but hides how much memory is in use."""
    trim_threshold = -1
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, size)
    ctypes.CDLL(None).mallopt(trim_threshold, 2 * size)


def work(name):
    import torch
    import torch._dynamo  # Code is no part of a strategy's memory, so it is loaded first.
    import torch.distributed.fsdp
    import torch.distributed.optim
    import torch.distributed.tensor
    from torch import nn

    from oarlock import fleet

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first = nn.Linear(32, WIDTH)
            self.last = nn.Linear(WIDTH, 10)
            self.blocks = nn.ModuleList(
                nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
                for _ in range(BLOCKS)
            )

        def forward(self, x):
            x = self.first(x)
            for block in self.blocks:
                x = x + block(x)
            return self.last(x)

    def rounds(model, optimizer):
        """Yields the seconds, the bytes written and the mean loss, for each step of a round."""
        random = torch.Generator().manual_seed(1)
        teacher = torch.randn(32, 10, generator=random)
        while True:
            inputs = [torch.randn(BATCH, 32, generator=random).chunk(2)[fleet.worker_index()] for _ in range(ROUND)]
            fleet.barrier_worker()
            start = time.perf_counter()
            before = written()
            total = 0.0
            for x in inputs:
                loss = nn.functional.cross_entropy(model(x), (x @ teacher).argmax(1))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            fleet.barrier_worker()
            seconds = time.perf_counter() - start
            sent = written() - before
            yield seconds / ROUND, fleet.all_reduce(sent) / 2 / ROUND, fleet.all_reduce(total) / 2 / ROUND

    def plain_ddp():
        model = nn.parallel.DistributedDataParallel(Net())
        return rounds(model, torch.optim.Adam(model.parameters(), 1e-4))

    def strategy():
        model = fleet.distributed_model(Net())
        return rounds(model, fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), 1e-4), model))

    fleet.init(fleet.DistributedStrategy(**STRATEGIES.get(name, {})))
    keep_freed_blocks(2**16)
    before = resident()
    ours = strategy() if name in STRATEGIES else plain_ddp()
    next(ours), next(ours)  # Two rounds, since merged gradients make no optimizer state before the first ends.
    peak = fleet.all_reduce(resident("VmHWM") - before, "max")
    keep_freed_blocks(2**25)
    peer = plain_ddp()
    next(ours), next(peer), next(peer)
    pairs = [(next(ours), next(peer)) for _ in range(ROUNDS * (3 if name.startswith("default") else 1))]
    ratio = statistics.median(own[0] / theirs[0] for own, theirs in pairs)
    _, sent, loss = pairs[ROUNDS - 1][0]
    if fleet.is_first_worker():
        print(json.dumps([statistics.median(own[0] for own, _ in pairs), ratio, peak, sent, loss]))


def main():
    print("| Strategy | Step, ms | Step, against DDP | Peak memory, MB | Sent each step, MB | Final loss |")
    print("|---|---|---|---|---|---|")
    for name in sys.argv[1:] or ["plain DDP", *STRATEGIES]:
        command = [sys.executable, "-m", "oarlock", "launch", "--workers=2", __file__, "--work", name]
        variables = os.environ | {"OARLOCK_SHARED_MEMORY": str(int("shared memory" in name))}
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=variables).stdout
        seconds, ratio, peak, sent, loss = json.loads(output)
        print(
            f"| {name} | {seconds * 1e3:.0f} | {ratio:.2f} | {peak / 1e6:.0f} | {sent / 1e6:.1f} | {loss:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    work(sys.argv[2]) if sys.argv[1:2] == ["--work"] else main()
