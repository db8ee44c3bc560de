"""Rows in 16 bits, against torch's own types."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch

import oarlock
from oarlock import SparseEmbedding, fleet
from oarlock.table import precision

pytestmark = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def rounded(values, dtype):
    return values.to(getattr(torch, dtype)).float()


def test_every_number_is_read_and_rounded_as_torch_does(dtype):
    bits = torch.arange(-(2**15), 2**15).short()
    every = bits.view(getattr(torch, dtype)).float()
    finite = every.isfinite()
    halves = bits[finite].numpy().view(np.uint16)
    assert precision.widen(dtype, halves).tobytes() == every[finite].numpy().tobytes()
    assert precision.narrow(dtype, every[finite].numpy()).tolist() == halves.tolist()
    steps = every[finite].sort().values
    for share in (0.25, 0.5, 0.75):
        between = steps[:-1] + share * steps.diff()
        ours = precision.widen(dtype, precision.narrow(dtype, between.numpy()))
        assert ours.tolist() == rounded(between, dtype).tolist()
    too_large = precision.narrow(dtype, np.array([np.finfo(np.float32).max, -np.inf], np.float32))
    assert precision.widen(dtype, too_large).tolist() == [steps[-1], steps[0]]


@pytest.mark.parametrize("start", [1.0, -3e-6])
def test_steps_far_below_the_gap_between_two_numbers_add_up(dtype, start):
    embed = SparseEmbedding(3, optimizer=oarlock.SGD(1.0), dtype=dtype)
    ids = torch.arange(2000)
    embed.write_rows(ids, torch.full((2000, 3), start))
    before = embed.read_rows(ids)
    optimizer = fleet.distributed_optimizer(None, embed)
    for _ in range(100):
        embed(ids).backward(torch.full((2000, 3), start * 1e-4))
        optimizer.step()
    moved = (before - embed.read_rows(ids)) / start
    assert moved.mean() == pytest.approx(0.01, rel=0.05)
    assert np.abs(np.corrcoef(moved.T) - np.eye(3)).max() < 0.1, "each weight has a draw of its own"


@pytest.mark.parametrize("rule", [oarlock.SGD, oarlock.Adagrad, oarlock.RowAdagrad, oarlock.Adam, oarlock.FTRL])
def test_a_step_is_that_of_float32_rounded_up_or_down(dtype, rule):
    narrow, wide = (SparseEmbedding(5, optimizer=rule(0.1), dtype=each) for each in (dtype, torch.float32))
    optimizers = [fleet.distributed_optimizer(None, embed) for embed in (narrow, wide)]
    ids = torch.arange(300)
    assert torch.equal(narrow(ids), rounded(wide(ids), dtype))
    for step in range(3):
        wide.write_rows(ids, narrow(ids))
        for embed, optimizer in zip((narrow, wide), optimizers, strict=True):
            embed(ids).backward(torch.randn(300, 5, generator=torch.Generator().manual_seed(step)))
            optimizer.step()
        ours, exact = narrow.state_dict(), wide.state_dict()
        assert torch.equal(ours["state"], exact["state"])
        assert torch.equal(ours["weight"], rounded(ours["weight"], dtype))
        torch.testing.assert_close(
            ours["weight"], exact["weight"], rtol=torch.finfo(getattr(torch, dtype)).eps, atol=6e-8
        )


def test_files_hold_16_bits_and_load_into_a_table_of_any_type(dtype, tmp_path, lone_worker):
    embed = fleet.distributed_model(SparseEmbedding(3, dtype=dtype))
    weights = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
    embed.write_rows(torch.arange(40), weights[:40])
    fleet.save(tmp_path / "base", embed)
    embed.write_rows(torch.arange(50), weights)
    fleet.save(tmp_path / "delta", embed, parent=tmp_path / "base")
    for name, count in (("base", 40), ("delta", 10)):
        assert safetensors.numpy.load_file(tmp_path / name / "table0-00000.safetensors")["weight"].nbytes == count * 6
        assert json.loads((tmp_path / name / "manifest.json").read_text())["version"] == 2
    plain = fleet.load(tmp_path / "delta", SparseEmbedding(3))
    assert torch.equal(plain.all_rows()[1], rounded(weights, dtype))

    plain.write_rows(torch.arange(50), weights)
    fleet.save(tmp_path / "plain", plain)
    assert json.loads((tmp_path / "plain/manifest.json").read_text())["version"] == 1
    assert torch.equal(fleet.load(tmp_path / "plain", embed).all_rows()[1], rounded(weights, dtype))


def test_a_wrong_type_or_a_weight_that_does_not_fit_is_refused(dtype):
    with pytest.raises(oarlock.ConfigError, match="must be 'float32', 'bfloat16' or 'float16'"):
        SparseEmbedding(3, dtype=dtype.upper())
    with pytest.raises(oarlock.ConfigError, match="too large for float16"):
        SparseEmbedding(1, dtype="float16").write_rows(torch.tensor([1]), torch.tensor([[7e4]]))
