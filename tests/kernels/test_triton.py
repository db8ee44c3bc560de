"""The Triton kernels without a GPU. Triton chooses between interpreting and compiling as it is imported."""

import re
import sys
from pathlib import Path

import pytest
from processes import run

MEANING = Path(__file__).with_name("test_meaning.py")


@pytest.mark.slow
def test_the_interpreter_passes_the_same_cases_as_the_cpu():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", MEANING, "-k", "not cuda"]
    summary = run(command, env={"TRITON_INTERPRET": 1}).stdout.splitlines()[-1]
    assert re.fullmatch(r"(\d+) passed, \1 deselected in .*", summary)


COMPILE = """
import compile_only, torch
from oarlock import kernels
from oarlock.kernels import engine

engine.BACK_ENDS["cpu"] = engine.BACK_ENDS["cuda"]

def both_ways(operator, shape, dtype, *arguments):
    x = torch.ones(shape, dtype=dtype, requires_grad=True)
    operator(x, *arguments).sum().backward()

both_ways(kernels.amax, (64, 128), torch.float32, 1)
both_ways(kernels.frobenius_norm, (128, 64), torch.float16, 0)
both_ways(kernels.logsumexp, (3, 5, 7, 9), torch.bfloat16, (0, 2))
both_ways(kernels.mean.segments, (9, 16), torch.float64, torch.tensor([0, 2, 9]))
kernels.sum(torch.ones(1 << 17))
kernels.amin(torch.ones(5, 3, dtype=torch.int64), 0)
kernels.amax(torch.ones((), dtype=torch.int32))
waves = kernels.Elementwise("waves", lambda a, b: torch.where((a <= b) & (a != 0), a.sin(), b.cos().log().sqrt()))
waves(torch.ones(4, 1), torch.ones(5))
waves(torch.ones(4, dtype=torch.float64), 2)
"""


def test_each_operator_plan_and_dtype_compiles_for_sm_90():
    compiled = run([sys.executable, "-c", COMPILE], env={"TRITON_INTERPRET": 0}).stdout.splitlines()
    assert sorted(compiled) == ["apply True True"] * 6 + ["fold True True"] * 9
