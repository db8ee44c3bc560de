import collections
import copy
import dataclasses
import json
import types

import pytest
import scenarios
import strategy_scenarios
import torch
from processes import assert_passed, scenario_name
from processes import oarlock as command
from strategy_scenarios import TOGETHER, X, Y, distributed, plain, step
from torch import nn

import oarlock
from oarlock import ConfigError, NonFiniteError

pytestmark = pytest.mark.usefixtures("lone_worker")


def clipped_and_merged_in_plain_torch():
    """What `with_tables(**TOGETHER)` must predict, from a dense table and torch's own clipping."""
    train, test = list(scenarios.rows(19 * 32 + 1, 0)), list(scenarios.rows(65, 2))
    table, head, logits = scenarios.plain_model(train, nn.Tanh)
    optimizer = torch.optim.SGD([{"params": head.parameters()}, {"params": [table], "lr": 2.0}], 0.5)
    for start in range(0, len(train), 96):
        rows = train[start : start + 96]
        optimizer.zero_grad()
        scenarios.log_loss(logits(rows), torch.tensor([float(row[0]) for row in rows])).backward()
        assert nn.utils.clip_grad_norm_([table, *head.parameters()], TOGETHER["clip_norm"]) > TOGETHER["clip_norm"]
        optimizer.step()
    return logits(test).sigmoid().detach()


@pytest.fixture(scope="module", params=[(2, 1), pytest.param((3, 0), marks=pytest.mark.slow)], ids=str)
def launched(request, tmp_path_factory):
    """The result of one job that has run every scenario, and its number of workers."""
    workers, servers = request.param
    folder = tmp_path_factory.mktemp("strategies")
    scenarios.write_all(folder)
    (folder / "expected.json").write_text(json.dumps(clipped_and_merged_in_plain_torch().tolist()))
    layout = ["--workers", workers, "--servers", servers]
    over_sockets = {"OARLOCK_SHARED_MEMORY": 0}  # Where the bytes that are sent can be counted.
    return command("launch", *layout, strategy_scenarios.__file__, cwd=folder, env=over_sockets, check=False), workers


@pytest.mark.parametrize("scenario", strategy_scenarios.SCENARIOS, ids=scenario_name)
def test_on_several_workers(launched, scenario):
    assert_passed(scenario, *launched)


def test_evaluating_alone_under_sharding_is_named_and_nothing_warns(launched):
    result, _ = launched
    assert "named" in result.stdout or not strategy_scenarios.THIRD, result.stderr
    assert "Warning" not in result.stderr


def test_one_process_merges_and_clips_tables_as_torch_would(tmp_path, monkeypatch):
    scenarios.write_all(tmp_path)
    monkeypatch.chdir(tmp_path)
    predictions, optimizer = strategy_scenarios.with_tables(**TOGETHER)
    torch.testing.assert_close(predictions, clipped_and_merged_in_plain_torch(), rtol=0, atol=1e-5)
    assert optimizer.steps == 7 and optimizer.grad_norm > TOGETHER["clip_norm"]


def tiny_model():
    return nn.Sequential(oarlock.SparseEmbedding(4, optimizer=oarlock.SGD(1e9), init_range=1), nn.Linear(4, 1))


def test_loss_scaling_rescues_small_gradients_and_leaves_true_ones():
    results = []
    for amp in (None, "fp16"):
        model, optimizer = distributed(tiny_model, amp=amp)
        # 1e-9 is zero in fp16. The second term never passes through the model.
        (1e-9 * (model(torch.arange(3)).sum() + model[1].weight.sum())).backward()
        gradient = model[1].weight.grad * 1e9
        optimizer.step()
        results.append([gradient, model[0].all_rows()[1]])
    torch.testing.assert_close(*results, rtol=0.01, atol=0.01)


@dataclasses.dataclass(frozen=True)
class Box:
    value: torch.Tensor


class Boxed(nn.Linear):
    """Returns its result in a box, fills a list that it is given, and keeps a penalty in an attribute."""

    def __init__(self, box=Box):
        super().__init__(6, 3)
        self.box = box

    def forward(self, given, calls):
        x = given["x"].value
        result = super().forward(x.view(len(x), -1))
        self.penalty = result.square().mean()
        calls.append(len(x))
        return self.box(value=result)


def test_loss_scaling_covers_every_way_that_a_tensor_leaves_the_model():
    gradients, calls, hooked = [], [], []
    for model, _ in (plain(Boxed), distributed(Boxed, amp="fp16")):
        model.box = types.SimpleNamespace
        model.register_forward_pre_hook(lambda model, _: hooked.append((X.flatten(1) @ model.weight.T).float().mean()))
        for _ in range(2):
            model.zero_grad()
            (0.1 * (model({"x": Box(X)}, calls).value.mean() + model.penalty + hooked.pop())).backward()
        gradients.append(model.weight.grad)
    torch.testing.assert_close(*gradients, rtol=0, atol=2e-4)
    assert len(calls) == 4


def test_an_empty_slice_is_found_in_a_tokenizers_dict_and_in_dataclasses():
    model, _ = distributed(Boxed)
    assert model(collections.UserDict(x=Box(X[:0])), []).value.shape == (0, 3)


def test_an_overflow_lowers_the_scale_but_a_real_nan_is_still_reported():
    model, optimizer = distributed(tiny_model, amp="fp16")
    while not len(model[0]):
        optimizer.zero_grad()
        (10 * model(torch.arange(3)).sum()).backward()
        optimizer.step()
    assert optimizer.skipped == optimizer.steps - 1 >= 4
    with pytest.raises(NonFiniteError, match="an empty cell is NaN"):
        for _ in range(20):
            step(model, optimizer, torch.arange(3), torch.full((3, 1), float("nan")))


def test_a_skipped_step_leaves_no_nan_in_batch_norm():
    model, optimizer = distributed(lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(6)), on_nonfinite="skip")
    step(model, optimizer, X, Y)
    before = copy.deepcopy(model.state_dict())
    step(model, optimizer, X * float("nan"), Y)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_skipped_step_keeps_the_statistics_that_were_loaded_before_it():
    model, optimizer = distributed(lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(6)), on_nonfinite="skip")
    model[1].load_state_dict({"running_mean": torch.full((6,), 7.0)}, strict=False)
    step(model, optimizer, X * float("nan"), Y)
    assert optimizer.skipped == 1
    assert model[1].running_mean.tolist() == [7.0] * 6


def test_recomputation_keeps_batch_norm_dropout_names_and_copies_as_they_were():
    def build():
        return nn.Sequential(
            nn.Flatten(), nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout()), nn.Linear(8, 3)
        )

    states = []
    for make in (lambda: plain(build), lambda: distributed(build, recompute="1")):
        model, optimizer = make()
        for _ in range(3):
            step(model, optimizer, X, Y)
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    twin = copy.deepcopy(model).eval()
    nn.init.zeros_(twin[1][0].weight)
    assert not torch.equal(twin(X), model.eval()(X))


@pytest.mark.parametrize(
    ("build", "strategy", "message"),
    [
        (None, {"sharding": 2}, "sharding is 2"),
        (None, {"amp": "fp8"}, "amp is 'fp8'"),
        (None, {"gradient_merge": 0}, "gradient_merge is 0"),
        (None, {"clip_norm": "1"}, "clip_norm is '1'"),
        (None, {"sharding_units": ["a"]}, "needs sharding = 3"),
        (None, {"sharding": 1, "local_sgd": 2}, "sharding cannot be used with local_sgd: there"),
        (None, {"compression": True, "mode": "async"}, 'compression cannot be used with mode "async"'),
        (None, {"sharding": 3, "gradient_merge": 2}, "use sharding 1"),
        (None, {"sharding": 3, "amp": "fp16"}, 'use amp "bf16"'),
        (strategy_scenarios.Net, {"recompute": ["block"]}, "'block', which is no module; the model has first, blocks"),
        (tiny_model, {"local_sgd": 2}, 'use mode "geo"'),
        (tiny_model, {"sharding": 3}, "for models without tables"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start_with_the_reason(build, strategy, message):
    with pytest.raises(ConfigError, match=message):
        distributed(build, **strategy)


def test_the_wrapped_optimizer_is_an_optimizer_to_any_scheduler():
    model, optimizer = distributed(tiny_model)
    assert isinstance(optimizer, torch.optim.Optimizer)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.5], total_steps=10)
    for _ in range(2):
        step(model, optimizer, torch.arange(3), torch.ones(3, 1))
        scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.1, 0.5])
