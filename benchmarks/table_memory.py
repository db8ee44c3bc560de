"""Memory and time for each id, as a table of width 16 with row-wise Adagrad grows. Linux only.

    python benchmarks/table_memory.py

Every step brings 8,192 new ids and revisits 8,192 old ones, drawn evenly, which defeats the CPU's caches.
Memory is the growth of the resident set after a warm-up. Each case runs in a process of its own.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measuring import resident

NEW = 8192
CASES = {
    "1 million": {"ids": 1_000_000},
    "10 million": {"ids": 10_000_000},
    "waiting": {"ids": 10_000_000, "admit_count": 1_000_000},
    "endless": {"ids": 30_000_000, "max_rows": 1_000_000, "admit_count": 2},
}


def measure(ids, max_rows=None, admit_count=None):
    import torch

    import oarlock
    from oarlock import fleet

    torch.set_num_threads(1)

    def grow(count, max_rows):
        entry = admit_count and oarlock.CountFilterEntry(admit_count)
        embed = oarlock.SparseEmbedding(16, entry=entry, max_rows=max_rows)
        optimizer = fleet.distributed_optimizer(None, embed)
        gradient = torch.ones(2 * NEW, 16)
        for start in range(0, count, NEW):
            new = torch.arange(start, start + NEW)
            # Under a bound, half of the new ids come twice and are admitted, and the rest never return.
            old = new[: NEW // 2].repeat(2) if max_rows else torch.randint(start + 1, (NEW,))
            embed(torch.cat([new, old]) * 0x2545F4914F6CDD1D).backward(gradient)
            optimizer.step()
            yield start + NEW

    for _ in grow(4 * NEW, max_rows and NEW):
        pass
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    began = time.perf_counter()
    sizes = []
    for seen in grow(ids, max_rows):
        if seen // NEW % 16 == 0 or seen >= ids:
            sizes.append(resident("VmRSS") - before)
    thirds = [max(sizes[k * len(sizes) // 3 : (k + 1) * len(sizes) // 3]) for k in range(3)]
    nanoseconds = (time.perf_counter() - began) / seen * 1e9
    return {
        "bytes": sizes[-1] / seen,
        "peak": (resident("VmHWM") - before) / sizes[-1],
        "ns": nanoseconds,
        "thirds": thirds,
    }


def run(case):
    return json.loads(subprocess.run([sys.executable, __file__, case], stdout=subprocess.PIPE, check=True).stdout)


def main():
    pairs = [(run("1 million"), run("10 million")) for _ in range(3)]
    small, large = (
        {key: statistics.median(r[key] for r in runs) for key in ("bytes", "peak", "ns")}
        for runs in zip(*pairs, strict=True)
    )
    print(f"10 million ids: {large['bytes']:.1f} bytes an id, peak {large['peak']:.2f} times that")
    times = f"{large['ns']:.0f} and {small['ns']:.0f} ns"
    print(f"time for each id: {large['ns'] / small['ns']:.2f} times that at 1 million ({times})")
    print(f"10 million ids that wait for admission: {run('waiting')['bytes']:.1f} bytes an id")
    thirds = ", ".join(f"{size / 1e6:.0f}" for size in run("endless")["thirds"])
    print(f"30 million new ids with max_rows = 1 million: at most {thirds} MB in each third of the run")


if __name__ == "__main__":
    print(json.dumps(measure(**CASES[sys.argv[1]]))) if sys.argv[1:] else main()
