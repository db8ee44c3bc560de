"""What can be checked of the GPU's table without one. Triton chooses whether to interpret as it is imported."""

import re
import sys
from pathlib import Path

import pytest
from processes import run

pytestmark = pytest.mark.slow

COMPILE = """
import compile_only, torch, oarlock
from oarlock.nn import backing

backing.GPU_TYPES = {"cpu"}
ids, offsets = torch.arange(300), torch.tensor([0, 100, 300])

def step(dim, given, **options):
    embed = oarlock.SparseEmbedding(dim, **options)
    embed(given).sum().backward()
    # No kernel has run, so the gradient is whatever was in memory, and an optimizer might refuse it.
    embed._backing.engine.commit({embed.name: embed.handle.take_gradient()}, {embed.name: 0.1})
    embed.write_rows(ids, torch.ones(300, dim))

step(16, ids)
step(1, ids.int(), optimizer=oarlock.SGD(), entry=oarlock.ShowClickEntry())
step(300, ids, optimizer=oarlock.Adam(), entry=oarlock.CountFilterEntry(2))
step(16, oarlock.Slots(["a"], ids, offsets), optimizer=oarlock.Adagrad(), pooling="max")
step(16, oarlock.Slots(["a"], ids, offsets), optimizer=oarlock.FTRL(), pooling="mean")
"""


def test_the_interpreted_kernels_agree_with_the_hosts_table():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("test_table.py"),
    ]
    summary = run(command, env={"TRITON_INTERPRET": 1}).stdout.splitlines()[-1]
    assert re.fullmatch(r"\d+ passed in .*", summary)


def test_every_kernel_compiles_for_sm_90():
    compiled = run([sys.executable, "-c", COMPILE], env={"TRITON_INTERPRET": 0}).stdout.splitlines()
    names = ["find", "place", "start", "pull", "copy", "tally", "update", "pool", "sum_blocks", "sum_by_id"]
    assert set(compiled) == {f"{name} True True" for name in names}
