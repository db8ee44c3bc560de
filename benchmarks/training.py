"""Rows a second on the click job, beside TorchRec's table and Paddle's parameter server.

    python benchmarks/training.py [wide] [deep]

Our figure is `rows_per_second` of `oarlock train`, whose clock includes parsing. The peers' clocks do not.
A ratio is the median of each round's. On AMD's CPUs, where Oarlock may use oneDNN, TorchRec also runs with that.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import clicks
import measuring
from measuring import show

from oarlock.runtime import tuning

HIDDEN = {"wide": [], "deep": [512, 256, 128, 32]}
ROUNDS = {"wide": 7, "deep": 3}  # A wide run is over in seconds, and so the noisier.
ASYNC = ["--servers=1", '--set=strategy.mode="async"']


def ours(hidden, *options):
    with tempfile.TemporaryDirectory() as out:
        job = [clicks.job(), f"--out={out}", f"--set=model.hidden={hidden}", *options]
        measuring.run(sys.executable, "-m", "oarlock", "train", *job)
        metrics = json.loads(Path(out, "metrics.json").read_text())
    return {"speed": metrics["rows_per_second"], "auc": metrics["test"]["auc"]}


def race(name):
    hidden, folder = HIDDEN[name], clicks.job().parent
    torchrec = [measuring.HERE / "peer_torchrec.py", folder, *hidden]
    # Those that are compared run one after the other, since a shared host's speed drifts.
    contestants = {
        "sync": lambda: ours(hidden, "--servers=1"),
        "two workers": lambda: ours(hidden, "--workers=2"),
        "TorchRec on oneDNN": lambda: measuring.figures(*torchrec, "--onednn"),
        "one process": lambda: ours(hidden),
        "TorchRec": lambda: measuring.figures(*torchrec),
        "async": lambda: ours(hidden, *ASYNC),
        "Paddle": lambda: measuring.paddle("train", folder, *hidden),
    }
    del contestants["two workers" if name == "wide" else "sync"]
    if name == "wide" or not tuning.amd_family():
        del contestants["TorchRec on oneDNN"]
    runs = measuring.turns(contestants, ROUNDS[name])
    found = {contestant: measuring.median(figures) for contestant, figures in runs.items()}

    def compare(first, second, bar):
        ratios = [a["speed"] / b["speed"] for a, b in zip(runs[first], runs[second], strict=True)]
        detail = f"{min(ratios):.2f} to {max(ratios):.2f} by round; "
        detail += f"{found[first]['speed']:,.0f} and {found[second]['speed']:,.0f} rows/s"
        show(f"{name} job, {first} against {second}", statistics.median(ratios), least=bar, detail=detail)

    if name == "wide":
        compare("one process", "TorchRec", 2)
        compare("async", "Paddle", 4)
        compare("sync", "one process", 0.5)
    else:
        best = max("one process", "two workers", key=lambda layout: found[layout]["speed"])
        for peer in sorted(found.keys() & {"TorchRec", "TorchRec on oneDNN"}):
            compare(best, peer, 1.1)
        compare("async", "Paddle", 2.5)
    theirs = found["TorchRec"]["auc"]
    lowest = min(figures["auc"] for layout, figures in found.items() if not layout.startswith(("TorchRec", "Paddle")))
    show(f"{name} job, AUC less TorchRec's", lowest - theirs, least=-0.003, detail=f"{lowest:.4f} and {theirs:.4f}")


if __name__ == "__main__":
    ours([], *ASYNC)  # Compiles the kernels, which startup.py times.
    for job in sys.argv[1:] or HIDDEN:
        race(job)
