"""Each strategy against plain PyTorch on the same global batches, with its own effect. Every worker asserts."""

import copy
import functools
import json
import shutil
from pathlib import Path

import psutil
import pytest
import scenarios
import torch
from processes import run_scenarios
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import oarlock
from oarlock import fleet
from oarlock.parallel.exchange import finite, reducers
from oarlock.runtime import comm
from oarlock.runtime.world import world

BATCH, WIDTH = 16, 256
# Older torches are refused sharding 3.
THIRD = [{"sharding": 3}] if torch.__version__ >= "2.13" else []
random = torch.Generator().manual_seed(0)
X = torch.randn(5 * BATCH + 1, 2, 3, generator=random)  # The last batch has one row.
Y = (X.flatten(1)[:, :3]).argmax(1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Sigmoid()) for _ in range(3))
        self.last, self.rare, self.never = nn.Linear(WIDTH, 3), nn.Linear(6, 3), nn.Linear(2, 2)

    def forward(self, x):
        x = x.view(len(x), -1)
        hidden, chosen = self.first(x), x[:, :1] > 1.5
        for block in self.blocks:
            hidden = hidden + block(hidden) - 0.5
        logits = self.last(hidden)
        self.computed_in = logits.dtype
        return logits + chosen * self.rare(x) if chosen.any() else logits


def plain(build=Net):
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return model, optimizer


def distributed(build=Net, **strategy):
    fleet.init(fleet.DistributedStrategy(**strategy))
    model, optimizer = plain(build)
    return fleet.distributed_model(model), fleet.distributed_optimizer(optimizer, model)


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    cross_entropy(model(x), y).backward()
    optimizer.step()


def reference(merge=1, clip=None):
    model, optimizer = plain()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        for x, y in zip(X.split(BATCH * merge), Y.split(BATCH * merge), strict=True):
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            if clip:
                assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
            optimizer.step()
        scheduler.step()
    return model.state_dict()


def loader():
    return fleet.distributed_loader(TensorDataset(X, Y), batch_size=BATCH)


class Effects:
    """What a strategy changes: exchanges, bytes on the wire, activations saved, and state held."""

    def __init__(self, **strategy):
        self.model, self.optimizer = distributed(**strategy)
        scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.saved = self.exchanges = self.sent = 0
        for _ in range(2):
            comm.barrier("a test")
            before = world.peers.begun, written()
            with torch.autograd.graph.saved_tensors_hooks(self.count, lambda tensor: tensor):
                for x, y in loader():
                    step(self.model, self.optimizer, x, y)
            self.exchanges += world.peers.begun - before[0]
            comm.barrier("a test")
            self.sent += written() - before[1]
            scheduler.step()
            self.loss = self.evaluate()
        self.sent = fleet.all_reduce(self.sent)
        self.state = sum(finite.local(t).nbytes for each in self.optimizer.state.values() for t in each.values())
        self.weights = sum(finite.local(parameter).nbytes for parameter in self.model.parameters())
        fleet.save("model", self.model)
        self.result = fleet.load("model", Net()).state_dict()

    def count(self, tensor):
        self.saved += tensor.nbytes * (
            tensor.grad_fn is not None and tensor.shape[-1:] == (WIDTH,) and len(tensor) <= BATCH
        )
        return tensor

    @torch.no_grad()
    def evaluate(self):
        losses = torch.cat([cross_entropy(self.model(x), y, reduction="none") for x, y in loader()])
        return fleet.mean(losses).item()


def written():
    return psutil.Process().io_counters().write_chars


def same(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def exact_strategies():
    default, expected = baseline()
    same(default.result, expected)
    recomputed = Effects(recompute=["blocks"])
    same(recomputed.result, expected)
    assert recomputed.saved < 0.6 * default.saved, (recomputed.saved, default.saved)

    merged = Effects(gradient_merge=3)
    same(merged.result, reference(merge=3))
    assert merged.exchanges < 0.6 * default.exchanges and merged.sent < 0.4 * default.sent

    first = Effects(sharding=1)
    same(first.result, expected)
    assert first.state < 0.7 * default.state and first.weights == default.weights

    for units in ([], ["blocks.*"]) if THIRD else ():
        third = Effects(sharding=3, sharding_units=units, recompute=["blocks.1"], clip_norm=0.1)
        same(third.result, reference(clip=0.1))
        assert max(third.state, third.weights) < 1.1 * default.weights / fleet.worker_num()

    same(Effects(clip_norm=0.1, sharding=1, gradient_merge=2).result, reference(merge=2, clip=0.1))


def a_worker_may_have_no_row_in_a_whole_merged_update():
    (model, optimizer), (expected, its_optimizer) = distributed(gradient_merge=2), plain()
    for rows in (slice(0, 8), slice(8, 10)):
        for x, y in fleet.distributed_loader(TensorDataset(X[rows], Y[rows]), batch_size=len(X[rows]) // 2):
            step(model, optimizer, x, y)
        step(expected, its_optimizer, X[rows], Y[rows])
    same(model.state_dict(), expected.state_dict())


def lossy_strategies():
    default, expected = baseline()
    untrained = cross_entropy(plain()[0](X), Y).item()
    assert default.loss < 0.6 * untrained
    results = {}
    for key, value in (("amp", "bf16"), ("amp", "fp16"), ("compression", "fp16"), ("local_sgd", 3)):
        results[key, value] = effects = Effects(**{key: value})
        assert effects.loss < 0.7 * untrained, (key, value, effects.loss, default.loss, untrained)
        assert any(not torch.equal(effects.result[name], default.result[name]) for name in expected)
    assert results["amp", "bf16"].model.computed_in == torch.bfloat16
    assert results["amp", "fp16"].model.computed_in == torch.float16
    assert results["amp", "bf16"].saved < 0.7 * default.saved
    assert results["compression", "fp16"].sent < 0.55 * default.sent
    same(results["compression", "fp16"].result, expected, 1e-3)
    assert results["local_sgd", 3].sent < 0.4 * default.sent
    bias = fleet.all_gather(results["local_sgd", 3].model.last.bias.detach()[None])
    assert (bias == bias[0]).all()


def checkpoints_resume_bit_for_bit():
    for strategy in (
        {},
        {"sharding": 1, "amp": "fp16", "gradient_merge": 2, "compression": "fp16", "clip_norm": 1.0},
        *(third | {"amp": "bf16"} for third in THIRD),
        {"local_sgd": 2, "gradient_merge": 2, "recompute": ["blocks"]},
    ):
        results = []
        for attempt in range(2):
            model, optimizer = distributed(**strategy)
            run = fleet.Run("run", model, optimizer, checkpoint_every=3, keep=9)
            assert run.step in (3, 4) if attempt else run.step == 0
            data = loader()
            for _ in run.passes(range(2)):
                for x, y in run.batches(data):
                    step(model, optimizer, x, y)
            run.close()
            fleet.save("model", model)
            results.append(fleet.load("model", Net()).state_dict())
            if fleet.is_first_worker():
                for path in [run._path] if attempt else sorted(run._path.glob("checkpoints/*"))[1:]:
                    shutil.rmtree(path)
        same(*results, 0)


def bad_gradients_are_named_under_every_reducer():
    for strategy, where in (({}, "parameter '"), *((third, "a sharded parameter") for third in THIRD)):
        model, optimizer = distributed(**strategy)
        before = copy.deepcopy([finite.local(parameter).detach() for parameter in model.parameters()])
        try:
            step(model, optimizer, X[:4] * (float("nan") if fleet.worker_index() == 1 else 1), Y[:4])
        except oarlock.NonFiniteError as error:
            assert where in str(error) and "on worker 1 is" in str(error), error
        else:
            raise AssertionError("the step was taken")
        same([finite.local(parameter) for parameter in model.parameters()], before, 0)


def sharding_refuses_to_untie_weights():
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    with pytest.raises(oarlock.ConfigError, match=r"0\.weight and 1\.weight are tied" if THIRD else "needs torch 2.13"):
        distributed(tied, sharding=3, sharding_units="1")


def evaluating_alone_under_sharding_is_named():
    """This ends the job."""
    model, _ = distributed(sharding=3)
    with pytest.raises(oarlock.ConfigError, match="a scoring forward under sharding 3"):
        model.train(not fleet.is_first_worker())(X)


def with_tables(**strategy):
    """Predictions of a model with a table, and its optimizer."""
    fleet.init(fleet.DistributedStrategy(**strategy))
    build = lambda: scenarios.Net(nn.Tanh, optimizer=oarlock.SGD(2.0))  # noqa: E731
    model, optimizer = scenarios.wrap(build, lambda parameters: torch.optim.SGD(parameters, 0.5))
    scenarios.train(model, optimizer, "short")
    fleet.save("model", model)
    return scenarios.predictions(model), optimizer


TOGETHER = {"recompute": ["embed", "head"], "gradient_merge": 3, "clip_norm": 0.04}


def strategies_work_with_tables():
    expected = torch.tensor(json.loads(Path("expected.json").read_text()))
    same(with_tables(**TOGETHER, sharding=1)[0], expected)
    for lossy in ({"amp": "fp16"}, {"amp": "bf16"}, {"compression": "fp16"}):
        predictions, _ = with_tables(**TOGETHER, **lossy)
        same(predictions, expected, 0.01)
        assert not torch.equal(predictions, expected)


@functools.cache
def baseline():
    return Effects(), reference()


SCENARIOS = [
    (exact_strategies,),
    (a_worker_may_have_no_row_in_a_whole_merged_update,),
    (lossy_strategies,),
    (checkpoints_resume_bit_for_bit,),
    (bad_gradients_are_named_under_every_reducer,),
    (strategies_work_with_tables,),
    (sharding_refuses_to_untie_weights,),
]

if __name__ == "__main__":
    reducers.BUCKET_BYTES = 100_000  # So that some are sent during backward.
    run_scenarios(SCENARIOS)
    comm.barrier("a test")
    if THIRD:  # It ends the job, and so comes last.
        evaluating_alone_under_sharding_is_named()
        print("named", flush=True)
