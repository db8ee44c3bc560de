"""Logistic regression on the click rows with Vowpal Wabbit, in one pass. Prints one line of JSON.

    python benchmarks/peer_vw.py FOLDER

It reads the same rows in its own text format, on a thread of its own, and hashes the ids into 2^24 weights.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import clicks
import numpy as np
import pyarrow as pa
import pyarrow.csv
import vowpalwabbit
from pyarrow import compute
from sklearn.metrics import roc_auc_score


def convert(folder):
    """The path of the folder's rows as Vowpal Wabbit's text, and their labels."""
    label, dense, ids = clicks.read(folder)
    path = folder.with_suffix(".vw")
    if not path.exists():
        texts = [pa.array(column).cast(pa.string()) for column in dense.T]
        numbers = [compute.binary_join_element_wise(str(k), text, ":") for k, text in enumerate(texts)]
        columns = [2 * label.astype(np.int8) - 1, pa.repeat("|d", len(label)), *numbers, pa.repeat("|s", len(label))]
        columns += list(ids.T)
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ", quoting_style="none")
        pyarrow.csv.write_csv(pa.table(columns, [*map(str, range(len(columns)))]), path, options)
    return path, label


def main(folder):
    train, label = convert(folder / "train")
    test, test_label = convert(folder / "test")
    with tempfile.TemporaryDirectory() as scratch:
        model = f"{scratch}/model"
        scores = f"{scratch}/scores"
        options = ["--loss_function=logistic", "-b", "24", "--learning_rate=0.1", "-f", model]
        start = time.perf_counter()
        trained = vowpalwabbit.Workspace(arg_list=["--quiet", "-d", str(train), *options])
        speed = len(label) / (time.perf_counter() - start)
        trained.finish()
        vowpalwabbit.Workspace(arg_list=["--quiet", "-t", "-i", model, "-d", str(test), "-p", scores]).finish()
        auc = roc_auc_score(test_label, np.loadtxt(scores))
    print(json.dumps({"speed": speed, "auc": auc}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
