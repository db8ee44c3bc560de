import async_scenarios
import pytest
import scenarios
from processes import oarlock

from oarlock import ConfigError, fleet


def test_the_async_and_geo_scenarios(tmp_path):
    scenarios.write_all(tmp_path)
    result = oarlock("launch", "--workers", 2, "--servers", 2, async_scenarios.__file__, cwd=tmp_path)
    assert result.stdout.split() == ["checked"] * 2
    assert "skipped step 3: the gradient of table 'embed' on worker 1 is not finite" in result.stderr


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
