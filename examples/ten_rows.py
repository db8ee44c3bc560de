"""Show which of ten rows each worker gets, from Oarlock and from torch's sampler. It prints ten_rows.txt.

oarlock launch --workers 3 examples/ten_rows.py
"""

from pathlib import Path

import torch
from torch.utils.data import BatchSampler, DistributedSampler

import oarlock
from oarlock import fleet

fleet.init()
workers, me = fleet.worker_num(), fleet.worker_index()
file = Path(__file__).with_suffix(".csv")

# region rows
data = oarlock.QueueDataset(file, oarlock.Schema("clicked", sparse=["user"], keep=["row"]), batch_size=9)
ours = [[int(row) for row in batch["row"]] for batch in data]

sampler = DistributedSampler(range(10), num_replicas=workers, rank=me, shuffle=False)
padded = list(BatchSampler(sampler, batch_size=9 // workers, drop_last=False))
# endregion

clicked = data.head(10).label
for title, batches in {"Oarlock": ours, "DistributedSampler": padded}.items():
    lines = [f"{title:20}" + "".join(f"worker {worker:<4}" for worker in range(workers))]
    for step, rows in enumerate(batches):
        everyone = fleet.all_gather(torch.tensor([[me, row] for row in rows], dtype=torch.int64).reshape(-1, 2))
        shares = [everyone[everyone[:, 0] == worker, 1].tolist() for worker in range(workers)]
        lines.append(f"  step {step:<13}" + "".join(f"{share!s:11}" for share in shares))
    seen = fleet.all_gather(clicked[[row for rows in batches for row in rows]])
    lines.append(f"  {len(seen)} rows, click rate {seen.mean():.3f}")
    if fleet.is_first_worker():
        print(*map(str.rstrip, lines), sep="\n")
