"""Choosing where a job that has lost a worker goes on: the latest place that its notes, snapshots and shards share."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# What a worker left after a step, what a shard's journal counts, and where a snapshot was taken.
Note = dict[str, Any]
Counts = Mapping[str, Any]
Position = Mapping[str, Any]


_loop_of = operator.itemgetter("lineage", "loop")
_place_of = operator.itemgetter("lineage", "loop", "step", "number")


class Settings(NamedTuple):
    lockstep: bool
    # How many steps a worker sends at a time.
    period: int
    checkpoint_every: int | None
    checkpoint_step: int | None


class Choice(NamedTuple):
    notes: list[Note]
    # The worker whose snapshot stands in for those that are lost, and that snapshot's number.
    donor: tuple[int, int]


def finished_step(notes: Sequence[Sequence[Note]]) -> int | None:
    return min(each[-1]["step"] for each in notes) if notes and all(notes) else None


def choose(
    shards: Sequence[Counts], notes: Sequence[Sequence[Note]], held: Sequence[Sequence[Position]], settings: Settings
) -> Choice | None:
    """`notes` and `held` have each worker's notes and snapshots, oldest first. None means the last checkpoint."""
    if not notes or not all("pushed" in shard for shard in shards):
        return None
    usable = [
        [note for note in its_notes if _shards_fit(shards, worker, note, settings)]
        for worker, its_notes in enumerate(notes)
    ]
    if settings.lockstep:
        common = set.intersection(*(set(map(_place_of, each)) for each in usable))
        usable = [[note for note in each if _place_of(note) in common] for each in usable]
    if not all(usable):
        return None
    chosen = [each[-1] for each in usable]
    if min(note["step"] for note in chosen) < (settings.checkpoint_step or 0):
        return None
    if not _can_meet(chosen, settings.checkpoint_every):
        return None
    # Without lockstep, any recent optimizer state will do.
    same = _place_of if settings.lockstep else _loop_of
    donors = [
        (position["step"], worker, position["number"])
        for worker, positions in enumerate(held)
        for position in positions
        if same(position) == same(chosen[0])
    ]
    return Choice(chosen, max(donors)[1:]) if donors else None


def owing_checkpoint(notes: Sequence[Note], settings: Settings) -> list[bool]:
    """For each worker, whether it had stopped for a checkpoint that was not written."""
    steps = {note["step"] for note in notes}
    if len(steps) == 1:
        was_cut_short = all(note["precedes_checkpoint"] for note in notes) and settings.checkpoint_step not in steps
        return [was_cut_short] * len(notes)
    return [_awaits_others(note, notes, settings.checkpoint_every) for note in notes]


def _awaits_others(note: Note, notes: Sequence[Note], every: int | None) -> bool:
    """Whether this worker had stopped for a checkpoint that a slower one has yet to come to."""
    return bool(every and note["step"] // every > min(each["step"] for each in notes) // every)


def _shards_fit(shards: Sequence[Counts], worker: int, note: Note, settings: Settings) -> bool:
    """Whether all shards have what the worker did before the note, and can undo or recognise what it did after."""
    furthest = max(shard["pushed"][worker] for shard in shards)
    for shard, edits in zip(shards, note["edits"], strict=True):
        beyond = shard["pushed"][worker] - note["pushed"]
        # The worker will send after each period, and on reaching the furthest shard's step.
        will_send_there = beyond % settings.period == 0 or shard["pushed"][worker] == furthest
        if beyond < 0 or shard["edits"][worker] != edits or not will_send_there:
            return False
        if settings.lockstep and beyond and shard["floor"] > note["pushed"]:
            return False
    return True


def _can_meet(notes: Sequence[Note], every: int | None) -> bool:
    """Whether workers that go on from these notes will come to the same collectives."""
    if len(set(map(_loop_of, notes))) > 1:
        return False
    # Workers compare the first batches of an iterable of the user's, in another way if they resume within it.
    if not notes[0]["is_own_data"] and len({note["batches_done"] > 0 for note in notes}) > 1:
        return False
    return all(not every or note["step"] % every == 0 for note in notes if _awaits_others(note, notes, every))
