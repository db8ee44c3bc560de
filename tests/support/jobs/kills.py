"""Cutting off a job that trains in this process."""

import itertools

from oarlock.tasks.objective import Objective


class Killed(BaseException):
    pass


def kill_after(monkeypatch, steps):
    """Raise `Killed` once, when this many more losses have been computed."""
    calls = itertools.count()
    loss = Objective.loss

    def fatal(*arguments):
        if next(calls) == steps:
            raise Killed
        return loss(*arguments)

    monkeypatch.setattr(Objective, "loss", fatal)
