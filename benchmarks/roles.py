"""CPU time and bytes for each row, by role, in the wide job with 1 to 4 workers and servers, in sync mode.

    python benchmarks/roles.py

Each worker has 1,024 rows of a batch. The processes share this host's cores, so CPU time has a meaning and
speed has none. Bytes are the arrays that go to and from servers, without the dense all-reduce.
"""

import itertools
import json
import sys
import time

import clicks
import measuring

LAYOUTS = [(1, 1), (1, 2), (1, 4), (2, 1), (2, 2), (4, 1), (4, 4)]
WARM_UP, ROWS = 10, 400_000


def work():
    import psutil
    import wide

    import oarlock
    from oarlock import fleet, profiler
    from oarlock.parallel.job import roles

    fleet.init()
    size, trainer = 1024 * fleet.worker_num(), wide.Trainer()
    batches = iter(oarlock.QueueDataset(clicks.DATA / "train", wide.SCHEMA, batch_size=size))
    servers = [psutil.Process(pid) for role, pid in roles.worker().pids.items() if role.startswith("server")]

    def after(steps):
        for batch in itertools.islice(batches, steps):
            trainer.step(batch)
        len(trainer.model.embed)  # Waits for the last push.
        workers, serving = fleet.all_reduce(time.process_time()), sum(sum(each.cpu_times()[:2]) for each in servers)
        moved = sum(
            timing.bytes
            for name, timing in profiler.stats(by="worker").items()
            if name[1].endswith(("lookup", "update"))
        )
        fleet.barrier_worker()
        return workers * 1e6, serving * 1e6, moved

    steps = ROWS // size
    totals = zip(("workers", "servers", "bytes"), after(WARM_UP), after(steps), strict=True)
    if fleet.is_first_worker():
        print(json.dumps({name: (end - start) / (steps * size) for name, start, end in totals}))


def main():
    clicks.job()
    launch = ("-m", "oarlock", "launch")
    found = measuring.medians(
        {
            (w, s): lambda w=w, s=s: measuring.figures(*launch, f"--workers={w}", f"--servers={s}", __file__, "work")
            for w, s in LAYOUTS
        }
    )
    print(
        "| Workers | Servers | Workers' CPU, µs a row | Servers' CPU, µs a row | Bytes a row |\n|---|---|---|---|---|"
    )
    for (workers, servers), cost in found.items():
        print(f"| {workers} | {servers} | {cost['workers']:.1f} | {cost['servers']:.1f} | {cost['bytes']:,.0f} |")


if __name__ == "__main__":
    work() if sys.argv[1:] else main()
