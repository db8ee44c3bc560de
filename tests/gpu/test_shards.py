"""A shard on each worker's GPU, against shards on the host. In the interpreter, Gloo stands in for NCCL."""

import pytest
from gpu_tables import MARKS
from processes import run_workers

pytestmark = MARKS


def script(*calls):
    return "import gpu_shard_scenarios as scenarios\n" + "".join(f"scenarios.{call}\n" for call in calls)


def test_two_workers_train_as_on_the_host(tmp_path):
    calls = ["every_option()", "strategies()", "habits()", "one_worker_reads_alone()", "a_run_resumes()"]
    assert run_workers(script(*calls), tmp_path, 2).stdout.count("passed") == 2 * len(calls)


def test_three_workers_that_share_no_memory_and_have_an_empty_slice(tmp_path):
    result = run_workers(script("every_option()"), tmp_path, 3, env={"OARLOCK_SHARED_MEMORY": 0})
    assert result.stdout.count("passed") == 3


def test_a_job_on_two_workers_scores_as_with_its_table_on_the_host(clicks, tmp_path):
    assert run_workers(script(f"a_job({str(clicks.job)!r})"), tmp_path, 2).stdout.count("passed") == 2


@pytest.mark.parametrize("shares_memory", [0, 1])
def test_a_lookup_that_one_worker_makes_alone_in_training_is_named(tmp_path, shares_memory):
    variables = {"OARLOCK_SHARED_MEMORY": shares_memory}
    result = run_workers(script("one_worker_looks_up_more()"), tmp_path, 2, env=variables, check=False)
    assert result.returncode == 1 and "a lookup that all workers must make, of table 'plain'" in result.stderr
