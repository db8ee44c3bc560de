"""Saving and loading a checkpoint of 10 million rows, beside writing and reading as many raw bytes. Linux only.

    python benchmarks/checkpoints.py

Both sides sync what they write, and both read from the disk, not from the page cache. The raw bytes go to one
file in blocks of 16 MiB, and come back into new memory, as a table's rows must.
"""

import logging
import os
import shutil
import tempfile
import time
from pathlib import Path

import measuring
import numpy as np
import torch
from measuring import show

import oarlock
from oarlock import fleet, profiler

ROWS = 10_000_000
BLOCK = 16 << 20


def forget(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def table(rows):
    embed = oarlock.SparseEmbedding(16)
    optimizer = fleet.distributed_optimizer(None, embed)
    for ids in torch.arange(rows).split(1 << 18):
        embed(ids * 0x2545F4914F6CDD1D).sum().backward()
        optimizer.step()
    return embed, optimizer


def ours(folder, embed, optimizer):
    run = fleet.Run(folder, embed, optimizer)
    saving = timed(lambda: list(run.batches([None])))  # A loop ends with a checkpoint.
    run.close()
    size = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
    forget(folder)
    empty = table(1)
    runs = []
    loading = timed(lambda: runs.append(fleet.Run(folder, *empty)))
    assert len(empty[0]) == len(embed)
    runs[0].close()
    empty[0].shrink(min_score=1e9)
    shutil.rmtree(folder)
    return {"save": saving, "load": loading, "bytes": size}


def raw(folder, size):
    folder.mkdir()
    data = np.random.default_rng(0).integers(0, 2**63, size // 8).view(np.uint8)

    def write():
        with (folder / "raw").open("wb", buffering=0) as file:
            for start in range(0, size, BLOCK):
                file.write(data[start : start + BLOCK])
            os.fsync(file.fileno())

    saving = timed(write)
    forget(folder)
    loading = timed(lambda: np.fromfile(folder / "raw", np.uint8))
    shutil.rmtree(folder)
    return {"save": saving, "load": loading}


def main():
    fleet.init()
    profiler.enable(False)
    logging.getLogger("oarlock").setLevel(logging.WARNING)
    (measuring.HERE.parent / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=measuring.HERE.parent / "build") as scratch:  # /tmp may be in memory.
        folder = Path(scratch, "run")
        full = table(ROWS)
        size = ours(folder, *full)["bytes"]
        found = measuring.medians({"ours": lambda: ours(folder, *full), "raw": lambda: raw(folder, size)})
    for what in ("save", "load"):
        a = found["ours"][what]
        b = found["raw"][what]
        show(
            f"checkpoint {what}, against raw bytes",
            b / a,
            least=0.5,
            detail=f"{a:.2f} and {b:.2f} s for {size / 1e6:.0f} MB",
        )


if __name__ == "__main__":
    main()
