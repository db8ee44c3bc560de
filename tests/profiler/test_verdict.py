"""The verdict on timings that are made up."""

import pytest

from oarlock.profiler import calls, diagnosis, phases
from oarlock.profiler.phases import ALL_REDUCE, BACKWARD, CHECKPOINT, DATA, FORWARD, OTHER, PEERS, PULL, PUSH

LATE_WORKER = [{FORWARD: 1, PEERS: 8}, {FORWARD: 9}]
SLOW_LINK = {calls.NETWORK: 8, calls.LOOKUP: 1}
BUSY_SHARD = {calls.NETWORK: 1, calls.LOOKUP: 8}


def judged(workers, shard=None, **settings):
    """The finding and the advice, for each worker's seconds by phase, and those of two shards that are alike."""
    workers = {f"worker {k}": dict.fromkeys(phases.ALL, 0.0) | times for k, times in enumerate(workers)}
    shards = {f"shard {k}": dict.fromkeys(calls.ALL, 0.0) | shard for k in (0, 1)} if shard else {}
    return diagnosis.judge(diagnosis.Profile(workers, shards, 0), settings)[1:]


@pytest.mark.parametrize(
    ("times", "finding"),
    [
        (
            {BACKWARD: 39, PULL: 28, ALL_REDUCE: 20, DATA: 13},
            "Exchanges are the limit: together they are 48% of a step (pull and push 28%, all-reduce 20%).",
        ),
        (
            {FORWARD: 20, BACKWARD: 25, PULL: 25, ALL_REDUCE: 15, DATA: 15},
            "The dense network is the limit: forward, loss, backward and update are 45% of a step.",
        ),
        ({BACKWARD: 40, PULL: 25, PUSH: 25, PEERS: 10}, "The tables are the limit: pull and push are 50% of a step."),
        ({BACKWARD: 30, PULL: 30, DATA: 40}, "The reader is the limit: waiting for data is 40% of a step."),
        ({BACKWARD: 30, OTHER: 30, CHECKPOINT: 40}, "Checkpoints are the limit: they are 40% of a step."),
    ],
)
def test_the_limit_is_what_takes_most_of_a_step(times, finding):
    assert judged([times])[0] == finding


def test_a_late_worker_is_not_blamed_for_a_step_that_mostly_waits_for_rows():
    finding, _ = judged([{FORWARD: 10, PEERS: 20, PULL: 70}, {FORWARD: 30, PULL: 70}])
    assert finding == "The tables are the limit: pull and push are 70% of a step."


@pytest.mark.parametrize(
    ("workers", "shard", "finding"),
    [
        (LATE_WORKER, None, "Worker 1 holds"),
        ([{PULL: 9}] * 2, SLOW_LINK, "The link to the shards"),
        ([{PULL: 9}] * 2, BUSY_SHARD, "Every shard"),
    ],
)
def test_async_is_advised_only_to_a_job_that_has_servers_and_could_use_it(workers, shard, finding):
    found, advice = judged(workers, shard, servers=2)
    assert found.startswith(finding) and '"async"' in advice
    _, advice = judged(workers, shard, servers=0)
    assert "async" not in advice and "more --servers" not in advice
    for conflict in ({"sharding": 1}, {"compression": "fp16"}, {"local_sgd": 2}, {"mode": "async"}, {"mode": "geo"}):
        assert "async" not in judged(workers, shard, servers=2, **conflict)[1]


@pytest.mark.parametrize("settings", [{"sharding": 3}, {"local_sgd": 2}, {"mode": "async"}])
def test_compression_is_not_advised_where_it_is_refused(settings):
    assert "compression" in judged([{ALL_REDUCE: 1}])[1]
    assert "compression" not in judged([{ALL_REDUCE: 1}], **settings)[1]
