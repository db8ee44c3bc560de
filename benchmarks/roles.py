"""CPU time for each row on two hosts, against a worker and a server, and from such costs an estimate for 32 nodes.

    python benchmarks/roles.py [hosts] [estimate]

Each worker has 1,024 rows of a batch, in sync mode. The processes share this machine's cores, so CPU time has a
meaning and speed has none. The hosts are network namespaces, made with `unshare` and `ip`.
"""

import contextlib
import itertools
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import clicks
import measuring
import numpy as np
from measuring import show

LAUNCH = [sys.executable, "-m", "oarlock", "launch"]
WARM_UP = 4

# The cluster of Paddle's published figure: each node has 16 threads that train, and a server.
NODES = 32
WORKERS_A_NODE = 16
PADDLE_ROWS_A_SECOND = 2_553_503
# Assumed, and not measured: 10 Gbit/s each way, and the time for one hop of a ring.
LINK_BYTES_A_SECOND = 1.25e9
HOP_SECONDS = 100e-6


def work(folder, split_by, steps, *hidden):
    """A worker's part. Worker 0 prints each role's CPU seconds for a step, and the bytes to and from servers."""
    import psutil
    import wide

    import oarlock
    from oarlock import fleet, profiler
    from oarlock.parallel.job import roles

    trainer = wide.Trainer([*map(int, hidden)])
    batches = iter(oarlock.QueueDataset(folder, wide.SCHEMA, batch_size=1024 * fleet.worker_num(), split_by=split_by))
    servers = {pid for role, pid in roles.worker().pids.items() if role.startswith("server")}

    def totals_after(count):
        for batch in itertools.islice(batches, count):
            trainer.step(batch)
        len(trainer.model.embed)  # Waits for the last push.
        totals = {"workers": fleet.all_reduce(time.process_time())}
        totals["servers"] = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in servers)
        timings = profiler.stats(by="worker") if fleet.is_first_worker() else {}
        for part in ("lookup", "update"):
            totals[part] = sum(timing.bytes for name, timing in timings.items() if name[1].endswith(part))
        fleet.barrier_worker()
        return totals

    before = totals_after(WARM_UP)
    after = totals_after(int(steps))
    if fleet.is_first_worker():
        costs = {name: (after[name] - before[name]) / int(steps) for name in after}
        print(json.dumps(costs | {"dense": sum(each.nbytes for each in trainer.model.tower.parameters())}))


def two_hosts(*arguments):
    """Run two workers and two servers on each of two hosts. This process has namespaces of its own to make them in."""
    commands = ["mount -t tmpfs none /run", "ip netns add 0", "ip netns add 1"]
    commands.append("ip link add wire netns 0 type veth peer name wire netns 1")
    for host in (0, 1):
        commands.append(f"ip -n {host} address add 10.77.0.{host + 1}/24 dev wire")
        commands += [f"ip -n {host} link set {device} up" for device in ("lo", "wire")]
    for command in commands:
        subprocess.run(command.split(), check=True)
    os.environ["OARLOCK_TOKEN"] = secrets.token_hex(32)
    job = [*LAUNCH, "--nnodes=2", "--master=10.77.0.1:7000", "--workers=2", "--servers=2"]
    hosts = [
        subprocess.Popen(["ip", "netns", "exec", host, *job, f"--node-rank={host}", __file__, "work", *arguments])
        for host in "01"
    ]
    sys.exit(max(abs(host.wait()) for host in hosts))


def hosts():
    data = clicks.job().parent / "train"
    alone = [*LAUNCH[1:], "--servers=1", __file__, "work", data, "rows", 900]

    def apart(split_by):
        namespaces = ["unshare", "--map-root-user", "--net", "--mount"]
        return json.loads(measuring.run(*namespaces, sys.executable, __file__, "two_hosts", data, split_by, 225))

    found = measuring.medians(
        {"alone": lambda: measuring.figures(*alone), "rows": lambda: apart("rows"), "files": lambda: apart("files")}
    )
    microseconds = {
        name: np.array([costs["workers"], costs["servers"]]) * 1e6 / (1024 if name == "alone" else 4096)
        for name, costs in found.items()
    }
    for split_by in ("rows", "files"):
        ratio = microseconds[split_by].sum() / microseconds["alone"].sum()
        detail = "workers and servers take {:.1f} and {:.1f} µs, against {:.1f} and {:.1f}"
        what = f'CPU a row with 4 workers and 4 servers, split_by="{split_by}", against 1 and 1'
        show(what, ratio, most=1.4, detail=detail.format(*microseconds[split_by], *microseconds["alone"]))


def serve_all():
    """Be all the cluster's servers for one node. That is as many messages and rows as one server has from all nodes."""
    from oarlock.runtime import tuning
    from oarlock.table.remote.service import Service
    from oarlock.transport.listener import Listener

    tuning.keep_freed_memory()
    listeners = [Listener("127.0.0.1:0") for _ in range(NODES)]
    for listener in listeners:
        listener.add(Service().handlers())
        listener.start()
    print(",".join(listener.address for listener in listeners), flush=True)
    sys.stdin.read()


def estimate():
    """Run one node of the deep job. A step is then its parts one after another, with no overlap and no straggler."""
    steps = 32
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rng = np.random.default_rng(0)
        for worker in range(WORKERS_A_NODE):
            clicks.write(folder / f"part-{worker}", *clicks.sample(rng, 1024 * 2 * steps))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        servers = stack.enter_context(subprocess.Popen([sys.executable, __file__, "serve_all"], **pipes))
        variables = os.environ | {"OARLOCK_SERVERS": servers.stdout.readline().strip(), "OMP_NUM_THREADS": "1"}
        command = [*LAUNCH, f"--workers={WORKERS_A_NODE}", __file__, "work", folder, "files", steps, *clicks.DEEP]
        costs = json.loads(measuring.run(*command, env=variables))
    parts = {
        "a worker": costs["workers"] / WORKERS_A_NODE,
        "a server": costs["servers"],
        "rows on the link": (costs["lookup"] + costs["update"]) / LINK_BYTES_A_SECOND,
        # Two rings a step, each of 2 (n - 1) hops: one for the slices' sizes, and one for the gradients.
        "the dense all-reduce": 2 * costs["dense"] / LINK_BYTES_A_SECOND + 4 * (NODES - 1) * HOP_SECONDS,
    }
    speed = NODES * WORKERS_A_NODE * 1024 / sum(parts.values())
    detail = ", ".join(f"{name} {seconds * 1e3:.0f}" for name, seconds in parts.items())
    detail = f"{speed:,.0f} rows/s, from these ms a step: {detail}"
    show("an estimate for 32 nodes, against Paddle's figure", speed / PADDLE_ROWS_A_SECOND, least=2, detail=detail)


if __name__ == "__main__":
    parts = {"work": work, "two_hosts": two_hosts, "serve_all": serve_all}
    if sys.argv[1:] and sys.argv[1] in parts:
        parts[sys.argv[1]](*sys.argv[2:])
    else:
        for name in sys.argv[1:] or ("hosts", "estimate"):
            {"hosts": hosts, "estimate": estimate}[name]()
