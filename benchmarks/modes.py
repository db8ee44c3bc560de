"""Messages and AUC in each mode, on the deep click job with two workers and one server.

    python benchmarks/modes.py [JOB.toml]

Without a job file it uses the data of `clicks.py`. Messages are the requests that
both workers send to the server from the first step to the last.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import clicks


def work(job_file, mode, out):
    from oarlock import fleet
    from oarlock.jobs import jobfile, training
    from oarlock.parallel.job import roles

    job = jobfile.read(Path(job_file), [f'strategy.mode="{mode}"'])
    fleet.init(job.strategy)
    client = roles.worker().tables().client
    batches = fleet.Run.batches
    counts = []

    def counted(run, data):
        before = client.messages
        yield from batches(run, data)
        counts.append(client.messages - before)

    fleet.Run.batches = counted
    training.train(job, Path(out))
    messages = fleet.all_reduce(sum(counts))
    if fleet.is_first_worker():
        print(messages)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        job = sys.argv[1] if sys.argv[1:] else clicks.job()
        results = {}
        for mode in ("sync", "async", "geo"):
            out = Path(scratch, mode)
            command = [
                sys.executable,
                "-m",
                "oarlock",
                "launch",
                "--workers=2",
                "--servers=1",
                __file__,
                job,
                mode,
                out,
            ]
            messages = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            results[mode] = messages, json.loads((out / "metrics.json").read_text())["test"]["auc"]
    for mode, (messages, auc) in results.items():
        print(f"{mode}: {messages:,} messages, {messages / results['geo'][0]:.1f} times geo's; AUC {auc:.4f}")


if __name__ == "__main__":
    work(*sys.argv[1:]) if len(sys.argv) == 4 else main()
