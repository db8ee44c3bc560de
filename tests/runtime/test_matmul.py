import pytest
import torch

from oarlock import fleet
from oarlock.runtime import matmul, tuning

pytestmark = pytest.mark.usefixtures("lone_worker")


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
    assert error_of(fleet.distributed_model(torch.nn.Linear(width, 256))) < 1e-5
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
    matmul.fit(torch.nn.Linear(width, 256))
    assert torch.get_float32_matmul_precision() == "highest"
