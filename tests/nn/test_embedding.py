import copy

import numpy as np
import pytest
import torch
from torch import nn

import oarlock
from oarlock import ConfigError, Slots, SparseEmbedding, fleet

EXTREMES = torch.tensor([0, -1, 1, -(2**63), 2**63 - 1, 2**32, 2**33])  # -1 has the bits of 2^64 - 1.


def trainable(module):
    return fleet.distributed_optimizer(None, fleet.distributed_model(module))


def slots(cells, names=("a",), weights=None):
    ids = torch.tensor([id for cell in cells for id in cell], dtype=torch.int64)
    return Slots(names, ids, torch.tensor([0, *np.cumsum([len(cell) for cell in cells])]), weights)


def test_every_id_has_a_row_of_its_own():
    embed = SparseEmbedding(4)
    rows = embed(EXTREMES)
    assert len(embed) == len(EXTREMES) == len(rows.unique(dim=0))
    assert torch.equal(embed.all_rows()[0], EXTREMES.sort().values)


def test_rows_survive_growth():
    embed, ids = SparseEmbedding(3), torch.arange(300_000) << 32
    values = torch.randn(len(ids), 3)
    for chunk in torch.arange(len(ids)).split(7001):
        embed.write_rows(ids[chunk], values[chunk])
    assert len(embed) == len(ids)
    assert torch.equal(embed.read_rows(ids), values)


def splitmix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_first_values_follow_the_documented_formula():
    import xxhash

    key = xxhash.xxh64_intdigest(b"items", 7)
    seeds = [splitmix(id % 2**64 ^ key) for id in EXTREMES.tolist()]
    bits = [[splitmix((seed + j * 0x9E3779B97F4A7C15) % 2**64) >> 40 for j in (1, 2, 3)] for seed in seeds]
    expected = (2 * torch.tensor(bits) + 1 - 2**24) / 2**24 * 0.5
    assert torch.equal(SparseEmbedding(3, name="items", seed=7, init_range=0.5)(EXTREMES), expected)


def test_a_table_is_named_by_its_path():
    model = fleet.distributed_model(nn.ModuleDict({"user": SparseEmbedding(2), "item": SparseEmbedding(2)}))
    assert torch.equal(model["item"](EXTREMES), SparseEmbedding(2, name="item")(EXTREMES))
    assert not torch.equal(model["item"](EXTREMES), model["user"](EXTREMES))
    with pytest.raises(ConfigError, match="two tables are named 'x'"):
        fleet.distributed_model(nn.Sequential(SparseEmbedding(2, name="x"), SparseEmbedding(2, name="x")))


def test_eval_changes_nothing_and_unknown_ids_read_as_zeros():
    embed = SparseEmbedding(2)
    known = embed(torch.tensor([5]))
    result = embed.eval()(torch.tensor([[5, 6]]))
    assert torch.equal(result, torch.stack([known[0], torch.zeros(2)])[None])
    assert len(embed) == 1
    assert not result.requires_grad


def reference_pool(rows, weights, pooling):
    if not len(rows):
        return rows.sum(0)
    rows = rows * weights[:, None]
    return {"sum": rows.sum(0), "mean": rows.sum(0) / weights.sum(), "max": rows.amax(0)}[pooling]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_pooling_matches_plain_torch_under_heavy_repeats(pooling, weighted):
    rng, padding = np.random.default_rng(0), 3
    embed = SparseEmbedding(5, optimizer=oarlock.SGD(0.1), pooling=pooling, padding_id=padding)
    start = torch.randn(8, 5, generator=torch.Generator().manual_seed(0))
    embed.write_rows(torch.arange(8), start)
    table, optimizer = start.clone().requires_grad_(), trainable(embed)
    for _ in range(5):
        cells = [rng.integers(0, 8, rng.integers(0, 12)).tolist() for _ in range(30)]
        weights = [torch.tensor(rng.uniform(0.5, 2, len(c)) if weighted else np.ones(len(c))).float() for c in cells]
        ours = embed(slots(cells, "abc", torch.cat(weights) if weighted else None))
        real = [torch.tensor(cell, dtype=torch.int64) != padding for cell in cells]
        theirs = [reference_pool(table[c][r], w[r], pooling) for c, w, r in zip(cells, weights, real, strict=True)]
        theirs = torch.stack(theirs).view(10, 3, 5)
        torch.testing.assert_close(ours, theirs)
        # Through `cat`, so that the gradient arrives as a slice of a wider tensor.
        direction = torch.tensor(rng.normal(size=(10, 17))).float()
        for result in (ours, theirs):
            (torch.cat([result.flatten(1), torch.ones(10, 2)], 1) * direction).sum().backward()
        optimizer.step()
        table.data -= 0.1 * table.grad
        table.grad = None
    assert len(embed) == 7
    torch.testing.assert_close(embed.read_rows(torch.arange(8)), table.data * (torch.arange(8) != padding)[:, None])


def test_slots_are_selected_by_name():
    embed, batch = SparseEmbedding(2), slots([[1], [2, 3], [], [4]], "ab")
    whole = embed(batch)
    assert torch.equal(embed(batch["b"]), whole[:, 1])
    assert torch.equal(embed(batch[["b", "a"]]), whole.flip(1))
    assert not whole[1, 0].any()


def test_a_table_looked_up_twice_takes_one_step_on_the_summed_gradient():
    twice, once = (SparseEmbedding(3, optimizer=oarlock.Adam(0.1)) for _ in range(2))
    optimizers = trainable(twice), trainable(once)
    first, second = torch.tensor([1, 2, 2]), torch.tensor([2, 9])
    for _ in range(3):
        (twice(first).square().sum() + twice(second).square().sum()).backward()
        once(torch.cat([first, second])).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(twice.all_rows(), once.all_rows())


def test_zero_grad_discards_sparse_gradients_and_a_frozen_table_takes_none():
    embed, ids = SparseEmbedding(2), torch.tensor([1])
    embed.write_rows(ids, torch.ones(1, 2))
    optimizer = trainable(embed)
    embed(ids).sum().backward()
    optimizer.zero_grad()
    optimizer.step()
    assert not embed.requires_grad_(False)(ids).requires_grad
    assert torch.equal(embed.read_rows(ids), torch.ones(1, 2))


def test_a_parent_module_zeroes_and_freezes_its_tables():
    model = nn.Sequential(nn.Sequential(SparseEmbedding(2)))
    optimizer = trainable(model)
    model(EXTREMES).sum().backward()
    model.zero_grad()
    optimizer.step()
    assert len(model[0][0]) == 0
    twin = copy.deepcopy(model)
    assert not model[0].requires_grad_(False)(EXTREMES).requires_grad
    assert twin(EXTREMES).requires_grad


def test_ways_of_stepping_that_would_miss_the_tables_are_refused():
    model = nn.Sequential(SparseEmbedding(2), nn.Linear(2, 1))
    with pytest.raises(ConfigError, match="piling up"):
        for _ in range(300):
            model(EXTREMES).sum().backward()
    plain, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    optimizer = fleet.distributed_optimizer(plain, model)
    scaler.scale(model(EXTREMES).sum()).backward()
    with pytest.raises(ConfigError, match="the tables never train"):
        plain.step()
    with pytest.raises(ConfigError, match='amp to "fp16"'):
        scaler.step(optimizer)


def test_sequence_keeps_the_last_ids_in_order():
    embed = SparseEmbedding(1, padding_id=0, optimizer=oarlock.SGD(1.0))
    embed.write_rows(torch.arange(10), torch.arange(10.0)[:, None])
    history = slots([[1, 2, 3, 4, 0], [], [5, 0, 6]])["a"]
    optimizer = trainable(embed)
    vectors, mask = embed.sequence(history, max_len=3)
    assert vectors.squeeze(2).tolist() == [[2, 3, 4], [0, 0, 0], [5, 6, 0]]
    assert mask.tolist() == [[True] * 3, [False] * 3, [True, True, False]]
    assert embed.sequence(history)[0].shape == (3, 4, 1)
    vectors.sum().backward()
    optimizer.step()
    assert embed.read_rows(torch.arange(1, 8)).squeeze(1).tolist() == [1, 1, 2, 3, 4, 5, 7]


def train_once(embed, optimizer, ids):
    embed(ids).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("how", ["deepcopy", "state_dict"])
def test_a_copy_has_every_row_and_goes_on_alike(how):
    def build():
        return SparseEmbedding(3, optimizer=oarlock.Adam(0.1), entry=oarlock.CountFilterEntry(2))

    original = build()
    optimizer = trainable(original)
    for ids in (EXTREMES, EXTREMES[:4], EXTREMES[:4]):
        train_once(original, optimizer, ids)
    twin = copy.deepcopy(original) if how == "deepcopy" else build()
    if how == "state_dict":
        twin(torch.tensor([99]))
        twin.load_state_dict(original.state_dict())
    train_once(twin, trainable(twin), EXTREMES)
    assert (len(original), len(twin)) == (4, 7)
    train_once(original, optimizer, EXTREMES)
    torch.testing.assert_close(twin.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_state_dict_without_rows_or_of_another_width_is_refused():
    with pytest.raises(RuntimeError, match="Missing key"):
        SparseEmbedding(2).load_state_dict({})
    with pytest.raises(RuntimeError, match="do not fit"):
        SparseEmbedding(2).load_state_dict(SparseEmbedding(3).state_dict())


def test_results_follow_the_model_to_another_type():
    embed = SparseEmbedding(2, optimizer=oarlock.SGD(1.0), init_range=0).double()
    optimizer = trainable(embed)
    result = embed(torch.tensor([1]))
    result.sum().backward()
    optimizer.step()
    assert result.dtype == torch.float64
    assert embed.read_rows(torch.tensor(1)).tolist() == [-1, -1]
    assert embed.to("meta")(torch.tensor([1])).device.type == "meta"


@pytest.mark.gpu
def test_a_cuda_model_trains_as_it_does_on_the_cpu():
    rows = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        model = fleet.distributed_model(nn.Sequential(SparseEmbedding(4), nn.Linear(4, 1)).to(device))
        optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        train_once(model, optimizer, EXTREMES.to(device))
        rows.append(model[0].all_rows()[1])
    torch.testing.assert_close(*rows)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: SparseEmbedding(0), "dim is 0"),
        (lambda: SparseEmbedding(2, pooling="avg"), "pooling is 'avg'"),
        (lambda: SparseEmbedding(2, optimizer="adam"), "oarlock.RowAdagrad"),
        (lambda: SparseEmbedding(2, entry=3), "CountFilterEntry"),
        (lambda: oarlock.Adam(lr=-1), "lr is -1"),
        (lambda: oarlock.ProbabilityEntry(1.5), "p is 1.5"),
        (lambda: SparseEmbedding(2)(torch.ones(2)), "int64"),
        (lambda: SparseEmbedding(2)(EXTREMES, clicks=EXTREMES), "ShowClickEntry"),
        (lambda: SparseEmbedding(2)(Slots("a", EXTREMES, torch.tensor([0, 9, 7]))), "inconsistent"),
        (lambda: SparseEmbedding(2).write_rows(EXTREMES, torch.ones(7, 3)), r"shape \[7, 2\]"),
        (lambda: slots([[1]])["b"], "no slot 'b'"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()


def test_the_optimizers_step_hooks_run(lone_worker):
    embed, heard = SparseEmbedding(2), []
    optimizer = trainable(embed)
    optimizer.register_step_pre_hook(lambda *_: heard.append(len(embed)))
    optimizer.register_step_post_hook(lambda *_: heard.append(len(embed)))
    embed(torch.tensor([5])).sum().backward()
    optimizer.step()
    assert heard == [0, 1]


@pytest.mark.parametrize("method", ["forward", "sequence"])
def test_weights_that_would_get_no_gradient_are_refused(method):
    look_up = getattr(oarlock.SparseEmbedding(2), method)
    slots = oarlock.Slots(["a"], torch.arange(3), torch.tensor([0, 3]), torch.ones(3, requires_grad=True))
    with pytest.raises(oarlock.ConfigError, match="no gradient"):
        look_up(slots["a"])
    with torch.no_grad():
        look_up(slots["a"])
