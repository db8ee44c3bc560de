"""Write a synthetic click log shaped like Criteo's: 13 dense and 26 id columns, with long tails.

    python benchmarks/clicks.py FOLDER [ROWS]

Labels come from a hidden model with first-order and pairwise terms, so AUC has a meaning.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

# Distinct values in each column of the Criteo Kaggle set.
SIZES = np.array([
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
])  # fmt: skip
EXPONENT = 1.1
FILES = 8
DATA = Path(__file__).resolve().parents[1] / "build" / "clicks"
DEEP = [512, 256, 128, 32]
_COMMON = """\
[data]
train = "train"
test = "test"
format = "multislot"
label = "label"
dense = ["dense[13]"]
sparse = ["C1..C26"]
shuffle = false

[train]
batch_size = 1024
epochs = 1
checkpoint_every = 0
"""
JOB = f"""{_COMMON}lr = 0.001

[model]
name = "dnn"
dim = 16
hidden = {DEEP}

[table]
optimizer = "row_adagrad"
lr = 0.02
"""
LR_JOB = f"""{_COMMON}
[model]
name = "lr"
"""


def scramble(values, salt):
    """MurmurHash3's 64-bit finaliser."""
    values = values + np.uint64(salt)
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        values = (values ^ (values >> np.uint64(33))) * np.uint64(factor)
    return values ^ (values >> np.uint64(33))


def sample(rng, rows):
    # The inverse of a power law's distribution function, cut off at each column's size.
    reach = 1 - (SIZES + 1.0) ** (1 - EXPONENT)
    ranks = (1 - reach * rng.random((rows, len(SIZES)))) ** (1 / (1 - EXPONENT))
    ids = scramble(ranks.astype(np.uint64) * np.uint64(32) + np.arange(len(SIZES), dtype=np.uint64), 0)
    dense = rng.exponential(0.2, (rows, 13)).round(4)
    first, second = (scramble(ids, salt).view(np.int64) / 2.0**63 for salt in (1, 2))
    logits = 0.4 * first.sum(1) + 0.6 * (second[:, ::2] * second[:, 1::2]).sum(1) + dense @ np.linspace(-1, 1, 13)
    return (logits - logits.mean() - 1.5 + rng.logistic(size=rows) > 0).astype(np.int8), dense, ids


def write(path, label, dense, ids):
    one = np.ones_like(label)
    columns = [one, label, 13 * one, *dense.T, *(column for slot in ids.T for column in (one, slot))]
    path.parent.mkdir(parents=True, exist_ok=True)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ")
    pyarrow.csv.write_csv(pa.table(columns, [*map(str, range(len(columns)))]), path, options)


def make(folder, rows=1_000_000):
    """Write the data and its job file, and return the job file's path."""
    rng = np.random.default_rng(0)
    for index in range(FILES):
        write(folder / "train" / f"part-{index}", *sample(rng, rows // FILES))
    write(folder / "test" / "part-0", *sample(rng, rows // 10))
    (folder / "job.toml").write_text(JOB)
    return folder / "job.toml"


def job():
    """The job file of a million rows, which are written once and kept under build/."""
    return DATA / "job.toml" if (DATA / "job.toml").exists() else make(DATA)


def read(folder):
    """The labels, dense values and ids in a folder of these files, parsed by PyArrow."""
    options = {
        "read_options": pyarrow.csv.ReadOptions(column_names=[*map(str, range(16 + 2 * len(SIZES)))]),
        "parse_options": pyarrow.csv.ParseOptions(delimiter=" "),
        "convert_options": pyarrow.csv.ConvertOptions(column_types={str(k): pa.uint64() for k in range(17, 68, 2)}),
    }
    table = pa.concat_tables(pyarrow.csv.read_csv(path, **options) for path in sorted(folder.iterdir()))
    columns = [column.to_numpy() for column in table.columns]
    return columns[1].astype(np.float32), np.stack(columns[3:16], 1, dtype=np.float32), np.stack(columns[17::2], 1)


if __name__ == "__main__":
    print(make(Path(sys.argv[1]), *map(int, sys.argv[2:])))
