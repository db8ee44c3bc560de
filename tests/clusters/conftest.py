"""These tests run real schedulers, as root. `make test-clusters` installs them, and no other target comes here."""

import pytest
import resumable
import scenarios
from clusters.network import Network
from processes import oarlock, stored_bytes


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    return Network(tmp_path_factory.mktemp("network"))


@pytest.fixture(scope="session")
def unbroken(network, tmp_path_factory):
    """The model that resumable.py trains on two workers that share no memory."""
    folder = tmp_path_factory.mktemp("unbroken")
    scenarios.write_all(folder)
    oarlock("launch", "--workers", 2, resumable.__file__, "run", cwd=folder, env={"OARLOCK_SHARED_MEMORY": 0})
    model = stored_bytes(folder / "run/model")
    assert len(model) >= 3
    return model
