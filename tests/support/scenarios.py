"""Training that must come out the same on every layout. `python scenarios.py OUT` stores each scenario's results."""

import hashlib
import itertools
import re
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

import oarlock
from oarlock import fleet, profiler

BATCH = 32
SCHEMA = oarlock.Schema(label="label", dense=["dense[2]"], sparse=["a", "b", "tags"])


def rows(count, seed=0):
    """(label, dense, cells). A few ids repeat heavily, many are rare, and the last slot has 0 to 3."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        ids = [int(rank) * 0x9E3779B97F4A7C15 % 2**64 for rank in rng.zipf(1.3, 5) % 300]
        label = int(rng.random() < (0.8 if ids[0] % 2 else 0.2))
        yield label, rng.normal(size=2).round(3).tolist(), [ids[:1], ids[1:2], ids[2 : 2 + rng.integers(4)]]


def write(path, count, seed=0):
    lines = ([[label], dense, *cells] for label, dense, cells in rows(count, seed))
    Path(path).write_text(
        "".join(" ".join(str(x) for cell in line for x in [len(cell), *cell]) + "\n" for line in lines)
    )


def write_all(folder):
    # Each ends with a batch of one row, so that some workers get none.
    for name, count, seed in (("short", 19 * BATCH + 1, 0), ("long", 199 * BATCH + 1, 1), ("test", 65, 2)):
        write(folder / name, count, seed)


def dataset(name):
    return oarlock.QueueDataset(name, SCHEMA, format="multislot", batch_size=BATCH)


class Net(nn.Module):
    def __init__(self, activation=nn.ReLU, **table):
        super().__init__()
        self.embed = oarlock.SparseEmbedding(4, **{"init_range": 0.1} | table)
        self.head = nn.Sequential(nn.Linear(14, 8), activation(), nn.Linear(8, 1))

    def forward(self, batch, **counts):
        fields = self.embed(batch.sparse, **counts)
        return self.head(torch.cat([fields.view(len(fields), -1), batch.dense], 1)).squeeze(1)


def plain_model(train, activation):
    """Net with a dense table for the ids in `train`: the table, the head, and a function from rows to logits."""
    ids = sorted({id for _, _, cells in train for cell in cells for id in cell})
    place = {id: k for k, id in enumerate(ids)}
    first = oarlock.SparseEmbedding(4, name="embed", init_range=0.1)(torch.tensor(ids, dtype=torch.uint64))
    table = first.detach().requires_grad_()
    torch.manual_seed(0)
    head = Net(activation).head

    def logits(rows):
        counts = torch.zeros(len(rows), 3, len(ids)).numpy()
        for row, (_, _, cells) in enumerate(rows):
            for slot, cell in enumerate(cells):
                for id in filter(place.__contains__, cell):
                    counts[row, slot, place[id]] += 1
        fields = (torch.from_numpy(counts) @ table).flatten(1)
        return head(torch.cat([fields, torch.tensor([dense for _, dense, _ in rows])], 1)).squeeze(1)

    return table, head, logits


def wrap(build, optimizer=lambda parameters: torch.optim.Adam(parameters, 0.003), extra=()):
    torch.manual_seed(fleet.worker_index())  # Worker 0's weights must win.
    model = fleet.distributed_model(build())
    return model, fleet.distributed_optimizer(optimizer([*model.parameters(), *extra]), model)


def train(
    model, optimizer, name, loss=lambda model, batch: log_loss(model(batch), batch.label), after=lambda step: None
):
    for step, batch in enumerate(dataset(name), 1):
        value = loss(model, batch)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        after(step)


@torch.no_grad()
def predictions(model):
    model.eval()
    return torch.cat([fleet.all_gather(model(batch).sigmoid()) for batch in dataset("test")])


def relu_20_steps():
    model, optimizer = wrap(Net)
    train(model, optimizer, "short")
    return {"predictions": predictions(model), "rows": torch.tensor(len(model.embed))}


def tanh_200_steps():
    model, optimizer = wrap(lambda: Net(nn.Tanh))
    train(model, optimizer, "long")
    return {"predictions": predictions(model)}


def one_id():
    """However many shards there are, all but one hold nothing. The model has no dense parameter either."""
    embed = oarlock.SparseEmbedding(2)
    optimizer = fleet.distributed_optimizer(None, embed)
    train(embed, optimizer, "short", lambda embed, b: (embed(torch.full((len(b),), 7)) - b.dense).square().mean())
    return dict(zip(("ids", "weights"), embed.all_rows(), strict=True))


class Awkward(Net):
    def __init__(self):
        super().__init__(nn.Tanh, optimizer=oarlock.SGD(0.5))
        self.rare, self.never = nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, batch):
        logits, chosen = super().forward(batch), batch.dense[:, 0] > 2
        return logits + chosen * self.rare(batch.dense).squeeze(1) if chosen.any() else logits


def awkward_loop():
    """Unused parameters, a learned loss scale outside the model, accumulation, and clipping before the step."""
    scale = nn.Parameter(torch.zeros(()))
    model, optimizer = wrap(Awkward, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01), [scale])
    for step, batch in enumerate(dataset("short"), 1):
        (log_loss(model(batch), batch.label) * (-scale).exp() + scale).backward()
        if step % 2 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return {"predictions": predictions(model), "scale": scale.detach(), "never": model.never.weight.detach()}


def global_losses():
    """A mean over clicked rows only, and a loss between all pairs of the global batch."""

    def loss(model, batch):
        logits = model(batch)
        clicked = fleet.mean((logits - batch.dense[:, 0]).square(), batch.label)
        return clicked + (logits[:, None] - fleet.all_gather(logits * batch.dense[:, 1])).cos().mean()

    model, optimizer = wrap(lambda: Net(nn.Tanh, optimizer=oarlock.SGD(0.5)), lambda p: torch.optim.SGD(p, 0.1))
    train(model, optimizer, "short", loss)
    return {"predictions": predictions(model)}


class EveryOption(Net):
    def __init__(self, memory=None):
        entry = [oarlock.CountFilterEntry(2, forget_every=6), oarlock.ProbabilityEntry(0.7), oarlock.ShowClickEntry()]
        table = {"optimizer": oarlock.Adam(0.01, eps=1e-4), "pooling": "mean", "entry": entry, "max_rows": 40}
        super().__init__(nn.Tanh, memory=memory, **table)
        wide = {"optimizer": oarlock.FTRL(l1=0.001), "pooling": "max", "max_rows": 100}
        self.wide = oarlock.SparseEmbedding(1, memory=memory, **wide)

    def forward(self, batch):
        wide = self.wide(batch.sparse["tags"]) + self.wide(batch.sparse["a"])
        return super().forward(batch, clicks=batch.label) + wide.squeeze(1)


def every_option(memory=None):
    model, optimizer = wrap(lambda: EveryOption(memory))
    sizes = []

    def after(step):
        dropped = model.embed.shrink(decay=0.5, min_score=0.1, max_idle=4) if step % 7 == 0 else 0
        sizes.append([len(model.embed), len(model.wide), dropped])

    train(model, optimizer, "short", after=after)
    state = model.embed.state_dict()
    exact = {name: state[name] for name in ("ids", "shows", "clicks", "seen", "waiting_ids", "waiting_marks")}
    return {"predictions": predictions(model), "sizes": torch.tensor(sizes), **exact}


def on_disk():
    """A bound on memory changes no bit."""

    def plain(memory):
        model, optimizer = wrap(lambda: Net(memory=memory))
        train(model, optimizer, "short")
        return {"predictions": predictions(model), **model.embed.state_dict()}

    for scenario, memory in ((every_option, 500), (plain, 1500)):
        torch.testing.assert_close(scenario(memory), scenario(None), rtol=0, atol=0)
    assert 50 < float(re.search(r"([\d.]+)% of lookups needed no disk", profiler.verdict())[1]) < 99
    return {}


def sixteen_bits():
    """Its gradients are sums of powers of two, which no layout rounds. So the draws alone decide every bit."""
    results = {}
    for dtype in ("bfloat16", "float16"):
        embed = oarlock.SparseEmbedding(3, dtype=dtype)
        optimizer = fleet.distributed_optimizer(None, embed)
        train(embed, optimizer, "test", lambda embed, batch: embed(batch.sparse).sum() / 8)
        results[dtype] = embed.read_rows(embed.all_rows()[0])
    return results


def read_ahead():
    """Plain tensors from a loader that is one batch ahead of the model, and a forward before the model is wrapped."""
    torch.manual_seed(0)
    model = nn.Sequential(oarlock.SparseEmbedding(2, optimizer=oarlock.SGD(0.5)), nn.Linear(2, 1))
    loader = fleet.distributed_loader(range(21), batch_size=10)
    model(next(iter(loader)))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    for ids, _ in itertools.pairwise(itertools.chain(loader, [None])):
        optimizer.zero_grad()
        (model(ids).squeeze(1) - ids % 2).square().mean().backward()
        optimizer.step()
    return {"rows": model[0].all_rows()[1]}


def stored_bytes():
    model = Net()
    model.embed.write_rows(torch.arange(5000), torch.arange(20_000.0).view(-1, 4))
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    fleet.save(f"{sys.argv[1]}.model", fleet.distributed_model(model))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(f"{sys.argv[1]}.model").iterdir())))
    loaded = fleet.load(f"{sys.argv[1]}.model", fleet.distributed_model(Net()))
    return {"digest": torch.tensor(list(digest.digest())), "loaded": loaded.embed.all_rows()[1]}


def non_finite():
    """The last worker's gradient is poisoned, first in the table and then in a parameter."""
    model, optimizer = wrap(Net)
    train(model, optimizer, "test")

    def state():
        moments = [value for state in optimizer.state.values() for value in state.values()]
        return [tensor.clone() for tensor in [*model.state_dict().values(), *moments]]

    before, last = state(), fleet.worker_num() - 1
    poison = float("inf") if fleet.worker_index() == last else 0
    for step, where in ((4, "table 'embed'"), (5, "parameter 'head.2.bias'")):
        batch = next(iter(dataset("short")))
        source = model.embed(batch.sparse) if "table" in where else model.head[2].bias
        optimizer.zero_grad()
        (log_loss(model(batch), batch.label) + poison * source.mean()).backward()
        try:
            optimizer.step()
        except oarlock.NonFiniteError as error:
            assert f"step {step}: the gradient of {where} on worker {last} is not finite" in str(error), error
        else:
            raise AssertionError("the step was taken")
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
    train(model, optimizer, "test")
    return {"predictions": predictions(model)}


SCENARIOS = [
    relu_20_steps,
    tanh_200_steps,
    one_id,
    awkward_loop,
    global_losses,
    every_option,
    stored_bytes,
    non_finite,
    sixteen_bits,
    on_disk,
    read_ahead,
]

if __name__ == "__main__":
    fleet.init()
    results = {f"{run.__name__}.{key}": value.contiguous() for run in SCENARIOS for key, value in run().items()}
    if fleet.is_first_worker():
        safetensors.torch.save_file(results, sys.argv[1])
