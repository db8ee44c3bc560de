"""The click job's dense network on one fixed batch, with no table and no reader. Prints one line of JSON.

    python benchmarks/dense_alone.py [WIDTH...]

No trainer that has torch run this network in one process can be faster.
"""

import json
import sys
import time

import clicks
import torch

from oarlock.models.layers import Hidden, Tower
from oarlock.runtime import tuning

BATCH = 1024
STEPS = 300


def main(hidden):
    fields = torch.randn(BATCH, len(clicks.SIZES), 16, requires_grad=True)
    dense = torch.randn(BATCH, 13)
    clicked = torch.randint(2, (BATCH, 1)).float()
    tower = Tower(fields[0].numel(), 13, Hidden(hidden), 1)
    tuning.fit_matmul(tower)
    # At a usual rate it would learn the batch by heart, and its gradients would become slow denormal floats.
    optimizer = torch.optim.Adam(tower.parameters(), 1e-6, fused=True)

    start = time.perf_counter()
    for _ in range(STEPS):
        torch.nn.functional.binary_cross_entropy_with_logits(tower(fields, dense), clicked).backward()
        optimizer.step()
        optimizer.zero_grad()
        fields.grad = None
    print(json.dumps({"speed": STEPS * BATCH / (time.perf_counter() - start)}))


if __name__ == "__main__":
    tuning.keep_freed_memory()
    main([*map(int, sys.argv[1:])])
