"""The latency and memory of `Predictor` on the deep click model, at rest and while it takes deltas.

    python benchmarks/scoring.py [FOLDER]

It trains the job of `clicks.py` and exports 30 deltas, each of 1% of the rows, unless FOLDER has them from an
earlier run. A new process then scores requests of 100 test rows, each of other rows, on one thread of torch
and then on two. The peer is the dense layers alone, as a `torch.nn.Sequential` on a ready tensor, timed in turn.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import clicks
import measuring
import numpy as np
import pyarrow as pa
import torch

import oarlock
from oarlock import fleet
from oarlock.checkpoint import Reader
from oarlock.serving import loading

ROWS = 100
REQUESTS = 1000
DELTAS = 30
WIDTHS = [26 * 16 + 13, 512, 256, 128, 32, 1]


def prepare(folder):
    job = folder / "job.toml" if (folder / "job.toml").exists() else clicks.make(folder)
    subprocess.run([sys.executable, "-m", "oarlock", "train", job, "--out", folder / "run"], check=True)
    parent = folder / "run/model"
    model = fleet.load(parent, loading.rebuild(Reader(parent), None).model)
    ids, weights = model.embed.all_rows()
    for number in range(DELTAS):
        touched = torch.randperm(len(ids))[: len(ids) // 100]
        model.embed.write_rows(ids[touched], weights[touched] + 0.01 * torch.randn(len(touched), 16))
        fleet.save(folder / f"deltas/{number}", model, parent=parent)
        parent = folder / f"deltas/{number}"


def requests(folder, schema):
    for batch in itertools.islice(oarlock.QueueDataset(folder / "test", schema, batch_size=ROWS), REQUESTS):
        ids = batch.sparse.ids.numpy().view(np.uint64).reshape(ROWS, -1).T.copy()
        yield {"dense": batch.dense.numpy().copy(), **dict(zip(schema.slot_names, ids, strict=True))}


def as_lists(columns):
    return {name: values.tolist() for name, values in columns.items()}


def as_arrow(columns):
    return pa.table(columns | {"dense": pa.FixedSizeListArray.from_arrays(columns["dense"].ravel(), 13)})


def milliseconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - start)


def megabytes():
    return measuring.resident() / 1e6


def percentiles(times):
    return "median {:.2f} ms, 99th percentile {:.2f} ms".format(*np.percentile(times, [50, 99]))


def measure(folder):
    torch.set_num_threads(1)
    predictor = oarlock.Predictor(folder / "run")
    layers = [layer for sizes in itertools.pairwise(WIDTHS) for layer in (torch.nn.Linear(*sizes), torch.nn.ReLU(True))]
    bare = torch.no_grad()(torch.nn.Sequential(*layers[:-1]).eval())
    ready = torch.randn(ROWS, WIDTHS[0])
    arrays = list(requests(folder, predictor.schema))
    forms = {"NumPy": dict, "lists": as_lists, "Arrow": as_arrow, "pandas": lambda each: as_arrow(each).to_pandas()}
    print(f"{Reader(folder / 'run/model').manifest.tables['embed'].rows:,} rows in the table")

    def compare(name, form):
        predictor.predict(form(arrays[0]))
        ours, peer = np.array(
            [(milliseconds(predictor.predict, form(each)), milliseconds(bare, ready)) for each in arrays]
        ).T
        ratio = np.median(ours) / np.median(peer)
        print(f"{name:<7} {percentiles(ours)}; {ratio:.2f} times the bare network's {np.median(peer):.2f} ms")

    for name, form in forms.items():
        compare(name, form)

    times = []
    durations = []
    memory = []
    before = megabytes()
    peak = 0
    stream = itertools.cycle(arrays)
    with ThreadPoolExecutor(1) as pool:
        for number in range(DELTAS):
            updating = pool.submit(milliseconds, predictor.update, folder / f"deltas/{number}")
            while not updating.done():
                times.append(milliseconds(predictor.predict, next(stream)))
                peak = max(peak, megabytes())
            durations.append(updating.result())
            memory.append(megabytes())
    print(f"During {DELTAS} updates in a row, of {np.median(durations):.0f} ms each, {len(times):,} NumPy requests:")
    print(f"        {percentiles(times)}, longest {max(times):.1f} ms")
    after = ", ".join(f"{memory[count - 1]:.0f} after {count}" for count in (1, 10, 20, DELTAS))
    print(f"Resident MB: {before:.0f} before, {after}; peak {peak:.0f}")
    torch.set_num_threads(2)
    for name, form in forms.items():
        compare(f"{name}, two threads:", form)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        if not (folder / f"deltas/{DELTAS - 1}").exists():
            prepare(folder)
        subprocess.run([sys.executable, __file__, "--measure", folder], check=True)


if __name__ == "__main__":
    measure(Path(sys.argv[2])) if sys.argv[1:2] == ["--measure"] else main()
