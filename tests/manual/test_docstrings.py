"""Every public name has a docstring, and every example in one runs."""

import doctest
import inspect
import shutil
from pathlib import Path

import pytest
import torch

import oarlock
from oarlock import fleet, kernels, profiler
from oarlock.jobs import jobfile, training

ROOT = Path(__file__).parents[2]
# What docs/api.md says that the examples take for granted.
NAMES = {"torch": torch, "oarlock": oarlock, "fleet": fleet, "kernels": kernels, "profiler": profiler}


def public():
    """The exported names and their classes' members, but for torch's hook for printing."""
    for module in (oarlock, fleet, kernels, profiler):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", (value := getattr(module, name))
            for key, member in vars(value).items() if inspect.isclass(value) else ():
                is_ours = inspect.isfunction(member) or isinstance(member, property)
                if is_ours and not key.startswith("_") and key != "extra_repr":
                    yield f"{module.__name__}.{name}.{key}", member


DOCS = {name: inspect.getdoc(value) or "" for name, value in public()}
EXAMPLES = {name: doc for name, doc in DOCS.items() if ">>>" in doc}


def test_every_public_name_has_a_docstring():
    def lacks_one(name, value):
        if inspect.isclass(value):  # It would inherit one, and a dataclass makes one up from its signature.
            return not value.__doc__ or value.__doc__.startswith(f"{value.__name__}(")
        return not DOCS[name]

    assert [name for name, value in public() if lacks_one(name, value)] == []


def test_no_example_in_the_source_is_left_out():
    in_source = sum(path.read_text().count(">>> ") for path in (ROOT / "src").rglob("*.py"))
    assert in_source == sum(doc.count(">>> ") for doc in EXAMPLES.values())


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch, lone_worker):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/ten_rows.csv", tmp_path)
    if "runs/ten_rows" in EXAMPLES[name]:
        training.train(jobfile.read(ROOT / "examples/ten_rows.toml", []), tmp_path / "runs/ten_rows")
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], dict(NAMES), name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
