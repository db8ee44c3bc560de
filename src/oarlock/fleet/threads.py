"""Leaving a core to the threads that read data, when they have more to do than the dense network."""

import torch

from oarlock import cluster, host

# A network with fewer parameters takes less time for a row than parsing it and finding its ids do.
_LIGHT = 50_000

_taken_from: int | None = None


def fit(model: torch.nn.Module, *, has_tables: bool) -> None:
    """OpenMP's idle threads spin, so one on every core would halve the speed of the reader.

    The count depends on the model and not on timings, since it can change how sums are rounded.
    """
    global _taken_from
    threads = torch.get_num_threads()
    if _taken_from == threads + 1:
        threads, _taken_from = _taken_from, None
    light = has_tables and sum(parameter.numel() for parameter in model.parameters()) < _LIGHT
    every_core = threads >= host.cores() or cluster.variable("OARLOCK_THREADS") == str(threads)
    if light and threads > 1 and every_core and cluster.threads_are_ours():
        threads, _taken_from = threads - 1, threads
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
