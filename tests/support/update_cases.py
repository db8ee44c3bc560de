"""Training loops that must end the same in plain PyTorch and on any number of workers.

Run as a script, every worker trains each case, and worker 0 stores the weights or the error in results.pt.
"""

import dataclasses
import sys
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import oarlock
from oarlock import fleet
from oarlock.models.layers import Hidden
from oarlock.parallel.exchange import reducers

IDS = 12
BATCH = 16
# The last batch has two rows, so a third worker's slice of it is empty.
ROWS = 3 * BATCH + 2
LR = 0.05
random = torch.Generator().manual_seed(0)
FIRST_ROWS = torch.randn(IDS, 4, generator=random)
DATA = (
    torch.randint(IDS, (ROWS, 2), generator=random),
    torch.randn(ROWS, 3, generator=random),
    torch.randint(3, (ROWS,), generator=random),
    torch.rand(ROWS, generator=random) + 0.1,
)
DATA[2][-2:] = torch.tensor([1, 2])
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


class Repeated(nn.Module):
    """Its first layer's gradient comes in two parts, with another layer's in between."""

    def __init__(self, width):
        super().__init__()
        self.middle = nn.Linear(width, width)
        self.twice = nn.Linear(width, width)

    def forward(self, x):
        for layer in (self.twice, self.middle, self.twice):
            x = checkpoint(layer, x, use_reentrant=True)
        return x


class Net(nn.Module):
    def __init__(self, embed, norm):
        super().__init__()
        torch.manual_seed(1)
        self.first = nn.Linear(3 if embed is None else 11, 8)
        self.norm = norm(8)
        self.last = nn.Linear(8, 3)
        self.task_weight = nn.Parameter(torch.tensor(0.7))
        self.embed = embed

    def forward(self, ids, x):
        if self.embed is not None:
            x = torch.cat([self.embed(ids).flatten(1), x], 1)
        return self.last(self.norm(self.first(x)).tanh())


@dataclasses.dataclass
class Seen:
    """What a loss may use. `mean`, `sum` and `gather` are Oarlock's on workers, and torch's in the reference."""

    model: Net
    out: torch.Tensor
    y: torch.Tensor
    w: torch.Tensor
    mean: Callable
    sum: Callable
    gather: Callable

    @property
    def each(self):
        return F.cross_entropy(self.out, self.y, reduction="none")

    @property
    def hot(self):
        return F.one_hot(self.y, 3).float()


def usual(s):
    return F.cross_entropy(s.out, s.y)


def summed(s):
    return F.cross_entropy(s.out, s.y, reduction="sum")


def class_weighted(s):
    return F.cross_entropy(s.out, s.y, CLASS_WEIGHTS)


@dataclasses.dataclass
class Case:
    loss: Callable = usual
    norm: Callable = nn.Identity
    tables: bool = True
    strategy: dict = dataclasses.field(default_factory=dict)
    after_backward: Callable = lambda model: None
    fetches_early: bool = False
    batches_a_step: int = 1
    tolerance: float = 2e-5


def clip_norm(model):
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.05) > 0.05


MERGE = {"gradient_merge": 2}
EXACT = {
    "mean": Case(),
    "sum": Case(summed),
    "sum without tables": Case(summed, tables=False),
    "class weights": Case(class_weighted),
    "class weights without tables": Case(class_weighted, tables=False),
    "ignore_index": Case(lambda s: F.cross_entropy(s.out, s.y, ignore_index=0)),
    "label smoothing": Case(lambda s: F.cross_entropy(s.out, s.y, CLASS_WEIGHTS, ignore_index=0, label_smoothing=0.2)),
    "soft labels": Case(lambda s: F.cross_entropy(s.out, s.hot * 0.7 + 0.1)),
    "binary sum": Case(lambda s: F.binary_cross_entropy_with_logits(s.out, s.hot, reduction="sum")),
    "binary pos_weight": Case(lambda s: F.binary_cross_entropy_with_logits(s.out, s.hot, pos_weight=CLASS_WEIGHTS)),
    "mse sum": Case(lambda s: F.mse_loss(s.out, s.hot, reduction="sum")),
    "l1 sum": Case(lambda s: F.l1_loss(s.out, s.hot, reduction="sum")),
    "huber sum": Case(lambda s: F.huber_loss(s.out, s.hot, reduction="sum")),
    "margin sum": Case(lambda s: F.multi_margin_loss(s.out, s.y, reduction="sum")),
    "ranking sum": Case(lambda s: F.margin_ranking_loss(s.out[:, 0], s.out[:, 1], s.w.sign(), 1.0, reduction="sum")),
    "batchmean": Case(lambda s: F.kl_div(s.out.log_softmax(1), s.hot * 0.7 + 0.1, reduction="batchmean")),
    "losses added": Case(lambda s: 0.1 * summed(s) + class_weighted(s) + 2 * F.mse_loss(s.out, s.hot)),
    "losses stacked": Case(lambda s: torch.stack([summed(s), class_weighted(s)]).mean()),
    "learned task weight": Case(lambda s: s.model.task_weight * summed(s) + usual(s)),
    "sum with a penalty": Case(lambda s: summed(s) + 0.1 * s.model.last.weight.square().sum()),
    "mean with a norm penalty": Case(lambda s: usual(s) + s.model.last.weight.norm()),
    "sum by hand": Case(lambda s: s.each.sum()),
    "sum over len": Case(lambda s: s.each.sum() / len(s.y)),
    "mean of chosen rows": Case(lambda s: s.each[s.y > 0].mean()),
    "weighted mean by hand": Case(lambda s: (s.each * s.w).sum() / s.w.sum()),
    "divided before the sum": Case(lambda s: (s.each / len(s.y)).sum()),
    "sum times a factor over len": Case(lambda s: usual(s) + 0.3 / max(len(s.y), 1) * s.out.square().sum()),
    "sum times a round factor": Case(lambda s: 0.25 * summed(s)),
    "dot over the weights": Case(lambda s: s.each @ s.w / s.w.sum()),
    "masked mean": Case(lambda s: s.each.masked_fill(s.y == 0, 0).sum() / (s.y > 0).sum()),
    "loop over the rows": Case(lambda s: sum(map(F.cross_entropy, s.out, s.y), s.out.sum() * 0) / max(len(s.y), 1)),
    "penalty on chosen weights": Case(lambda s: usual(s) + 0.1 * s.model.last.weight[[0, 2]].square().sum()),
    "penalty over len": Case(lambda s: usual(s) + s.model.last.weight.square().sum() / max(len(s.y), 1)),
    "fleet.mean": Case(lambda s: s.mean(s.each, s.w)),
    "fleet.sum": Case(lambda s: s.sum(s.each)),
    "root of fleet.mean": Case(lambda s: s.mean(s.each).sqrt() + usual(s)),
    "fleet.all_gather": Case(lambda s: s.gather(s.out).logsumexp(0).sum()),
    "cross entropy over gathered rows": Case(
        lambda s: F.cross_entropy(s.gather(s.out), s.gather(s.y), reduction="sum")
    ),
    "next batch before backward": Case(fetches_early=True),
    "batch norm": Case(norm=nn.BatchNorm1d, tolerance=2e-4),
    "batch norm with a sum": Case(summed, nn.BatchNorm1d, tables=False, tolerance=2e-4),
    "batch norm, recomputed": Case(norm=nn.BatchNorm1d, strategy={"recompute": ["norm"]}, tolerance=2e-4),
    "reentrant checkpoints": Case(summed, Repeated),
    "clip_grad_norm_": Case(after_backward=clip_norm),
    "accumulated, and clipped each time": Case(after_backward=clip_norm, batches_a_step=2),
    "a last call with no rows": Case(lambda s: summed(s) + s.model(DATA[0][:0], DATA[1][:0]).sum()),
    "a last backward pass with no rows": Case(
        after_backward=lambda model: model(DATA[0][:0], DATA[1][:0]).sum().backward()
    ),
    "clip_grad_value_": Case(after_backward=lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.003)),
    "merged sums": Case(summed, strategy=MERGE),
    "merged class weights": Case(class_weighted, strategy=MERGE),
    "merged fleet.mean": Case(lambda s: s.mean(s.each, s.w), strategy=MERGE),
    "merged fleet.sum": Case(lambda s: s.sum(s.each), strategy=MERGE),
    "fp16 sum": Case(lambda s: summed(s) * 0.01, strategy={"amp": "fp16"}, tolerance=1e-3),
    "sharded sum": Case(summed, strategy={"sharding": 1}),
}
REFUSED = {
    "root of a mean": (Case(lambda s: usual(s).sqrt()), "applies sqrt"),
    "largest loss": (Case(lambda s: s.each.max()), "takes the max"),
    "ratio of sums": (Case(lambda s: s.each.sum() / s.out.exp().sum()), "multiplies or divides"),
    "in-batch negatives": (Case(lambda s: F.cross_entropy(s.out @ s.out.T, torch.arange(len(s.y)))), "all_gather"),
    "centred rows": (Case(lambda s: (s.out - s.out.mean(0)).square().mean()), "all_gather"),
    "normalised weights": (Case(lambda s: (s.each * (s.w / s.w.sum())).sum()), "normalised"),
    "mean over a mean": (Case(lambda s: (s.each * s.w).mean() / s.w.mean()), "differs between workers"),
    "unknown reduction": (Case(lambda s: torch.trace(s.out.T @ s.out)), "not a plain sum or mean"),
    "merged sum and mean": (Case(lambda s: summed(s) + usual(s), strategy=MERGE), "larger batch"),
    "merged root": (Case(lambda s: s.mean(s.each).sqrt(), strategy=MERGE), "larger batch"),
}


def train(case, model, optimizer, batches, collectives):
    batches = iter(batches)
    batch = next(batches)
    done = 0
    while batch is not None:
        ids, x, y, w = batch
        loss = case.loss(Seen(model, model(ids, x), y, w, *collectives))
        if case.fetches_early:
            batch = next(batches, None)
        if done % case.batches_a_step == 0:
            optimizer.zero_grad()
        loss.backward()
        case.after_backward(model)
        done += 1
        if done % case.batches_a_step == 0:
            optimizer.step()
        if not case.fetches_early:
            batch = next(batches, None)


def plain_mean(values, weight=None):
    return values.mean() if weight is None else (values * weight).sum() / weight.sum()


def in_plain_torch(case):
    embed = nn.Embedding.from_pretrained(FIRST_ROWS.clone(), freeze=False) if case.tables else None
    model = Net(embed, case.norm)
    size = BATCH * case.strategy.get("gradient_merge", 1)
    batches = zip(*(tensor.split(size) for tensor in DATA), strict=True)
    train(case, model, torch.optim.SGD(model.parameters(), LR), batches, (plain_mean, torch.sum, torch.clone))
    return model.state_dict()


def in_oarlock(case):
    fleet.init(fleet.DistributedStrategy(**case.strategy))
    embed = oarlock.SparseEmbedding(4, optimizer=oarlock.SGD(LR)) if case.tables else None
    model = fleet.distributed_model(Net(embed, case.norm))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), LR), model)
    if case.tables:
        embed.write_rows(torch.arange(IDS), FIRST_ROWS)
    batches = fleet.distributed_loader(TensorDataset(*DATA), batch_size=BATCH)
    train(case, model, optimizer, batches, (fleet.mean, fleet.sum, fleet.all_gather))
    weights = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("embed.")}
    if case.tables:
        weights["embed.weight"] = embed.all_rows()[1]
    return weights


def drifting(change):
    """The step at which workers that `change` sets apart are stopped, and why."""
    fleet.init()
    model = fleet.distributed_model(Net(None, nn.Identity))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), LR), model)
    try:
        for ids, x, y, _ in fleet.distributed_loader(TensorDataset(*DATA), batch_size=BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(ids, x), y).backward()
            optimizer.step()
            if fleet.worker_index() == 1:
                change(model, optimizer)
    except oarlock.ConfigError as error:
        return optimizer.steps, str(error)
    return None


def saving_after_drift():
    fleet.init()
    model = fleet.distributed_model(Net(None, nn.Identity))
    model.last.bias.data += fleet.worker_index()
    fleet.save("drifted", model)


def table_outside_the_model():
    fleet.init()
    embed = oarlock.SparseEmbedding(3)
    model = fleet.distributed_model(nn.Linear(3, 1))
    model(embed(torch.arange(4))).mean().backward()


def dropout_masks():
    """Each worker's mask, and a number that it draws afterwards."""
    fleet.init()
    torch.manual_seed(0)
    model = fleet.distributed_model(nn.Dropout())
    masks = [fleet.all_gather(model(torch.ones(1, 64))) for _ in range(2)]
    return torch.cat(masks), fleet.all_gather(torch.rand(1))


def built_in_masks():
    """Those of two steps of a built-in model, for each row of the global batch."""
    fleet.init()
    torch.manual_seed(0)
    model = fleet.distributed_model(nn.Sequential(*Hidden([], dropout=0.5).after(8)))
    optimizer = fleet.distributed_optimizer(None, model)
    masks = []
    for (rows,) in fleet.distributed_loader(TensorDataset(torch.ones(2 * BATCH, 64)), batch_size=BATCH):
        masks.append(fleet.all_gather(model(rows)))
        optimizer.step()
    return torch.cat(masks)


def steps_of_tables():
    """How many steps each table counts in four of its model's. Rows decay and go idle by that count."""
    fleet.init()
    names = ["frozen", "in eval", "unused", "cleared", "for one row", "of another optimizer", "of neither optimizer"]
    model = fleet.distributed_model(nn.ModuleDict({name: oarlock.SparseEmbedding(2) for name in names}))
    groups = [[*model[name].parameters()] for name in ("frozen", "of another optimizer")]
    optimizers = [fleet.distributed_optimizer(torch.optim.SGD(group, LR), model) for group in groups]
    model["frozen"].requires_grad_(False)
    model["in eval"].eval()
    for (ids,) in fleet.distributed_loader(TensorDataset(torch.arange(ROWS)), batch_size=BATCH):
        used = [name for name in names if name != "unused" and (name != "for one row" or BATCH - 1 in ids)]
        sum(model[name](ids).sum() for name in used).backward()
        model["cleared"].zero_grad()
        for optimizer in optimizers:
            optimizer.step()
    return {name: int(table.state_dict()["step"]) for name, table in model.items()}


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except oarlock.ConfigError as error:
        return str(error)


def main():
    reducers.BUCKET_BYTES = 64  # So that some are sent during backward.
    cases = EXACT | {name: case for name, (case, _) in REFUSED.items()}
    results = {name: outcome(in_oarlock, case) for name, case in cases.items() if name in (sys.argv[1:] or cases)}
    results["rates drift"] = drifting(lambda _, optimizer: optimizer.param_groups[0].update(lr=LR / 2))
    results["weights drift"] = drifting(lambda model, _: model.last.bias.data.add_(0.01))
    results["saving after drift"] = outcome(saving_after_drift)
    results["table outside"] = outcome(table_outside_the_model)
    results["steps of tables"] = steps_of_tables()
    results["dropout"] = dropout_masks()
    results["built-in dropout"] = built_in_masks()
    if fleet.worker_index() == 0:
        torch.save(results, "results.pt")


if __name__ == "__main__":
    main()
