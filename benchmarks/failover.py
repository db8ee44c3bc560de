"""What `--replicas 2` costs the deep click job, and what the loss of a process then costs. Two workers, two servers.

    python benchmarks/failover.py [--rounds 7]

A loss costs the time between two steps of worker 0, by its own clock, less an ordinary step's. Start-up is the time
from the launch to the first step.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import clicks

# Each is delivered when worker 0 begins that step.
FAULTS = {
    60: ("server-0", signal.SIGKILL),
    300: ("server-1", signal.SIGSTOP),
    600: ("worker-1", signal.SIGKILL),
    680: ("worker-0", signal.SIGKILL),
}


def work(job_file, out, faulty):
    """One worker of `oarlock train`. Worker 0 lists when it begins each step."""
    from oarlock import fleet
    from oarlock.jobs import jobfile, worker
    from oarlock.parallel.job import roles

    batches = fleet.Run.batches

    def timed(run, data):
        with Path(f"{out}.times").open("a", buffering=1) as times:
            for batch in batches(run, data):
                if fleet.is_first_worker():
                    print(run.step, time.time(), file=times)
                    marker = Path(f"{out}.fault-{run.step}")
                    if faulty == "True" and run.step in FAULTS and not marker.exists():
                        marker.touch()
                        role, number = FAULTS[run.step]
                        os.kill(roles.worker().pids[role], number)
                yield batch

    fleet.Run.batches = timed
    epochs = 2 if faulty == "True" else 1
    worker.run_role(jobfile.read(Path(job_file), [f"train.epochs={epochs}", "train.batch_size=2048"]), Path(out))


def launch(out, replicas, faulty=False):
    """Return the start-up, and when each step began for the last time."""
    layout = ["--workers=2", "--servers=2", f"--replicas={replicas}"]
    began = time.time()
    command = [sys.executable, "-m", "oarlock", "launch", *layout, __file__, "work", clicks.job(), out, str(faulty)]
    subprocess.run(command, check=True, capture_output=True)
    lines = [line.split() for line in Path(f"{out}.times").read_text().splitlines()]
    return float(lines[0][1]) - began, [(int(step), float(when)) for step, when in lines]


def seconds_a_step(times):
    return (times[-1][1] - times[20][1]) / (times[-1][0] - times[20][0])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        ratios = []
        for k in range(rounds):
            plain, replicated = (seconds_a_step(launch(Path(scratch, f"{k}-{n}"), n)[1]) for n in (1, 2))
            ratios.append(plain / replicated)
        print(f"Speed with replicas, over that without: {statistics.median(ratios):.2f}", end=" ")
        print(f"(from {min(ratios):.2f} to {max(ratios):.2f}); a step then takes {replicated * 1000:.1f} ms")

        out = Path(scratch, "faulty")
        start_up, times = launch(out, 2, faulty=True)
        print(f"Start-up: {start_up:.1f} s")
        for step, (role, number) in FAULTS.items():
            struck = min(when for its_step, when in times if its_step == step)
            recovered = min(when for its_step, when in times if its_step == step + 3)
            print(f"{number.name} to {role}: {recovered - struck - 3 * replicated:.2f} s")
        metrics = json.loads((out / "metrics.json").read_text())
        print(f"Failovers: {metrics['failovers']}; steps redone: {metrics['steps_redone']}")


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["work"] else main()
