import pytest
import torch

from oarlock import fleet, host
from oarlock.fleet import products

pytestmark = pytest.mark.usefixtures("lone_worker")


@pytest.fixture(autouse=True)
def zen_5(monkeypatch):
    monkeypatch.setattr(host, "is_zen_5_or_later", lambda: True)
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


def test_a_large_layer_switches_unless_this_cpu_would_then_round():
    assert error_of(fleet.distributed_model(torch.nn.Linear(256, 256))) < 1e-5
    chosen = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    assert chosen == ("medium" if error_of(torch.nn.Linear(256, 256)) < 1e-5 else "highest")


@pytest.mark.parametrize("reason", ["small layers", "another CPU", "a GPU", "the user's choice", "it rounds"])
def test_the_precision_stays_at_highest(reason, monkeypatch):
    if reason == "another CPU":
        monkeypatch.setattr(host, "is_zen_5_or_later", lambda: False)
    elif reason == "a GPU":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    elif reason == "the user's choice":
        torch.set_float32_matmul_precision("highest")
    elif reason == "it rounds":
        monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a.bfloat16(), b.bfloat16()).float())
    products.fit(torch.nn.Linear(8 if reason == "small layers" else 256, 256))
    assert torch.get_float32_matmul_precision() == "highest"
