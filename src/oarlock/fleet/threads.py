"""Leaving a core to the threads that read data, when they have more to do than the dense network."""

import torch

from oarlock import cluster, helpers, host

# A network with this many parameters takes, on one core, as long for a row as the reader and the tables do.
_LIGHT = 25_000

_taken_from: int | None = None


def fit(model: torch.nn.Module, *, has_tables: bool) -> None:
    """OpenMP's idle threads spin, so the helpers either get a core of their own or take turns with the network.

    Going from n threads to n - 1 adds 1 / (n (n - 1)) of the network's time on one, and turns add the helpers' time.
    The choice depends on the model and not on timings, since the count can change how sums are rounded.
    """
    global _taken_from
    threads = torch.get_num_threads()
    if _taken_from == threads + 1:
        threads, _taken_from = _taken_from, None
    size = sum(parameter.numel() for parameter in model.parameters() if parameter.is_cpu)
    crowded = threads > 1 and (threads >= host.cores() or cluster.variable("OARLOCK_THREADS") == str(threads))
    if crowded and has_tables and size < _LIGHT * threads * (threads - 1) and cluster.threads_are_ours():
        threads, _taken_from, crowded = threads - 1, threads, False
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    helpers.finish()  # So that nothing that is done at once overtakes it.
    helpers.crowded = crowded and size > 0
