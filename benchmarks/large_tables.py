"""Tables on disk and in 16 bits, beside the same jobs in memory and in float32. Linux only.

    python benchmarks/large_tables.py [speed] [precision] [memory] [huge]

The rows on disk are in TMPDIR or /var/tmp, and bypass the page cache there. "huge" needs 18 GB of that disk.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import clicks
import measuring
import numpy as np
from measuring import resident, show
from training import ours

ROW_BYTES = 88
# A tenth of the click job's 1,247,804 rows.
TENTH = f"--set=table.memory={124_780 * ROW_BYTES}"
JOBS = {"wide": [], "deep": clicks.DEEP}
NEW = 8192


def reads_a_second():
    """The disk's own rate for scattered rows."""
    from oarlock.table.stores.disk.file import ScratchFile

    file = ScratchFile(None)
    for offset in range(0, 1 << 30, 1 << 24):
        file.write(offset, np.ones((1 << 22, 1), np.uint32))
    rounds = np.random.default_rng(0).integers(1 << 18, size=(41, 1000)) * 4096
    file.read(rounds[0], 22)
    start = time.perf_counter()
    for offsets in rounds[1:]:
        file.read(offsets, 22)
    return rounds[1:].size / (time.perf_counter() - start)


def speed():
    show("scattered reads a second on this disk", reads_a_second())
    for name, bar in (("wide", 0.4), ("deep", 0.8)):
        job = [clicks.job(), f"--set=model.hidden={JOBS[name]}"]
        runs = measuring.turns({"memory": lambda job=job: ours(*job), "disk": lambda job=job: ours(*job, TENTH)}, 7)
        ratios = [disk["speed"] / memory["speed"] for memory, disk in zip(*runs.values(), strict=True)]
        memory, disk = map(measuring.median, runs.values())
        detail = f"{min(ratios):.2f} to {max(ratios):.2f} by round; "
        detail += f"{disk['speed']:,.0f} and {memory['speed']:,.0f} rows/s; AUC {disk['auc']} and {memory['auc']}"
        show(f"{name} job, a table 10 times its memory", statistics.median(ratios), least=bar, detail=detail)


def precision():
    for name, hidden in JOBS.items():
        job = [clicks.job(), f"--set=model.hidden={hidden}"]
        exact = ours(*job)
        for dtype in ("bfloat16", "float16"):
            narrow = ours(*job, f'--set=table.dtype="{dtype}"')
            detail = (
                f"{narrow['auc']:.5f} and {exact['auc']:.5f}, at {narrow['speed'] / exact['speed']:.2f} of the speed"
            )
            show(f"{name} job, AUC lost in {dtype}", exact["auc"] - narrow["auc"], most=0.001, detail=detail)


def grow(count, **options):
    """Every step brings 8,192 new ids, and looks up 2,048 old ones whose ranks follow a power law."""
    import torch

    import oarlock
    from oarlock import fleet

    torch.set_num_threads(1)

    def train(count, **options):
        embed = oarlock.SparseEmbedding(16, **options)
        optimizer = fleet.distributed_optimizer(None, embed)
        for start in range(0, count, NEW):
            ids = torch.cat([torch.arange(start, start + NEW), ((start + 1) ** torch.rand(NEW // 4).double()).long()])
            embed(ids * 0x2545F4914F6CDD1D).backward(torch.ones(len(ids), 16))
            optimizer.step()
        return embed

    train(20 * NEW, **options | ({"memory": "2MB"} if "memory" in options else {}))  # Loads the kernels.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident()
    start = time.perf_counter()
    embed = train(count, **options)
    figures = {"ids": len(embed), "seconds": time.perf_counter() - start, "peak": resident("VmHWM")}
    return figures | {"growth": figures["peak"] - before}


def in_own_process(count, **options):
    return measuring.figures(__file__, "grow", count, json.dumps(options))


def memory():
    narrow = in_own_process(10_000_000, dtype="bfloat16")
    show("10 million ids in 16 bits, resident bytes an id", narrow["growth"] / narrow["ids"], most=70)
    bound = 1_000_000 * ROW_BYTES
    spilled = in_own_process(10_000_000, memory=bound)
    show("10 million ids on disk, bytes an id beyond the bound", (spilled["growth"] - bound) / spilled["ids"], most=24)


def huge():
    found = in_own_process(100_000_000, memory="880MB")
    detail = f"{found['ids'] / found['seconds']:,.0f} new ids a second"
    show("100 million ids, the whole process's peak in GB", found["peak"] / 1e9, most=4, detail=detail)


if __name__ == "__main__":
    if sys.argv[1:2] == ["grow"]:
        print(json.dumps(grow(int(sys.argv[2]), **json.loads(sys.argv[3]))))
    else:
        parts = {"speed": speed, "precision": precision, "memory": memory, "huge": huge}
        for part in sys.argv[1:] or parts:
            parts[part]()
