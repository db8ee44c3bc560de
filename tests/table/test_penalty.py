"""L2 on the whole table, against a dense matrix in which every row shrinks at every step."""

import copy

import numpy as np
import pytest
import torch

import oarlock
from oarlock import SparseEmbedding, fleet
from oarlock.checkpoint import Reader
from oarlock.serving.tables import ServedRows

pytestmark = pytest.mark.usefixtures("lone_worker")
DIM = 5
IDS = torch.arange(300)
L2 = 0.4


def table(l2=L2, **options):
    return SparseEmbedding(DIM, optimizer=oarlock.RowAdagrad(0.1, l2=l2), init_range=0.5, **options)


def batch(step):
    """Skewed, so that some ids wait many steps for their next turn."""
    random = torch.Generator().manual_seed(step)
    return (len(IDS) * torch.rand(40, generator=random) ** 3).long(), torch.randn(40, DIM, generator=random)


def rate(step):
    return 0.1 * 0.98**step


def train(embed, steps, optimizer=None):
    optimizer = optimizer or fleet.distributed_optimizer(None, embed)
    for step in steps:
        ids, aims = batch(step)
        optimizer.param_groups[0]["lr"] = rate(step)
        (embed(ids) - aims).square().sum().backward()
        optimizer.step()
    return embed.read_rows(IDS)


def eager(steps):
    weights = table()(IDS).detach().double()
    totals = torch.zeros(len(IDS), 1, dtype=torch.float64)
    step_sizes = torch.zeros_like(totals)
    for step in steps:
        ids, aims = batch(step)
        gradient = torch.zeros_like(weights).index_add_(0, ids, 2 * (weights[ids] - aims))
        totals += gradient.square().mean(1, keepdim=True)
        step_sizes[ids] = rate(step) / (totals[ids].sqrt() + 1e-8)
        weights = (weights - step_sizes * gradient) * torch.exp(-step_sizes * L2)
    return (weights * (totals > 0)).float()


@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-6), ({"memory": 2000}, 1e-6), ({"dtype": "float16"}, 3e-3)])
def test_every_reader_sees_rows_that_shrink_at_every_step(tmp_path, options, tolerance):
    embed = table(**options)
    rows = train(embed, range(50))
    torch.testing.assert_close(rows, eager(range(50)), atol=tolerance, rtol=0)
    assert (rows - train(table(0), range(50))).abs().max() > 0.1
    ids, weights = embed.all_rows()
    assert torch.equal(weights, rows[ids])
    fleet.save(tmp_path / "model", embed)
    assert torch.equal(fleet.load(tmp_path / "model", table(**options)).read_rows(IDS), rows)


def test_it_ends_at_the_minimum_of_the_penalised_loss():
    embed = SparseEmbedding(1, optimizer=oarlock.RowAdagrad(0.3, l2=0.1))
    optimizer = fleet.distributed_optimizer(None, embed)
    for step in range(1500):
        ids = torch.tensor([1, 2] if step % 10 == 0 else [1])
        ((embed(ids) - 1).square().sum() / 2).backward()
        optimizer.step()
    # An id in a share p of the steps minimises p (w - 1)² / 2 + l2 w² / 2.
    assert embed.read_rows(torch.tensor([1, 2])).flatten().tolist() == pytest.approx([1 / 1.1, 0.1 / 0.2], abs=0.02)


def test_a_copy_goes_on_to_the_same_bits_and_a_written_row_stays_as_written():
    embed = table()
    optimizer = fleet.distributed_optimizer(None, embed)
    train(embed, range(20), optimizer)
    twin = copy.deepcopy(embed)
    assert torch.equal(train(twin, range(20, 40)), train(embed, range(20, 40), optimizer))
    embed.write_rows(IDS, torch.ones(len(IDS), DIM))
    assert (embed.read_rows(IDS) == 1).all()


@pytest.mark.parametrize(("before", "after"), [(L2, L2), (L2, 0), (0, L2)])
def test_a_checkpoint_gives_the_weights_of_its_last_step_to_any_table(tmp_path, before, after):
    embed = fleet.distributed_model(table(before, name="ids"))
    optimizer = fleet.distributed_optimizer(None, embed)
    run = fleet.Run(tmp_path, embed, optimizer)
    for step in run.batches(range(20)):
        rows = train(embed, [step], optimizer)
    run.close()
    (checkpoint,) = tmp_path.glob("checkpoints/step-*")
    loaded = fleet.load(checkpoint, table(after, name="ids"))
    assert torch.equal(loaded.read_rows(IDS), rows)
    assert loaded.state_dict()["state"][:, 0].min() > 0
    served, _ = ServedRows.load(Reader(checkpoint), "ids", None).look_up(IDS.numpy().astype(np.uint64))
    np.testing.assert_array_equal(served, rows)
