import pytest
from jobs.clicks import Clicks

from oarlock import fleet


@pytest.fixture(scope="module", autouse=True)
def runs():
    """The runs that this module's jobs have begun."""
    begun = []

    class Recorded(fleet.Run):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            begun.append(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fleet, "Run", Recorded)
        yield begun


@pytest.fixture(autouse=True)
def ended_runs(runs):
    """A run holds its folder and its log until its process ends, and here the process goes on."""

    def end():
        while runs:
            runs.pop().close()

    end()
    yield
    end()


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    return Clicks(tmp_path_factory.mktemp("clicks"))
