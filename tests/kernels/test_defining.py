"""Users' own operators: the documented examples, mistakes, and edits."""

import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from kernel_cases import PEERS, compare
from processes import run

from oarlock import ConfigError, kernels
from oarlock.kernels import definitions

ROOT = Path(__file__).parents[2]


def test_the_example_matches_torch(capsys):
    gem = runpy.run_path(str(ROOT / "examples/reduction.py"), run_name="__main__")["gem"]
    gradient, users = capsys.readouterr().out.splitlines()
    assert float(gradient.split()[-1]) < 1e-6
    assert "[9.5262, 9.5262, 0.0000, 4.0000]" in users  # 1729 is the sum of two cubes in two ways.
    x = torch.rand(5, 40, generator=torch.Generator().manual_seed(0))
    compare(lambda x: gem(x, 1), lambda x: x.pow(3).mean(1).pow(1 / 3), [x], np.random.default_rng(0))


@pytest.mark.parametrize("name", PEERS)
def test_our_reductions_obey_the_laws_that_users_must(name):
    definitions.check_laws(getattr(kernels, name)._definition)  # It raises if one is broken.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "my sum"}, "the name is 'my sum'"),
        ({"name": "name"}, "the name 'name' is reserved"),
        ({"name": "in"}, "the name 'in' is reserved"),
        ({"combine": torch.sum}, r"add two values with \+ or torch.add"),
        ({"combine": torch.sub}, r"combine\(a, b\) must equal combine\(b, a\)"),
        ({"combine": lambda a, b: (a + b) / 2}, r"must equal combine\(a, combine\(b, c\)\)"),
        ({"combine": torch.maximum}, r"combine\(identity, a\) must equal a"),
        ({"combine": max}, r"combine\(a, b\) cannot be compiled: .* use torch.where"),
        ({"combine": None}, "it must be a function"),
        ({"identity": "0"}, "identity is '0'"),
        ({"identity": (0, 0)}, "a state of 2 numbers needs a transform"),
        ({"transform": lambda x: (x, x)}, "returns 2 values; it must return 1"),
        ({"transform": math.exp}, "use torch's, such as torch.exp"),
        ({"transform": torch.erf}, "erf is not among the functions that a functor can use: abs, "),
        ({"transform": lambda x: x * torch.ones(())}, "constants must be Python numbers"),
        ({"finish": lambda total: total.sum()}, "only the gradient of a reduction can"),
        ({"gradient": lambda x, dy: dy}, r"gradient\(x, y, dy\[, n\]\) cannot be compiled"),
        ({"finish": torch.sqrt, "integers": True}, "its finish uses sqrt"),
    ],
)
def test_bad_definitions_are_explained(change, message):
    with pytest.raises(ConfigError, match=message):
        kernels.Reduction(**{"name": "total", "combine": torch.add, "identity": 0} | change)


def test_backward_without_a_gradient_is_explained():
    total = kernels.Reduction("total", combine=torch.add, identity=0)(torch.ones(2, requires_grad=True))
    with pytest.raises(ConfigError, match="total was defined without a gradient"):
        total.backward()


@pytest.mark.parametrize(
    ("given", "spelled_out"),
    [(torch.maximum, lambda a, b: a.maximum(b)), (torch.nn.functional.relu, lambda x: x.maximum(0))],
)
def test_a_map_can_be_one_of_torchs_own_functions(given, spelled_out):
    assert kernels.Elementwise("same", given)._operator is kernels.Elementwise("same", spelled_out)._operator


def test_a_name_can_be_defined_again_and_both_objects_stay_right():
    double, triple = (kernels.Elementwise("times", lambda x, factor=factor: x * factor) for factor in (2, 3))
    assert [double(torch.ones(())), triple(torch.ones(())), double(torch.ones(()))] == [2, 3, 2]


EDITED = """
import sys, numba, torch
from oarlock import kernels

compiled, cfunc = [], numba.cfunc
numba.cfunc = lambda *args, **options: compiled.append(1) or cfunc(*args, **options)
for factor in sys.argv[1:]:
    compiled.clear()
    scaled = kernels.Reduction("scaled", transform=lambda x: x * int(factor), combine=torch.add, identity=0)
    print(scaled(torch.ones(3)).item(), len(compiled))
"""


def test_the_cache_serves_another_process_but_not_an_edited_functor(tmp_path):
    def outputs(*factors):
        return run([sys.executable, "-c", EDITED, *factors], env={"OARLOCK_CACHE": tmp_path}).stdout.splitlines()

    assert outputs(2) == ["6.0 2"]  # The leaf and the driver.
    assert outputs(2, 5) == ["6.0 0", "15.0 1"]
