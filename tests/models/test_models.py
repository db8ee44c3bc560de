"""Each model against its paper's formula, written out one feature at a time."""

import itertools

import numpy as np
import pytest
import torch

from oarlock import Batch, Slots, SparseEmbedding
from oarlock.models.base import Inputs
from oarlock.models.dcn import DCN
from oarlock.models.deepfm import DeepFM
from oarlock.models.dense import DenseTransform
from oarlock.models.dnn import DNN
from oarlock.models.fm import FM
from oarlock.models.layers import Hidden
from oarlock.models.lr import LR
from oarlock.models.wide_deep import WideDeep
from oarlock.nn.handle import dense_only

DIM, SLOTS, DENSE = 3, 3, 2
HIDDEN = Hidden([5, 4])
BUILDERS = {
    "lr": LR,
    "fm": lambda inputs: FM(inputs, DIM),
    "dnn": lambda inputs: DNN(inputs, DIM, HIDDEN),
    "wide_deep": lambda inputs: WideDeep(inputs, DIM, HIDDEN),
    "deepfm": lambda inputs: DeepFM(inputs, DIM, HIDDEN),
    "dcn": lambda inputs: DCN(inputs, DIM, HIDDEN, cross_layers=2),
}


def make_batch(rows, slots, dense, most_ids):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(most_ids + 1, (rows * slots,), generator=generator)
    count = int(lengths.sum())
    ids, weights = torch.randint(12, (count,), generator=generator), torch.rand(count, generator=generator) + 0.5
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    sparse = Slots([f"s{k}" for k in range(slots)], ids, offsets, weights, rows=rows)
    return Batch(None, torch.randn(rows, dense, generator=generator), sparse)


def make_model(name, slots=SLOTS, dense=DENSE, labels=None):
    torch.manual_seed(0)
    table = lambda width: SparseEmbedding(width, name="ids", init_range=0.5)  # noqa: E731
    model = BUILDERS[name](Inputs(slots, DenseTransform(dense), labels, table))
    for parameter in model.parameters():
        parameter.data.uniform_(-0.5, 0.5)
    return model


def network(tower, x):
    first = torch.cat([part for part in (tower.sparse_weight, tower.dense_weight) if part is not None], 1)
    x = first @ x + tower.bias
    for layer in tower.rest:
        if isinstance(layer, torch.nn.Linear):
            x = layer.weight @ x.clamp(min=0) + layer.bias
    return x


def formula(name, model, cells, dense, task):
    """One row's logit for one label. `cells` has, for each slot, its ids' table rows times their weights."""
    tasks = model.inputs.outputs
    ids = [row for cell in cells for row in cell]
    skip = 0 if name in ("dnn", "dcn") else tasks
    x = torch.cat([*(sum(cell, torch.zeros(model.width))[skip:] for cell in cells), dense])
    logit = torch.zeros(())
    if name in ("lr", "fm", "wide_deep", "deepfm"):
        logit += model.linear.bias[task] + sum(row[task] for row in ids)
        logit += sum(model.linear.weight[task, k] * value for k, value in enumerate(dense))
    if name in ("fm", "deepfm"):
        own = slice(task * DIM, (task + 1) * DIM)
        factors = [row[tasks:][own] for row in ids] + [model.dense_factors[k, own] * v for k, v in enumerate(dense)]
        logit += sum(left @ right for left, right in itertools.combinations(factors, 2))
    if name in ("dnn", "wide_deep", "deepfm", "dcn"):
        logit += network(model.deep, x)[task]
    if name == "dcn":
        crossed = x
        for layer in model.cross:
            crossed = x * (layer.weight @ crossed + layer.bias) + crossed
        logit += model.cross_output.weight[task] @ crossed
    return logit


@pytest.mark.parametrize(
    ("slots", "dense", "labels", "most_ids"),
    [(SLOTS, DENSE, None, 1), (SLOTS, DENSE, 2, 3), (1, 0, None, 4), (0, DENSE, 1, 1)],
    ids=["one id a slot", "lists and two labels", "no dense", "no sparse"],
)
@pytest.mark.parametrize("name", BUILDERS)
def test_model_follows_its_paper(name, slots, dense, labels, most_ids):
    model, batch = make_model(name, slots, dense, labels), make_batch(7, slots, dense, most_ids)
    logits = model(batch)
    assert logits.shape == ((7, labels) if labels else (7,))
    sparse = batch.sparse
    rows = model.embed(sparse.ids) * sparse.weights[:, None] if slots else []
    cells = [list(rows[start:end]) for start, end in itertools.pairwise(sparse.offsets.tolist())]
    values = batch.dense.sign() * batch.dense.abs().log1p()
    with torch.no_grad():
        expected = [
            formula(name, model, cells[row * slots : (row + 1) * slots], values[row], task)
            for row in range(7)
            for task in range(labels or 1)
        ]
    torch.testing.assert_close(logits.flatten(), torch.stack(expected))


@pytest.mark.parametrize("name", BUILDERS)
def test_model_scores_no_rows(name):
    assert make_model(name).eval()(make_batch(0, SLOTS, DENSE, 2)).shape == (0,)


def test_no_hidden_layer_leaves_one_linear_layer():
    model = DNN(Inputs(26, DenseTransform(13)), 16, Hidden([], 0.5, True))
    assert sum(parameter.numel() for parameter in dense_only(model.parameters())) == 26 * 16 + 13 + 1


def test_batch_norm_uses_running_statistics_for_one_row():
    model = DNN(Inputs(0, DenseTransform(DENSE)), DIM, Hidden([8], batch_norm=True))
    many, one = make_batch(9, 0, DENSE, 0), make_batch(1, 0, DENSE, 0)
    assert not torch.allclose(model.train()(many), model.eval()(many))
    torch.testing.assert_close(model.train()(one), model.eval()(one))


def test_dropout_acts_only_in_training():
    model = DNN(Inputs(0, DenseTransform(DENSE)), DIM, Hidden([64], dropout=0.5))
    batch = make_batch(9, 0, DENSE, 0)
    assert not torch.equal(model.train()(batch), model(batch))
    assert torch.equal(model.eval()(batch), model(batch))


def transformed(*columns):
    raw = torch.tensor(np.stack(columns, 1), dtype=torch.float32)
    return DenseTransform.fit(raw)(raw).numpy()


@pytest.mark.parametrize(
    "distort",
    [lambda z: np.exp(3 * z + 8), lambda z: z * 1e-6, lambda z: 1.6e9 + z * 1e6, lambda z: np.sinh(3 * z) * 100],
    ids=["counts to millions", "tiny", "timestamps", "both signs"],
)
def test_transform_comes_near_a_standard_normal(distort):
    normal = np.random.default_rng(0).normal(size=5000)
    values = transformed(distort(normal))[:, 0]
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.01)
    assert np.corrcoef(values, normal)[0, 1] > 0.93


def test_transform_leaves_a_mild_skew_nearly_linear():
    column = np.random.default_rng(0).exponential(size=5000)
    assert np.corrcoef(transformed(column)[:, 0], column)[0, 1] > 0.98


def test_transform_keeps_the_order_of_rare_values():
    column = np.r_[np.zeros(20_000), 10.0 ** np.arange(1, 7)]
    assert (np.diff(transformed(column)[-7:, 0]) > 0).all()


def test_transform_flags_only_columns_with_missing_values():
    values = transformed([1, 2, 3, 4], [5, np.nan, 7, 9], [np.nan] * 4, [3] * 4)
    assert values[1, 1] == 0
    np.testing.assert_allclose(values[:, 2:4], 0, atol=1e-6)
    assert values[:, 4:].tolist() == [[0, 1], [1, 1], [0, 1], [0, 1]]


def test_transform_bounds_values_that_the_sample_never_had():
    transform = DenseTransform.fit(torch.rand(100, 1) * 1e-3)
    assert transform(torch.tensor([[3e38], [-3e38], [torch.nan]])).flatten().tolist() == [10, -10, 0]


def test_buckets_are_quantiles_or_values_and_pieces_add_up_to_a_rank():
    many = torch.arange(1000.0) ** 2
    few = torch.arange(1000.0) % 3
    sample = torch.stack([many, few, torch.ones(1000), torch.full((1000,), torch.nan)], 1)
    transform = DenseTransform.fit(sample, pieces=10, buckets=4)
    assert transform.buckets.counts == [4, 3, 0, 0] and transform.pieces.counts == [10, 2, 0, 0]
    buckets = transform.buckets(sample)
    assert buckets[:, :4].argmax(1).bincount().tolist() == pytest.approx([250] * 4, abs=1)
    assert torch.equal(buckets[:, 4:].argmax(1), few.long())
    ranks = transform.pieces(sample)[:, :10].sum(1)
    torch.testing.assert_close((ranks - ranks[0]) / (ranks[-1] - ranks[0]), torch.arange(1000) / 999, atol=0.03, rtol=0)
    outside = torch.tensor([[-3e38] * 4, [3e38] * 4, [torch.nan] * 4])
    assert transform(outside).shape == (3, transform.width) and transform(outside).isfinite().all()
    torch.testing.assert_close(transform.buckets(outside)[:2, :4], buckets[[0, -1], :4])
    assert not transform.buckets(outside)[2].any()
