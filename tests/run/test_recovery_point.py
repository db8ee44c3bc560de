"""Where a job goes on after it has lost a worker, for two workers and two shards."""

import pytest

from oarlock.run.failover.recovery_point import Settings, choose, owing_checkpoint

SYNC = Settings(lockstep=True, period=1, checkpoint_every=None, checkpoint_step=5)
ASYNC = SYNC._replace(lockstep=False, checkpoint_every=10)


def note(step, **changes):
    fields = {"lineage": "a", "loop": 1, "number": step, "step": step, "pushed": step, "batches_done": step}
    return fields | {"edits": [0, 0], "is_own_data": True} | changes


def shard(first, second=None, **changes):
    return {"pushed": [first, second or first], "edits": [0, 0], "floor": 0} | changes


def steps(shards, notes, settings, held=(7, 8)):
    choice = choose(shards, [[*map(note, each)] for each in notes], [[*map(note, held)], []], settings)
    return choice and [each["step"] for each in choice.notes]


@pytest.mark.parametrize(
    ("shards", "notes", "expected"),
    [
        ([shard(8), shard(8)], [[7, 8], [7, 8]], [8, 8]),
        ([shard(9), shard(8)], [[7, 8], [7, 8]], [8, 8]),  # The step in flight is undone.
        ([shard(8), shard(8)], [[7, 8], [6, 7]], [7, 7]),  # One worker did not finish it.
        ([shard(8), shard(7)], [[7, 8], [7, 8]], [7, 7]),  # One shard did not get it.
        ([shard(9, floor=9), shard(9)], [[7, 8], [7, 8]], None),
        ([shard(8, edits=[1, 0]), shard(8)], [[7, 8], [7, 8]], None),  # A shrink since then cannot be undone.
        ([shard(8), {}], [[7, 8], [7, 8]], None),
        ([shard(9), shard(9)], [[8, 9], [8, 9]], None),  # No survivor has that step's dense state.
    ],
)
def test_in_lockstep_all_go_on_from_one_step(shards, notes, expected):
    assert steps(shards, notes, SYNC) == expected


def test_a_later_checkpoint_is_preferred():
    assert steps([shard(8), shard(8)], [[7, 8], [7, 8]], SYNC._replace(checkpoint_step=9)) is None


def test_without_lockstep_each_goes_on_from_the_last_step_that_every_shard_has():
    assert steps([shard(9, 7), shard(8, 7)], [[8, 9], [6, 7]], ASYNC) == [8, 7]
    # A shard that has a part of a period could not tell it from the whole, unless no shard has more.
    assert steps([shard(11, 8), shard(15, 8)], [[8], [8]], ASYNC._replace(period=4)) is None
    assert steps([shard(11, 8), shard(8, 8)], [[8], [8]], ASYNC._replace(period=4)) == [8, 8]
    assert steps([shard(12, 8), shard(8, 8)], [[8], [8]], ASYNC._replace(period=4)) == [8, 8]


def test_workers_must_still_meet_at_the_next_checkpoint():
    assert steps([shard(10, 8), shard(10, 8)], [[10], [8]], ASYNC) == [10, 8]
    assert owing_checkpoint([note(10), note(8)], ASYNC) == [True, False]
    assert steps([shard(11, 8), shard(11, 8)], [[11], [8]], ASYNC) is None


@pytest.mark.parametrize(("begun", "newest", "owed"), [(True, 5, True), (True, 8, False), (False, 5, False)])
def test_a_checkpoint_that_was_begun_and_not_finished_is_owed_by_all(begun, newest, owed):
    notes = [note(8, precedes_checkpoint=begun)] * 2
    assert owing_checkpoint(notes, SYNC._replace(checkpoint_step=newest)) == [owed, owed]
