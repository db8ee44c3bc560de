import pytest
import torch

from oarlock.runtime import helpers, tuning


@pytest.fixture
def four_cores(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(tuning, "cores", lambda: 4)
    monkeypatch.setattr(tuning, "_taken_from", None)
    monkeypatch.setattr(helpers, "crowded", False)
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(1)


def count_for(width, has_tables=True):
    tuning.fit_threads(torch.nn.Linear(400, width), has_tables=has_tables)
    return torch.get_num_threads(), helpers.crowded


def test_only_a_light_network_over_tables_gives_up_a_core(four_cores):
    assert count_for(1) == count_for(700) == (3, False)
    assert count_for(800) == count_for(1, has_tables=False) == (4, True)


def test_the_users_own_count_stands(four_cores, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert count_for(1) == (4, True)
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(2)
    assert count_for(1) == (2, False)
