"""The table on a GPU, beside plain PyTorch with a fixed `nn.Embedding` there. `make bench` leaves it out."""

import functools
import time

import clicks
import numpy as np
import torch
import training
from measuring import medians, show
from torch import nn

import oarlock
from oarlock import fleet

SLOTS = 26
DENSE = 13
VOCABULARY = 10_000_000


def power_law(count, seed):
    """Ranks whose odds fall with the power 1.05, from the inverse of their distribution."""
    uniform = np.random.default_rng(seed).random(count)
    return torch.from_numpy(((1 - uniform * (1 - VOCABULARY**-0.05)) ** -20).astype(np.int64) - 1).cuda()


def seconds_a_step(step, batches):
    """Over a second pass, in which no id is new and every kernel is compiled."""
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for batch in batches:
            step(batch)
    torch.cuda.synchronize()
    return {"seconds": (time.perf_counter() - start) / len(batches)}


class Deep(nn.Module):
    def __init__(self, embed):
        super().__init__()
        self.embed = embed
        self.layers = nn.Sequential()
        width = SLOTS * 16 + DENSE
        for after in (512, 256, 128, 32):
            self.layers.extend([nn.Linear(width, after), nn.ReLU()])
            width = after
        self.layers.append(nn.Linear(width, 1))

    def forward(self, ids, dense):
        return self.layers(torch.cat([self.embed(ids).flatten(1), dense], 1)).squeeze(1)


def deep_job(rows, *, ours, in_graph=False):
    model = Deep(oarlock.SparseEmbedding(16) if ours else nn.Embedding(VOCABULARY, 16, sparse=True)).cuda()
    adam = torch.optim.Adam(model.layers.parameters(), fused=True)
    if ours:
        optimizers = [fleet.distributed_optimizer(adam, model)]
    else:
        optimizers = [adam, torch.optim.Adagrad(model.embed.parameters(), 0.02)]
    dense = torch.randn(rows, DENSE, device="cuda")
    labels = (dense[:, 0] > 0).float()

    batches = [power_law(rows * SLOTS, seed).view(rows, SLOTS) for seed in range(24)]

    def backward(ids):
        nn.functional.binary_cross_entropy_with_logits(model(ids, dense), labels).backward()

    def step(ids):
        backward(ids)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    if not in_graph:
        return seconds_a_step(step, batches)
    step(fixed := batches[0].clone())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        backward(fixed)

    def replay(ids):
        fixed.copy_(ids)
        graph.replay()
        optimizers[0].step()

    return seconds_a_step(replay, batches)


def table_alone(share_on_gpu):
    batches = [power_law(1 << 20, seed) for seed in range(24)]
    touched = len(torch.cat(batches).unique())
    limit = None if share_on_gpu == 1 else int(share_on_gpu * touched * 4 * (128 + 5))
    embed = oarlock.SparseEmbedding(128, optimizer=oarlock.SGD(0.01), gpu_memory=limit).cuda()
    optimizer = fleet.distributed_optimizer(None, embed)
    gradient = torch.randn(1 << 20, 128, device="cuda")

    def step(ids):
        embed(ids).backward(gradient)
        optimizer.step()

    return seconds_a_step(step, batches)


def main():
    fleet.init()
    print(torch.cuda.get_device_name())
    for rows, in_graph, bar in ((8192, False, 1.1), (65536, False, 2), (1024, True, 4)):
        ours = functools.partial(deep_job, rows, ours=True, in_graph=in_graph)
        found = medians({"ours": ours, "torch": functools.partial(deep_job, rows, ours=False)})
        ratio = found["torch"]["seconds"] / found["ours"]["seconds"]
        show(f"Deep job, batches of {rows}{' in a CUDA graph' * in_graph}, against plain PyTorch", ratio, least=bar)
    rate = medians(
        {"ours": lambda: training.ours(clicks.job(), "--set=train.device=cuda", "--set=train.batch_size=8192")}
    )
    show("`oarlock train` from multislot text, batches of 8192, rows a second", rate["ours"]["speed"], least=2e6)
    for share, bar in ((1, 1.5), (0.8, 8)):
        found = medians({"ours": functools.partial(table_alone, share)})
        what = f"1.05 million ids of width 128, forward and back, {share:.0%} of the rows on the GPU, ms"
        show(what, found["ours"]["seconds"] * 1000, most=bar)


if __name__ == "__main__":
    main()
