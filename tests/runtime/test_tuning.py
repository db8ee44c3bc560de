import os
import sys

import pytest
import torch
from processes import run, write_script

from oarlock.launch import layout
from oarlock.runtime import tuning

UNTOUCHED = """
    import ctypes, gc, signal, sys, torch, oarlock
    from oarlock import fleet
    from oarlock.runtime import tuning

    tuning.amd_family = lambda: 26
    torch.backends.cpu.get_cpu_capability = lambda: "AVX512"
    tuning.cores = lambda: 4
    torch.set_num_threads(4)
    ctypes.CDLL.mallopt = None

    def settings():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        collector = gc.isenabled(), gc.get_freeze_count()
        return torch.get_float32_matmul_precision(), torch.get_num_threads(), sys.excepthook, handlers, collector

    before = settings()
    fleet.init()
    open("rows.csv", "w").write("y,user\\n1,a\\n0,b\\n")
    model = fleet.distributed_model(torch.nn.Sequential(oarlock.SparseEmbedding(256), torch.nn.Linear(256, 256)))
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()), model)
    for batch in oarlock.InMemoryDataset("rows.csv", oarlock.Schema(label="y", sparse=["user"])):
        model(batch.sparse).mean().backward()
        optimizer.step()
    assert settings() == before, (settings(), before)
"""


def test_library_calls_leave_the_process_as_it_was(tmp_path):
    run([sys.executable, write_script(UNTOUCHED, tmp_path)], cwd=tmp_path, env={"OMP_NUM_THREADS": ""})


@pytest.mark.parametrize(
    ("width", "variable", "before", "after"),
    [(1, "", 4, 3), (700, "", 4, 3), (800, "", 4, 4), (1, "4", 4, 4), (1, "", 2, 2)],
)
def test_only_a_light_network_gives_up_a_core_and_the_users_count_stands(width, variable, before, after, monkeypatch):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(tuning, "cores", lambda: 4)
    torch.set_num_threads(before)
    tuning.fit_threads(torch.nn.Linear(400, width))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    assert threads == after


@pytest.mark.parametrize(
    ("workers", "servers", "width", "after"), [(1, 2, 1000, 4), (1, 2, 900, 2), (1, 1, 2000, 3), (2, 2, 500, 2)]
)
def test_a_heavy_network_takes_the_servers_cores_if_that_doubles_its_own(workers, servers, width, after, monkeypatch):
    for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    for module in (tuning, layout):
        monkeypatch.setattr(module, "cores", lambda: 4)
    for name, value in layout._threads(layout.Layout(workers=workers, servers=servers)).items():
        monkeypatch.setenv(name, value)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    tuning.fit_threads(torch.nn.Linear(400, width))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    assert threads == after


@pytest.fixture(autouse=True)
def zen_5(monkeypatch):
    monkeypatch.setattr(tuning, "amd_family", lambda: 26)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def error_of(layer):
    """The largest relative error of its outputs and gradients, against float64."""
    x = torch.randn(512, layer.in_features, requires_grad=True)
    exact = [tensor.detach().double().requires_grad_() for tensor in (x, *layer.parameters())]
    outputs = layer(x), torch.nn.functional.linear(*exact)
    for y in outputs:
        y.square().mean().backward()
    pairs = [outputs, *((a.grad, b.grad) for a, b in zip((x, *layer.parameters()), exact, strict=True))]
    return max(((ours - theirs).abs().max() / theirs.abs().max()).item() for ours, theirs in pairs)


@pytest.mark.parametrize(("family", "width"), [(26, 256), (25, 512)])
def test_a_large_layer_switches_unless_this_cpu_would_then_round(family, width, monkeypatch):
    monkeypatch.setattr(tuning, "amd_family", lambda: family)
    layer = torch.nn.Linear(width, 256)
    tuning.fit_matmul(layer)
    assert error_of(layer) < 1e-5
    chosen = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    assert chosen == ("medium" if error_of(torch.nn.Linear(256, 256)) < 1e-5 else "highest")


@pytest.mark.parametrize(
    "reason", ["small layers", "small for Zen 4", "not AMD", "no AVX-512", "a GPU", "the user's choice", "it rounds"]
)
def test_the_precision_stays_at_highest(reason, monkeypatch):
    width = {"small layers": 8, "small for Zen 4": 256}.get(reason, 512)
    if reason in ("small for Zen 4", "not AMD"):
        monkeypatch.setattr(tuning, "amd_family", lambda: 0 if reason == "not AMD" else 25)
    elif reason == "no AVX-512":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    elif reason == "a GPU":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    elif reason == "the user's choice":
        torch.set_float32_matmul_precision("highest")
    elif reason == "it rounds":
        monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a.bfloat16(), b.bfloat16()).float())
    tuning.fit_matmul(torch.nn.Linear(width, 256))
    assert torch.get_float32_matmul_precision() == "highest"
