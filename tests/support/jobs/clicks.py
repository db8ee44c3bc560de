"""Made-up clicks, a job that trains on them, and scoring in this process."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from oarlock.jobs import jobfile, training
from oarlock.serving import scoring


def make_clicks(rows, seed):
    """The first label depends on an id, a count up to millions and a missing value; the second on another id."""
    rng = np.random.default_rng(seed)
    user, item, size = rng.integers(40, size=rows), rng.integers(15, size=rows), rng.normal(size=rows)
    absent = rng.random(rows) < 0.2
    logit = 1.5 * np.sin(user * 7.0) + 1.5 * size + 2 * absent - 1
    return pa.table(
        {
            "request": [f"r{seed}-{row}" for row in range(rows)],
            "user": [f"u{value}" for value in user],
            "item": [f"i{value}" for value in item],
            "views": np.exp(3 * size + 7).round(),
            "age": pa.array(rng.normal(40, 10, rows).round(1), mask=absent),
            "w": rng.exponential(size=rows).round(2),
            "click": (rng.logistic(size=rows) < logit).astype(int),
            "buy": (rng.logistic(size=rows) < 3 * (item % 2) - 2).astype(int),
        }
    )


class Clicks:
    """A folder with train.csv, test.csv and job.toml."""

    def __init__(self, folder: Path):
        self.folder, self.job, self.test = folder, folder / "job.toml", make_clicks(600, 1)
        pyarrow.csv.write_csv(make_clicks(1281, 0), folder / "train.csv")
        pyarrow.csv.write_csv(self.test, folder / "test.csv")
        self.job.write_text(
            '[data]\ntrain = "train.csv"\ntest = "test.csv"\nlabel = "click"\n'
            'dense = ["views", "age"]\nsparse = ["user", "item"]\n'
            '[model]\nname = "dnn"\ndim = 4\nhidden = [16]\n[train]\nbatch_size = 64\nlr = 0.01\n'
        )

    def train(self, out, *overrides):
        """Train in this process, and return the metrics."""
        training.train(jobfile.read(self.job, overrides), out)
        return json.loads((out / "metrics.json").read_text())


def predict(model, file, **options):
    return [line.split("\t") for line in "".join(scoring.predict(model, [str(file)], **options)).splitlines()]


def scores(model, file):
    return np.array(predict(model, file), float).squeeze()
