"""Cutting off a job that trains in this process."""

import itertools

from oarlock.parallel.graphs import ForwardBackward


class Killed(BaseException):
    pass


def kill_after(monkeypatch, steps):
    """Raise `Killed` once, when this many more batches have had their gradients, from a CUDA graph or not."""
    calls = itertools.count()
    run = ForwardBackward.run

    def fatal(*arguments):
        if next(calls) == steps:
            raise Killed
        return run(*arguments)

    monkeypatch.setattr(ForwardBackward, "run", fatal)
