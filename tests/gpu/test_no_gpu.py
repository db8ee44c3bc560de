"""What can be checked of the GPU's code without one. Triton chooses whether to interpret as it is imported."""

import re
import sys
from pathlib import Path

import pytest
import torch
from processes import run

from oarlock import ConfigError
from oarlock.profiler import trace

pytestmark = pytest.mark.slow

COMPILE = """
import compile_only, torch, oarlock
from oarlock.nn import backing

backing.GPU_TYPES = {"cpu"}
backing.has_triton = lambda: True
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


@pytest.mark.parametrize("name", ["test_table.py", "test_graphs.py", "test_shards.py"])
def test_the_tables_tests_pass_in_the_interpreter(name):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name(name)]
    summary = run(command, env={"TRITON_INTERPRET": 1}).stdout.splitlines()[-1]
    assert re.fullmatch(r"\d+ passed in .*", summary)


def test_every_kernel_compiles_for_sm_90():
    compiled = run([sys.executable, "-c", COMPILE], env={"TRITON_INTERPRET": 0}).stdout.splitlines()
    names = ["find", "place", "start", "pull", "copy", "tally", "update", "pool", "sum_blocks", "sum_by_id"]
    assert set(compiled) == {f"{name} True True" for name in names}


REPEAT = """
import compile_only, torch, triton
from oarlock import kernels
from oarlock.kernels import engine

def note(kernel, grid, way):
    return lambda *arguments: print(way, grid, len(arguments) == len(kernel.arg_names))

class Compiled:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return note(self.kernel, grid, "direct")

def find(kernel, grid):
    return lambda *arguments: note(kernel, grid, "found")(*arguments) or Compiled(kernel)

triton.JITFunction.__getitem__ = find
engine.BACK_ENDS["cpu"] = engine.BACK_ENDS["cuda"]
x = torch.ones(9)
for part in (x[:8], x[:8], x[1:]):
    kernels.amax(part)
"""


def test_a_reduction_reuses_its_launch_unless_the_alignment_differs():
    launches = run([sys.executable, "-c", REPEAT], env={"TRITON_INTERPRET": 0}).stdout.splitlines()
    assert launches == [f"{way} (1, 1, 1) True" for way in ("found", "direct", "found")]


def test_a_job_that_asks_for_a_gpu_that_is_absent_says_so(clicks, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="no GPU to use"):
        clicks.train(tmp_path, "train.device=cuda")


def test_arrows_without_a_start_are_left_out_of_a_trace():
    events = [{"ph": ph, "id": id, "ts": ts} for ph, id, ts in [("f", 1, 0), ("s", 2, 1), ("f", 2, 1), ("f", 2, 5)]]
    assert trace._without_loose_arrows(events) == [events[1], events[3]]
