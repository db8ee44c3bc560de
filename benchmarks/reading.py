"""Loading multislot text into memory beside Paddle's InMemoryDataset, and streaming raw TSV and Parquet into batches.

    python benchmarks/reading.py

The TSV is like Criteo's: no header, counts, ids of eight hex digits, and a tenth of the cells empty. The Parquet
holds the same table. Each reading has a process of its own, and reads a few rows first to load the kernels.
"""

import json
import sys
import time

import clicks
import measuring
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from measuring import resident, show

DENSE, SPARSE = [f"I{k}" for k in range(1, 14)], [f"C{k}" for k in range(1, 27)]


def write_raw():
    label, dense, ids = clicks.read(clicks.job().parent / "train")
    rng, digits = np.random.default_rng(0), np.frombuffer(b"0123456789abcdef", np.uint8)
    texts = [digits[slot[:, None] >> np.arange(0, 32, 4, np.uint64) & np.uint64(15)].view("S8")[:, 0] for slot in ids.T]
    cells = [pa.array(values, mask=rng.random(len(label)) < 0.1) for values in [*(dense.T * 100).astype(int), *texts]]
    columns = [label.astype(np.int8), *cells[:13], *(column.cast(pa.string()) for column in cells[13:])]
    table = pa.table(columns, ["label", *DENSE, *SPARSE])
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pyarrow.csv.write_csv(table, clicks.DATA / "raw.tsv", options)
    pyarrow.parquet.write_table(table, clicks.DATA / "raw.parquet", row_group_size=1 << 17)


def read(name):
    import oarlock

    if name == "train":
        schema = oarlock.Schema(label="label", dense=["dense[13]"], sparse=SPARSE)
        data = oarlock.InMemoryDataset(clicks.DATA / name, schema, format="multislot")
    else:
        data = oarlock.QueueDataset(clicks.DATA / name, oarlock.Schema(label="label", dense=DENSE, sparse=SPARSE))
    data.head(10)
    before, start = resident(), time.perf_counter()
    if name == "train":
        data.load_into_memory()
    rows = data.get_memory_data_size() if name == "train" else sum(map(len, data))
    return {"speed": rows / (time.perf_counter() - start), "grown": resident() - before, "process": resident()}


def main():
    write_raw()
    contestants = {
        name: lambda name=name: measuring.figures(__file__, name) for name in ("train", "raw.tsv", "raw.parquet")
    }
    found = measuring.medians(contestants | {"Paddle": lambda: measuring.paddle("load", clicks.DATA)})
    ours, theirs = found["train"], found["Paddle"]
    detail = f"{ours['speed']:,.0f} and {theirs['speed']:,.0f} rows/s"
    show("loading multislot, against Paddle", ours["speed"] / theirs["speed"], least=5, detail=detail)
    detail = "{:.0f} and {:.0f} MB; the whole processes hold {:.0f} and {:.0f} MB".format(
        *(result[key] / 1e6 for key in ("grown", "process") for result in (ours, theirs))
    )
    show("memory that loading takes, against Paddle", ours["grown"] / theirs["grown"], most=0.5, detail=detail)
    show("raw TSV into batches, rows/s", found["raw.tsv"]["speed"], least=300_000)
    show("Parquet into batches, rows/s", found["raw.parquet"]["speed"], least=300_000)


if __name__ == "__main__":
    print(json.dumps(read(sys.argv[1]))) if sys.argv[1:] else main()
