"""Sending float32 matrix products to oneDNN, on CPUs where torch's default library runs them slowly."""

import torch

from oarlock.runtime import tuning

_ZEN_5 = 26  # Its CPU family. Zen 4 is the only one before it with AVX-512.


def fit(model: torch.nn.Module) -> None:
    """MKL leaves AVX-512 unused on AMD's CPUs, which costs a quarter of a Zen 4's speed and half of a Zen 5's.

    Torch's only switch to oneDNN is the one that also permits it to round to bfloat16. It does so only on CPUs with
    AMX, and a trial makes sure. On a GPU the same switch would permit TF32, so a host with one is left alone.
    """
    backends = torch.backends
    # A call costs about 20 µs more in oneDNN, which takes a layer of this many weights to win back.
    large = 1 << 14 if tuning.amd_family() >= _ZEN_5 else 1 << 17
    if (
        any(parameter.ndim > 1 and parameter.numel() >= large for parameter in model.parameters())
        and tuning.amd_family()
        and backends.cpu.get_cpu_capability() == "AVX512"
        and backends.mkl.is_available()
        and backends.mkldnn.matmul.fp32_precision == backends.cuda.matmul.fp32_precision == "none"  # type: ignore[attr-defined]
        and not torch.cuda.is_available()
    ):
        torch.set_float32_matmul_precision("medium")
        if not _keeps_every_bit():
            torch.set_float32_matmul_precision("highest")


def _keeps_every_bit() -> bool:
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    full = torch.full_like(identity, 1 + 2**-23)
    with torch.autocast("cpu", enabled=False):
        return torch.equal(full @ identity, full) and torch.equal(identity @ full, full)
