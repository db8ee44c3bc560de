"""How long a tiny job takes from command to exit, beside a bare PyTorch script that takes one Adam step.

python benchmarks/startup.py
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import clicks
import measuring
from measuring import show

BARE = "import torch; p = torch.ones(1, requires_grad=True); o = torch.optim.Adam([p]); p.sum().backward(); o.step()"


def timed(*arguments, **variables):
    start = time.perf_counter()
    measuring.run(sys.executable, *arguments, env=os.environ | variables)
    return {"seconds": time.perf_counter() - start}


def train(job, *options, first_time=False):
    with tempfile.TemporaryDirectory() as scratch:
        cache = {"OARLOCK_CACHE": f"{scratch}/cache"} if first_time else {}
        return timed("-m", "oarlock", "train", job, f"--out={scratch}/run", *options, **cache)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        job = clicks.make(Path(scratch), 2000)
        many = ("--workers=2", "--servers=1")
        train(job, *many)
        contestants = {
            "bare": lambda: timed("-c", BARE),
            "job": lambda: train(job),
            "first job": lambda: train(job, first_time=True),
            "three": lambda: train(job, *many),
            "first three": lambda: train(job, *many, first_time=True),
            "help": lambda: timed("-m", "oarlock", "--help"),
        }
        took = {name: found["seconds"] for name, found in measuring.medians(contestants).items()}
    for what, slow, quick, bar in (
        ("a tiny job, seconds more than bare PyTorch", "job", "bare", 3),
        ("the first time, seconds more", "first job", "job", 30),
        ("the first time with 2 workers and a server, seconds more", "first three", "three", 30),
    ):
        show(what, took[slow] - took[quick], most=bar, detail=f"{took[slow]:.1f} and {took[quick]:.1f} s")
    show("oarlock --help, seconds", took["help"], most=0.5)


if __name__ == "__main__":
    main()
