import pytest
from jobs.shop import write_log


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("shop"))
