import pytest
import torch

from oarlock import fleet

# Tests run side by side, and OpenMP threads that spin against each other slow everything.
torch.set_num_threads(1)


@pytest.fixture
def lone_worker():
    """A job of this process alone, with the default strategy before and after the test."""
    fleet.init()
    yield
    fleet.init()
