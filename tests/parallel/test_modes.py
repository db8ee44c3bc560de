import async_scenarios
import pytest
import scenarios
from processes import assert_passed, oarlock, scenario_name

from oarlock import ConfigError, fleet


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modes")
    scenarios.write_all(folder)
    return oarlock("launch", "--workers", 2, "--servers", 2, async_scenarios.__file__, cwd=folder, check=False)


@pytest.mark.parametrize("scenario", async_scenarios.SCENARIOS, ids=scenario_name)
def test_on_two_workers(launched, scenario):
    assert_passed(scenario, launched, workers=2)


def test_a_skipped_step_is_named_and_the_job_ends_well(launched):
    assert launched.returncode == 0, launched.stderr
    assert "skipped step 3: the gradient of table 'embed' on worker 1 is not finite" in launched.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "async"}, "needs a parameter server"),
        ({"mode": "asynch"}, "mode is 'asynch'"),
        ({"kstep": 2}, "did you mean 'k_steps'"),
        ({"max_ahead": 2}, "max_ahead needs"),
        ({"mode": "geo", "k_steps": 8, "max_ahead": 2}, "at least k_steps"),
    ],
)
def test_a_strategy_that_cannot_work_is_refused(settings, message, lone_worker):
    with pytest.raises(ConfigError, match=message):
        fleet.init(fleet.DistributedStrategy(**settings))
