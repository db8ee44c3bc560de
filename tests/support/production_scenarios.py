"""The examples, and metrics, as every worker of a launch runs them: `production_scenarios.py FOLDER`."""

import json
import runpy
import sys
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from oarlock import fleet

EXAMPLES = Path(__file__).parents[2] / "examples"
MODELS = ("din", "esmm", "two_towers")


def example(name):
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def hour(number, rows=700):
    """Columns for examples/endless.py. Each hour has users of its own, who then go idle."""
    rng = np.random.default_rng(number)
    item = rng.zipf(1.3, rows) % 500
    user = rng.integers(300, size=rows) + 150 * number
    return {"user": user, "item": item, "price": rng.exponential(9, rows).round(2), "click": item % 3 // 2}


def write_hour(folder, number):
    (place := Path(folder, f"{number:02}")).mkdir(parents=True)
    pyarrow.csv.write_csv(pa.table(hour(number)), place / "part.csv")
    (place / "_SUCCESS").touch()


def scored_rows():
    """Scores with ties, labels, weights with zeros, and groups of every size."""
    rng = np.random.default_rng(0)
    scores, group = rng.random(3000).round(2).clip(0.01, 0.99), rng.zipf(1.4, 3000) % 200 * -(2**55)
    return scores, (rng.random(3000) < scores**2).astype(int), rng.exponential(size=3000).round(1), group


def metrics():
    """Worker 0 of several has no rows, and the groups are spread over the rest."""
    index, workers = fleet.worker_index(), fleet.worker_num()
    share = slice(None) if workers == 1 else slice(index - 1, None, workers - 1) if index else slice(0)
    *columns, group = (column[share] for column in scored_rows())
    meters = {"auc": fleet.AUC(), "logloss": fleet.LogLoss(), "calibration": fleet.Calibration()}
    for meter in meters.values():
        meter.update(*columns)
    meters["grouped_auc"] = grouped = fleet.GroupedAUC()
    for part in (slice(500), slice(500, None)):
        grouped.update(*(column[part] for column in columns), group=group[part])
        grouped.compute()  # Which must lose no rows.
    return {name: meter.compute() for name, meter in meters.items()}


def main(folder):
    results = {name: example(name).main(Path(folder, name)) for name in MODELS}
    return results | {"metrics": metrics()}


if __name__ == "__main__":
    results = main(sys.argv[1])
    if fleet.is_first_worker():
        print(json.dumps(results))
