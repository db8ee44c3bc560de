import functools
import os

import pytest
import torch
from jobs.clicks import Clicks

from oarlock import fleet

# Tests run side by side, and OpenMP threads that spin against each other slow everything.
torch.set_num_threads(1)
os.fsync = lambda descriptor: None  # As in support/sitecustomize.py.


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def lone_worker():
    """A job of this process alone, with the default strategy before and after the test."""
    fleet.init()
    yield
    fleet.init()


@pytest.fixture(autouse=True)
def default_precision():
    """Training a job may change it, and the next test must round as the processes that it starts do."""
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.mkldnn.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.fixture(scope="session", autouse=True)
def begun_runs():
    begun = []
    begin = fleet.Run.__init__

    @functools.wraps(begin)
    def recorded(run, *arguments, **options):
        begin(run, *arguments, **options)
        begun.append(run)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fleet.Run, "__init__", recorded)
        yield begun


@pytest.fixture(autouse=True)
def closed_runs(begun_runs):
    """A run holds its folder and its log until its process ends, and here the process goes on."""

    def close():
        while begun_runs:
            begun_runs.pop().close()

    close()
    yield
    close()


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    return Clicks(tmp_path_factory.mktemp("clicks"))
