"""A push is one worker's step for one shard: a message with a part for each table."""

from collections.abc import Mapping

from oarlock.errors import ConfigError
from oarlock.table import columns
from oarlock.transport.wire import Message


def check_same_tables(pushes: Mapping[int, Message]) -> None:
    """These workers' pushes must be for the same step of the same tables."""
    steps = {
        worker: [(part.fields["table"], part.fields["step"]) for part in push.parts] for worker, push in pushes.items()
    }
    first = next(iter(steps))
    for worker, its_steps in steps.items():
        if its_steps != steps[first]:
            raise ConfigError(f"workers {first} and {worker} step different tables; all must call the same optimizer")


def sum_pushes(pushes: Mapping[int, Message]) -> list[Message]:
    """For each table, the first worker's part with the sum of all the workers' updates, taken in their order."""
    check_same_tables(pushes)
    by_table = zip(*(push.parts for push in pushes.values()), strict=True)
    return [Message(parts[0].fields, columns.merge([part.arrays for part in parts])) for parts in by_table]
