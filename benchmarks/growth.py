"""The wide job's speed on a table of 10 million rows, against that on one of 1 million.

    python benchmarks/growth.py

As in the click job, a batch has about 8,400 distinct ids: a fifth of its ids are drawn evenly from the whole table,
and the others from 3,000 common ones. Batches are in memory, so no parsing hides the difference.
"""

import time

import measuring
import torch
import wide
from measuring import show

import oarlock

STEPS = 200
BATCH = 1024
SLOTS = 26
COMMON = 3000
SCRAMBLE = 0x2545F4914F6CDD1D


def contestant(rows):
    trainer = wide.Trainer()
    for ids in torch.arange(rows).split(1 << 20):
        trainer.model.embed.write_rows(ids * SCRAMBLE, torch.zeros(len(ids), 16))

    def batch():
        rare, common = (torch.randint(limit, [BATCH * SLOTS]) for limit in (rows, COMMON))
        ids = torch.where(torch.rand(BATCH * SLOTS) < 0.2, rare, common) * SCRAMBLE
        slots = oarlock.Slots(wide.SCHEMA.slot_names, ids, torch.arange(len(ids) + 1))
        return oarlock.Batch(torch.rand(BATCH).round(), torch.rand(BATCH, 13), slots)

    def run():
        batches = [batch() for _ in range(STEPS)]
        start = time.perf_counter()
        for each in batches:
            trainer.step(each)
        return {"speed": STEPS * BATCH / (time.perf_counter() - start)}

    return run


if __name__ == "__main__":
    found = measuring.medians({"small": contestant(1_000_000), "large": contestant(10_000_000)}, rounds=9)
    large = found["large"]["speed"]
    small = found["small"]["speed"]
    show("10 million rows against 1 million", large / small, least=0.8, detail=f"{large:,.0f} and {small:,.0f} rows/s")
