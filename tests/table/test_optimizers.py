import math

import pytest
import torch

import oarlock
from oarlock import SparseEmbedding, fleet

DIM, IDS = 5, 6


class RowAdagrad(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr})
        self.decay, self.total = weight_decay, 0.0

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        (row,) = group["params"]
        gradient = row.grad + self.decay * row
        self.total += gradient.square().mean()
        row -= group["lr"] * gradient / (self.total.sqrt() + 1e-8)


class Ftrl(torch.optim.Optimizer):
    """Algorithm 1 of McMahan et al. (2013), one coordinate at a time."""

    def __init__(self, params, lr, weight_decay, beta, l1, l2):
        super().__init__(params, {"lr": lr})
        self.settings, self.z, self.n = (weight_decay, beta, l1, l2), [0.0] * DIM, [0.0] * DIM

    @torch.no_grad()
    def step(self):
        (decay, beta, l1, l2), alpha = self.settings, self.param_groups[0]["lr"]
        (row,) = self.param_groups[0]["params"]
        for i in range(DIM):
            w = row[i].item()
            g = row.grad[i].item() + decay * w
            sigma = (math.sqrt(self.n[i] + g * g) - math.sqrt(self.n[i])) / alpha
            self.z[i] += g - sigma * w
            self.n[i] += g * g
            shrunk = self.z[i] - math.copysign(l1, self.z[i])
            row[i] = 0 if abs(self.z[i]) <= l1 else -shrunk / ((beta + math.sqrt(self.n[i])) / alpha + l2)


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (oarlock.SGD, torch.optim.SGD, {}),
        (oarlock.Adagrad, torch.optim.Adagrad, {}),
        (oarlock.Adagrad, torch.optim.Adagrad, {"initial_accumulator_value": 0.5, "eps": 0.1}),
        (oarlock.RowAdagrad, RowAdagrad, {}),
        (oarlock.Adam, torch.optim.Adam, {}),
        (oarlock.Adam, torch.optim.Adam, {"betas": (0.5, 0.9), "eps": 0.01}),
        (oarlock.FTRL, Ftrl, {"beta": 1.0, "l1": 1.5, "l2": 0.3}),
    ],
)
def test_each_row_follows_its_own_reference_optimizer_under_a_scheduler(ours, theirs, settings, weight_decay):
    settings = {"lr": 0.1, "weight_decay": weight_decay, **settings}
    random = torch.Generator().manual_seed(0)
    embed = SparseEmbedding(DIM, optimizer=ours(**settings))
    start = torch.randn(IDS, DIM, generator=random)
    embed.write_rows(torch.arange(IDS), start)
    optimizer = fleet.distributed_optimizer(None, embed)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    rows = [row.clone().requires_grad_() for row in start]
    references = [theirs([row], **settings) for row in rows]
    for step in range(40):
        ids = torch.randint(0, IDS, (5,), generator=random)
        direction = torch.randn(5, DIM, generator=random)
        (embed(ids) * direction).sum().backward()
        optimizer.step()
        scheduler.step()
        for id in ids.unique():
            rows[id].grad = direction[ids == id].sum(0)
            references[id].param_groups[0]["lr"] = 0.1 * 0.95**step
            references[id].step()
    torch.testing.assert_close(embed.read_rows(torch.arange(IDS)), torch.stack(rows).detach())
    assert ours is not oarlock.FTRL or 0 < (torch.stack(rows) == 0).sum() < IDS * DIM


@pytest.mark.parametrize(
    "rule", [oarlock.Adagrad(eps=0), oarlock.RowAdagrad(eps=0), oarlock.Adam(eps=0), oarlock.FTRL(beta=0)]
)
def test_a_zero_gradient_or_rate_never_makes_nan(rule):
    embed = SparseEmbedding(2, optimizer=rule)
    optimizer = fleet.distributed_optimizer(None, embed)
    for scale, rate in ((0, 0.1), (1, 0)):
        optimizer.param_groups[0]["lr"] = rate
        (embed(torch.tensor([1])) * scale).sum().backward()
        optimizer.step()
    assert embed.all_rows()[1].isfinite().all()
