"""`oarlock serve` under load on loopback, and what a delta and a second process cost.

    python benchmarks/serving.py [FOLDER]

It serves the deep click model and the deltas of `scoring.py`, which FOLDER keeps between runs. This process holds
32 connections open, each with one request in flight. The peer is `peer_fastapi.py`, in turns. Both have one process
and one thread of torch. The last figures are for the same model with its table grown to 10 million rows.
"""

import asyncio
import collections
import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import measuring
import numpy as np
import psutil
import scoring
import torch
import uvloop

import oarlock
from oarlock import fleet
from oarlock.checkpoint import Reader
from oarlock.serving import loading

CONNECTIONS = 32
SECONDS = 5
LARGE_ROWS = 10_000_000
SERVE = ["-m", "oarlock", "serve"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def server(*arguments):
    """Run Python with these arguments, in which `{port}` is a free one."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    command = [sys.executable, *(str(argument).format(port=port) for argument in arguments)]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
            yield port, psutil.Process(process.pid)
        finally:
            process.terminate()


def wait_for(condition):
    for _ in range(1200):
        with contextlib.suppress(OSError):
            if condition():
                return
        time.sleep(0.1)
    sys.exit("the server did not get there in two minutes")


def metrics(port):
    with DIRECT.open(f"http://127.0.0.1:{port}/metrics", timeout=120) as reply:
        return reply.read().decode()


async def send(port, bodies, is_done):
    """Each request's number among `bodies`, its seconds and its reply. Anything but 200 ends the benchmark."""
    head = b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    messages = itertools.cycle(enumerate(head % len(body) + body for body in bodies))
    results = []

    async def connection():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while not is_done():
            number, message = next(messages)
            began = time.perf_counter()
            writer.write(message)
            headers = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(headers.partition(b"content-length: ")[2].partition(b"\r")[0]))
            assert headers.startswith(b"HTTP/1.1 200"), reply
            results.append((number, time.perf_counter() - began, reply))
        writer.close()

    await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))
    return results


def load(port, bodies, seconds=SECONDS):
    began = time.perf_counter()
    results = uvloop.run(send(port, bodies, lambda: time.perf_counter() > began + seconds))
    rate = len(results) / (time.perf_counter() - began)
    return {"requests": rate, "p99": 1000 * np.percentile([taken for _, taken, _ in results], 99)}


def encoded(columns, rows):
    return json.dumps({name: values[:rows].tolist() for name, values in columns.items()}).encode()


def compare(model, tables):
    ours = server(*SERVE, model, "--listen", "127.0.0.1:{port}")
    with ours as (our_port, _), server(measuring.HERE / "peer_fastapi.py", model, "{port}") as (peer_port, _):
        for rows, bar in ((1, 3), (100, 1.3)):
            bodies = [encoded(columns, rows) for columns in tables]
            for port in (our_port, peer_port):
                load(port, bodies, seconds=1)
            ports = {"ours": our_port, "FastAPI": peer_port}
            found = measuring.medians({name: lambda at=at, sent=bodies: load(at, sent) for name, at in ports.items()})
            detail = "; ".join(
                f"{name} {x['requests']:,.0f} a second, p99 {x['p99']:.0f} ms" for name, x in found.items()
            )
            ratio = found["ours"]["requests"] / found["FastAPI"]["requests"]
            measuring.show(f"Requests of {rows} rows, times FastAPI's", ratio, least=bar, detail=detail)


def update_under_load(folder, tables):
    """Every reply must be what one version of the model gives."""
    tables = tables[:16]
    deltas = [folder / f"deltas/{number}" for number in range(scoring.DELTAS)]
    predictor = oarlock.Predictor(folder / "run")
    versions = [[predictor.predict(columns) for columns in tables]]
    for delta in deltas:
        predictor.update(delta)
        versions.append([predictor.predict(columns) for columns in tables])
    versions = np.array(versions)

    async def run(port, live):
        sending = asyncio.create_task(send(port, [encoded(columns, 100) for columns in tables], lambda: over))
        over = False
        for number, delta in enumerate(deltas, 1):
            shutil.copytree(delta, live / ".draft").rename(live / str(number))
            while f'id="{Reader(delta).manifest.id}"' not in await asyncio.to_thread(metrics, port):
                await asyncio.sleep(0.05)
        over = True
        return await sending

    with tempfile.TemporaryDirectory() as live:
        Path(live, "0").symlink_to((folder / "run/model").resolve())
        with server(*SERVE, live, "--every", 0.1, "--listen", "127.0.0.1:{port}") as (port, _):
            results = uvloop.run(asyncio.wait_for(run(port, Path(live)), 300))
    errors = [np.abs(versions[:, k] - json.loads(reply)["predictions"]).max(1) for k, _, reply in results]
    seen = collections.Counter(int(each.argmin()) if each.min() < 1e-6 else "mixed" for each in errors)
    p99 = 1000 * np.percentile([taken for _, taken, _ in results], 99)
    detail = f"{len(results):,} requests saw {len(seen)} versions and none failed, p99 {p99:.0f} ms"
    measuring.show(f"Mixed replies in {len(deltas)} updates", seen["mixed"], most=0, detail=detail)


def grow(folder):
    model = fleet.load(folder / "run/model", loading.rebuild(Reader(folder / "run/model"), None).model)
    while missing := min(LARGE_ROWS - len(model.embed), 1_000_000):
        ids = torch.randint(2**62, (missing,))
        model.embed.write_rows(ids, torch.randn(missing, 16))
    meta = Reader(folder / "run/model").meta
    fleet.save(folder / "large/0", model, meta=meta)
    ids = model.embed.all_rows()[0]
    model.embed.write_rows(ids[torch.randperm(LARGE_ROWS)[: LARGE_ROWS // 100]], torch.randn(LARGE_ROWS // 100, 16))
    fleet.save(folder / "large/1", model, parent=folder / "large/0")


def apply_delta(folder):
    """In a process of its own. The first round compiles."""
    oarlock.Predictor(folder / "run").update(folder / "deltas/0")
    empty = measuring.resident()
    loaded = time.perf_counter()
    predictor = oarlock.Predictor(folder / "large/0")
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of loading.
    before = measuring.resident()
    began = time.perf_counter()
    predictor.update(folder / "large/1")
    seconds = time.perf_counter() - began
    added = (measuring.resident("VmHWM") - before) / (before - empty)
    print(json.dumps({"load": began - loaded, "update": seconds, "peak": added}))


def table_memory(model, workers, bodies):
    """The proportional set size of a server's processes, once all of them are serving."""
    with server(*SERVE, model, "--workers", workers, "--listen", "127.0.0.1:{port}") as (port, process):
        wait_for(lambda: f'id="{Reader(model).manifest.id}"}} {workers}.0' in metrics(port))
        load(port, bodies, seconds=1)
        everyone = [process, *process.children()]
        maps = [each for one in everyone for each in one.memory_maps()]
        # Pages of the shared file that no request has touched are in memory too.
        shared = {each.path: Path(each.path).stat().st_size for each in maps if each.path.endswith(".rows")}
        return sum(each.pss for each in maps if each.path not in shared) + sum(shared.values())


def large(folder, tables):
    if not (folder / "large/1").exists():
        grow(folder)
    found = measuring.medians({"delta": lambda: measuring.figures(__file__, "--delta", folder)})["delta"]
    detail = f"{1000 * found['update']:.0f} ms against {found['load']:.2f} s"
    measuring.show("A 1% delta, times as fast as loading", found["load"] / found["update"], least=10, detail=detail)
    measuring.show("Its peak memory, as a share of the table's", found["peak"], most=0.05)
    bodies = [encoded(columns, 100) for columns in tables]
    models = folder / "large/0", folder / "run/model"
    one, two = (np.subtract(*(table_memory(model, workers, bodies) for model in models)) for workers in (1, 2))
    measuring.show("Memory of the added rows in two processes, times that in one", two / one, most=1.2)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        if not (folder / f"deltas/{scoring.DELTAS - 1}").exists():
            scoring.prepare(folder)
        tables = list(itertools.islice(scoring.requests(folder, oarlock.Predictor(folder / "run").schema), 200))
        compare(folder / "run", tables)
        update_under_load(folder, tables)
        large(folder, tables)


if __name__ == "__main__":
    apply_delta(Path(sys.argv[2])) if sys.argv[1:2] == ["--delta"] else main()
