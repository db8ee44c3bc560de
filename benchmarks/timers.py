"""What the always-on timers cost the wide job in one process.

    python benchmarks/timers.py

They are switched on and off every 24 steps, so that both see the same machine.
"""

import itertools
import statistics
import time

import clicks
import wide
from measuring import show

import oarlock
from oarlock import profiler

STEPS = 24
SPELLS = 1000


def main():
    data = oarlock.QueueDataset(clicks.job().parent / "train", wide.SCHEMA)
    trainer = wide.Trainer()
    batches = itertools.chain.from_iterable(itertools.repeat(data))
    spells = []
    for turn in range(SPELLS):
        profiler.enable(turn % 2 == 0)
        start = time.perf_counter()
        for batch in itertools.islice(batches, STEPS):
            trainer.step(batch)
        spells.append(time.perf_counter() - start)
    # Each spell without timers is set against the mean of its two neighbours, which cancels a drift.
    costs = [(spells[k - 1] + spells[k + 1]) / 2 / spells[k] - 1 for k in range(5, len(spells) - 1, 2)]
    low, middle, high = (100 * cost for cost in statistics.quantiles(costs))
    show("timers, percent of the wide job", middle, most=2, detail=f"quartiles {low:.1f} and {high:.1f}")


if __name__ == "__main__":
    main()
