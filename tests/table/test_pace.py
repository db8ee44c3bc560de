"""Who waits for whom under a bound on running ahead."""

from oarlock.table.remote import pace
from oarlock.table.remote.pace import Pace


def run_until_held(bound, worker):
    steps = 0
    while steps < 100 and not bound.awaited(worker, 1):
        bound.advance(worker, 1)
        steps += 1
    return steps


def test_a_worker_gets_no_further_ahead_of_the_slowest_than_the_bound():
    bound = Pace(3, 4, None)
    assert [run_until_held(bound, worker) for worker in (0, 1, 2, 0)] == [4, 4, 8, 4]
    assert bound.awaited(0, 1) == [1]
    assert bound.awaited(0, 0) == []


def test_nobody_waits_for_a_worker_that_has_paused_and_all_start_level_again():
    bound = Pace(2, 4, None)
    bound.pause(1)
    assert run_until_held(bound, 0) == 100
    bound.pause(0)
    bound.restart(0)
    bound.restart(1)
    assert run_until_held(bound, 1) == 4


def test_a_silent_worker_is_given_up_and_rejoins_level(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pace.time, "monotonic", lambda: now[0])
    bound = Pace(2, 4, 3.0)
    assert run_until_held(bound, 0) == 4
    now[0] += 2
    bound.advance(1, 1)
    assert run_until_held(bound, 0) == 1
    now[0] += 2
    assert run_until_held(bound, 0) == 0
    now[0] += 2
    assert run_until_held(bound, 0) == 100
    bound.advance(1, 1)
    assert run_until_held(bound, 0) == 5
