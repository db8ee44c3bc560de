import pytest
import torch

from oarlock import fleet

# Tests run side by side, and OpenMP threads that spin against each other slow everything.
torch.set_num_threads(1)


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
    """Wrapping a model may change it, and the next test must round as the processes that it starts do."""
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.mkldnn.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"
