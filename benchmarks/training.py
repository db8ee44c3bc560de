"""Rows a second on the click job, beside TorchRec's table and Paddle's parameter server.

    python benchmarks/training.py [wide] [deep]

Our figure is `rows_per_second` of `oarlock train`, whose clock includes parsing. The peers' clocks do not.
"""

import json
import sys
import tempfile
from pathlib import Path

import clicks
import measuring
from measuring import show

HIDDEN = {"wide": [], "deep": [512, 256, 128, 32]}
ASYNC = ["--servers=1", '--set=strategy.mode="async"']


def ours(hidden, *options):
    with tempfile.TemporaryDirectory() as out:
        job = [clicks.job(), f"--out={out}", f"--set=model.hidden={hidden}", *options]
        measuring.run(sys.executable, "-m", "oarlock", "train", *job)
        metrics = json.loads(Path(out, "metrics.json").read_text())
    return {"speed": metrics["rows_per_second"], "auc": metrics["test"]["auc"]}


def race(name):
    hidden, folder = HIDDEN[name], clicks.job().parent
    contestants = {
        "one process": lambda: ours(hidden),
        "TorchRec": lambda: measuring.figures(measuring.HERE / "peer_torchrec.py", folder, *hidden),
        "sync": lambda: ours(hidden, "--servers=1"),
        "two workers": lambda: ours(hidden, "--workers=2"),
        "async": lambda: ours(hidden, *ASYNC),
        "Paddle": lambda: measuring.paddle("train", folder, *hidden),
    }
    del contestants["two workers" if name == "wide" else "sync"]
    found = measuring.medians(contestants)

    def compare(first, second, bar):
        a, b = found[first]["speed"], found[second]["speed"]
        show(f"{name} job, {first} against {second}", a / b, least=bar, detail=f"{a:,.0f} and {b:,.0f} rows/s")

    if name == "wide":
        compare("one process", "TorchRec", 2)
        compare("async", "Paddle", 4)
        compare("sync", "one process", 0.5)
    else:
        compare(max("one process", "two workers", key=lambda layout: found[layout]["speed"]), "TorchRec", 1.1)
        compare("async", "Paddle", 2.5)
    theirs = found.pop("TorchRec")["auc"]
    lowest = min(result["auc"] for result in found.values() if "auc" in result)
    show(f"{name} job, AUC less TorchRec's", lowest - theirs, least=-0.003, detail=f"{lowest:.4f} and {theirs:.4f}")


if __name__ == "__main__":
    ours([], *ASYNC)  # Compiles the kernels, which startup.py times.
    for job in sys.argv[1:] or HIDDEN:
        race(job)
