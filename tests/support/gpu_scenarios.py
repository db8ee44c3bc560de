"""Training on a GPU against the same on the CPU, which the other tests hold to plain PyTorch. Every worker asserts.

`python gpu_scenarios.py NAME...` runs scenarios in a folder that `scenarios.write_all` has filled.
"""

import os
import shutil
import signal
import sys
from pathlib import Path

import scenarios
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import oarlock
from oarlock import fleet
from oarlock.profiler import device as timing

GPU = "cuda"


class Dense(nn.Module):
    """It takes a whole `Batch`, has a parameter that is rarely used, and one that never is."""

    def __init__(self, width=2, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 1))
        self.rare, self.never = nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, batch, *fields):
        logits = self.layers(torch.cat([batch.dense, *fields], 1)).squeeze(1)
        self.computed_in, chosen = logits.dtype, batch.dense[:, 0] > 2
        return logits + chosen * self.rare(batch.dense).squeeze(1) if chosen.any() else logits


class Sparse(nn.Module):
    """Every pooling, a sequence, and plain ids that are on the model's device."""

    def __init__(self, dropout=0.0):
        super().__init__()
        options = {"optimizer": oarlock.SGD(0.5), "init_range": 0.1}
        self.tables = nn.ModuleList(oarlock.SparseEmbedding(4, pooling=p, **options) for p in ("sum", "mean", "max"))
        self.clicked = oarlock.SparseEmbedding(4, entry=oarlock.ShowClickEntry(), **options)
        self.head = Dense(2 + 3 * 12 + 4 + 4, dropout)

    def forward(self, batch):
        history, mask = self.tables[0].sequence(batch.sparse["tags"], max_len=2)
        bucket = self.clicked(batch.dense[:, 0].round().long() - 2**62, clicks=batch.label)
        pooled = [table(batch.sparse).flatten(1) for table in self.tables]
        return self.head(batch, *pooled, (history.tanh() * mask[..., None]).sum(1), bucket)


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01, eps=1e-3)


def wrap(build, device, **strategy):
    fleet.init(fleet.DistributedStrategy(**strategy))
    return scenarios.wrap(lambda: build().to(device), adam)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    scenarios.log_loss(model(batch), batch.label).backward()
    optimizer.step()


@torch.no_grad()
def predictions(model, device):
    model.eval()
    return torch.cat([fleet.all_gather(model(batch.to(device)).sigmoid()) for batch in scenarios.dataset("test")]).cpu()


def trained(build, device, **strategy):
    model, optimizer = wrap(build, device, **strategy)
    for batch in scenarios.dataset("short"):
        step(model, optimizer, batch.to(device, non_blocking=True))
    fleet.save("model", model)  # It also applies what is merged or unsent.
    return model


def same(ours, theirs, tolerance):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def alike_on_both(build, tolerance=2e-5, **strategy):
    expected = predictions(trained(build, "cpu", **strategy), "cpu")
    model = trained(build, GPU, **strategy)
    same(predictions(model, GPU), expected, tolerance)
    assert (predictions(wrap(build, "cpu")[0], "cpu") - expected).abs().max() > 0.05, "training changed too little"
    return model


def sync():
    for build in (Sparse, Dense):
        alike_on_both(build)


def exact_strategies():
    alike_on_both(Sparse, recompute=["tables", "head"], gradient_merge=3, clip_norm=0.05)
    for build in (Sparse, Dense):
        alike_on_both(build, sharding=1, clip_norm=0.05)
    alike_on_both(Dense, gradient_merge=2)
    alike_on_both(Dense, local_sgd=3)


def lossy_strategies():
    for amp, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
        assert alike_on_both(Sparse, 0.01, amp=amp).head.computed_in == dtype
    for build in (Sparse, Dense):
        alike_on_both(build, 1e-3, compression="fp16")


def asynchronous():
    """With one worker. Which rows it has fetched ahead depends on timing."""
    for mode in ("async", "geo"):
        alike_on_both(Sparse, 0.02, mode=mode, k_steps=3)


def recomputation_replays_dropout():
    plain, recomputed = (trained(lambda: Sparse(0.5), GPU, recompute=r).state_dict() for r in ([], ["head"]))
    same(recomputed, plain, 0)


def models_move_between_devices():
    for source, target in ((GPU, "cpu"), ("cpu", GPU)):
        expected = predictions(trained(Sparse, source), source)
        same(predictions(fleet.load("model", Sparse().to(target)), target), expected, 1e-6)


def train_in(folder, device=GPU, dropout=0.5, after=lambda step: None, **strategy):
    model, optimizer = wrap(lambda: Sparse(dropout), device, **strategy)
    run, data = fleet.Run(folder, model, optimizer, checkpoint_every=6, keep=9), scenarios.dataset("short")
    resumed_at = run.step
    for _ in run.passes(range(1)):
        for batch in run.batches(data):
            step(model, optimizer, batch.to(device))
            after(run.step)
    run.close()
    fleet.save(Path(folder, "model"), model)
    return resumed_at, predictions(model, device)


def resumes_alike(folder, first, second, tolerance, **options):
    _, expected = train_in(folder, first, **options)
    if fleet.is_first_worker():
        for path in sorted(Path(folder).glob("checkpoints/*"))[1:]:
            shutil.rmtree(path)
    resumed_at, ours = train_in(folder, second, **options)
    assert resumed_at == 6
    same(ours, expected, tolerance)


def runs_resume():
    resumes_alike("plain", GPU, GPU, 0)
    resumes_alike("mixed", GPU, GPU, 0, amp="fp16", sharding=1, gradient_merge=2, recompute=["head"])
    resumes_alike("to-cpu", GPU, "cpu", 2e-5, dropout=0.0)
    resumes_alike("to-gpu", "cpu", GPU, 2e-5, dropout=0.0)


def a_kill_changes_nothing():
    def die_once(step):
        if step == 9 and fleet.worker_index() == fleet.worker_num() - 1 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    resumed_at, ours = train_in("broken", after=die_once)
    assert resumed_at == 6
    same(ours, train_in("unbroken")[1], 0)


def a_nan_is_named_and_changes_nothing():
    for build in (Sparse, Dense):
        model, optimizer = wrap(build, GPU)
        before, batch = [parameter.clone() for parameter in model.parameters()], next(iter(scenarios.dataset("short")))
        batch.dense[0, 1] = float("nan") if fleet.is_first_worker() else 0
        try:
            step(model, optimizer, batch.to(GPU))
        except oarlock.NonFiniteError as error:
            assert "on worker 0 is not finite" in str(error), error
        else:
            raise AssertionError("the step was taken")
        same(list(model.parameters()), before, 0)


def collectives_and_metrics():
    fleet.init()
    random = torch.Generator().manual_seed(0)
    everything, weights = torch.rand(2, 101, generator=random).to(GPU)
    labels = (everything + weights > 1).float()
    own = torch.arange(101).tensor_split([7] * (fleet.worker_num() - 1))[fleet.worker_index()]
    same(fleet.all_gather(everything[own]), everything, 0)
    same(fleet.all_reduce(everything[own].max(), "max"), everything.max(), 0)
    same(fleet.mean(everything[own], weights[own]), (everything * weights).sum() / weights.sum(), 1e-6)
    for metric, groups in ((fleet.AUC(), {}), (fleet.GroupedAUC(), {"group": own.to(GPU) * 0})):
        metric.update(everything[own], labels[own], weights[own], **groups)
        same(metric.compute(), roc_auc_score(labels.cpu(), everything.cpu(), sample_weight=weights.cpu()), 1e-6)

    results = []
    for device in ("cpu", GPU):
        model, optimizer = wrap(Sparse, device)
        for batch in scenarios.dataset("test"):
            logits = model(batch := batch.to(device))
            optimizer.zero_grad()
            pairs = (logits[:, None] - fleet.all_gather(logits * batch.dense[:, 1])).cos().mean()
            (fleet.mean((logits - batch.dense[:, 0]).square(), batch.label) + pairs).backward()
            optimizer.step()
        results.append(predictions(model, device))
    same(*results, 2e-5)


def the_cpu_leaves_the_gpu_alone():
    for build in (Sparse, Dense):
        trained(build, "cpu")
    train_in("on-cpu", "cpu")
    assert torch.cuda.max_memory_reserved() == 0 and timing.in_use() is None


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
    print("checked")
