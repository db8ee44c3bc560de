"""Rows a second on the click job, beside TorchRec's table, Paddle's parameter server and Vowpal Wabbit.

    python benchmarks/training.py [wide] [deep] [lr]

Every clock runs from the first step to the last. Ours and Vowpal Wabbit's include parsing, and the others' do not.
"With set-up" is the ratio for `rows_per_second` in metrics.json, whose clock also covers sampling the data and
building the model. A ratio is the median of each round's. Every worker has 1,024 rows of a batch.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import clicks
import measuring
from measuring import HERE, show

ROUNDS = {"wide": 5, "deep": 3, "lr": 3}  # A wide run is over in seconds, and so the noisier.
TWO_WORKERS = ["--workers=2", "--set=train.batch_size=2048"]
ASYNC = ["--servers=1", '--set=strategy.mode="async"']


def ours(job, *options):
    with tempfile.TemporaryDirectory() as out:
        measuring.run(sys.executable, "-m", "oarlock", "train", job, f"--out={out}", *options)
        metrics = json.loads(Path(out, "metrics.json").read_text())
        last_step = json.loads(Path(out, "logs", "history.jsonl").read_text().splitlines()[-1])
    speed = metrics["rows"] / last_step["seconds"]
    return {"speed": speed, "with set-up": metrics["rows_per_second"], "auc": metrics["test"]["auc"]}


class Race:
    """Contestants that are compared should be neighbours, since a shared host's speed drifts."""

    def __init__(self, name, contestants):
        self.name = name
        self.runs = measuring.turns(contestants, ROUNDS[name])
        self.medians = {contestant: measuring.median(runs) for contestant, runs in self.runs.items()}

    def best_layout(self):
        return max("one process", "two workers", key=lambda layout: self.medians[layout]["speed"])

    def compare(self, first, second, bar=None):
        rounds = list(zip(self.runs[first], self.runs[second], strict=True))
        ratios = [a["speed"] / b["speed"] for a, b in rounds]
        detail = f"{min(ratios):.2f} to {max(ratios):.2f} by round; "
        detail += f"{self.medians[first]['speed']:,.0f} and {self.medians[second]['speed']:,.0f} rows/s"
        if "with set-up" in self.medians[first]:
            whole = statistics.median(a["with set-up"] / b.get("with set-up", b["speed"]) for a, b in rounds)
            detail += f"; {whole:.2f} with set-up"
        show(f"{self.name} job, {first} against {second}", statistics.median(ratios), least=bar, detail=detail)

    def compare_auc(self, peer):
        lowest = min(figures["auc"] for figures in self.medians.values() if "with set-up" in figures)
        theirs = self.medians[peer]["auc"]
        show(
            f"{self.name} job, AUC less {peer}'s",
            lowest - theirs,
            least=-0.003,
            detail=f"{lowest:.4f} and {theirs:.4f}",
        )


def network(name, hidden, torchrec_bar, paddle_bar):
    job = [clicks.job(), f"--set=model.hidden={hidden}"]
    contestants = {
        "one process": lambda: ours(*job),
        "two workers": lambda: ours(*job, *TWO_WORKERS),
        "TorchRec": lambda: measuring.figures(HERE / "peer_torchrec.py", clicks.DATA, *hidden),
        "the network alone": lambda: measuring.figures(HERE / "dense_alone.py", *hidden),
    }
    if not hidden:
        contestants["a script"] = lambda: measuring.figures("-m", "oarlock", "launch", "--workers=2", HERE / "wide.py")
    contestants["async"] = lambda: ours(*job, *ASYNC)
    contestants["Paddle"] = lambda: measuring.paddle("train", clicks.DATA, *hidden)
    race = Race(name, contestants)
    race.compare("two workers", "one process", None if hidden else 1.15)
    race.compare(race.best_layout(), "TorchRec", torchrec_bar)
    race.compare("the network alone", "TorchRec")
    if not hidden:
        race.compare("a script", "TorchRec")
    race.compare("async", "Paddle", paddle_bar)
    race.compare("one process", "Paddle")
    race.compare_auc("TorchRec")


def logistic_regression():
    job = clicks.job().with_name("lr.toml")
    job.write_text(clicks.LR_JOB)
    contestants = {
        "one process": lambda: ours(job),
        "two workers": lambda: ours(job, *TWO_WORKERS),
        "Vowpal Wabbit": lambda: measuring.figures(HERE / "peer_vw.py", clicks.DATA),
    }
    race = Race("lr", contestants)
    race.compare(race.best_layout(), "Vowpal Wabbit")
    race.compare_auc("Vowpal Wabbit")


JOBS = {
    "wide": lambda: network("wide", [], torchrec_bar=1.6, paddle_bar=4),
    "deep": lambda: network("deep", clicks.DEEP, torchrec_bar=1.15, paddle_bar=2.5),
    "lr": logistic_regression,
}

if __name__ == "__main__":
    for layout in (TWO_WORKERS, ASYNC):  # Compiles the kernels, which startup.py times.
        ours(clicks.job(), "--set=model.hidden=[]", *layout)
    for name in sys.argv[1:] or JOBS:
        JOBS[name]()
