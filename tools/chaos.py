"""Kills, freezes and partitions at random moments, for jobs with `--replicas 2`.

    python tools/chaos.py [--faults 200] [--seed 0] [--modes sync async geo] [--hosts 1 2]

Each job has two workers and two servers, on one host or on two. Two hosts are network namespaces, which take root and
iproute2. The seed fixes the faults and the pauses between them. No fault is aimed at the last copy of a shard.

It fails if a job hangs, goes back behind a step that had finished, or ends with a wrong model: in sync, one that
differs by a bit from an undisturbed job's, and in async and geo one in which some update is missing or doubled.
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import chaos_job
import torch

from oarlock import fleet
from oarlock.run.failover import losses

# A job that makes no progress for this long has hung.
DEADLINE = 180
STEPS_A_PASS = chaos_job.ROWS // chaos_job.BATCH
# Of the steps that a worker has begun, how many may still be on their way to the servers.
IN_FLIGHT = {"sync": 0, "async": 1, "geo": 7}
SERVER_FAULTS = ["kill server", "kill server", "freeze server", "stop server"]
WORKER_FAULTS = ["kill worker", "kill worker", "freeze worker"]
HOST_FAULTS = ["kill host", "partition", "partition"]


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, timeout=30)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    """The names of two hosts and of the switch between them."""
    names = [f"oarlock-chaos-{os.getpid()}-{name}" for name in (0, 1, "switch")]
    *hosts, switch = names
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
        ip("-n", switch, "link", "add", "br0", "up", "type", "bridge")
        for index, host in enumerate(hosts):
            ip("-n", switch, "link", "add", f"port{index}", "type", "veth", "peer", "name", "wire", "netns", host)
            ip("-n", switch, "link", "set", f"port{index}", "master", "br0", "up")
            ip("-n", host, "address", "add", f"10.77.0.{index + 1}/24", "dev", "wire")
            ip("-n", host, "link", "set", "wire", "up")
        yield names


class Job:
    def __init__(self, folder: Path, mode: str, namespaces: list[str], pause: float) -> None:
        self.folder = folder
        self.namespaces = namespaces
        self._arguments = [chaos_job.__file__, folder.name, mode, str(pause)]
        self._token = secrets.token_hex(16)
        self.launchers = [self.launch(host) for host in range(2 if namespaces else 1)]

    def launch(self, host: int) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-m", "oarlock", "launch", "--replicas=2", "--max-restarts=10"]
        if self.namespaces:
            place = ["--nnodes=2", f"--node-rank={host}", "--master=10.77.0.1:7000", "--workers=1", "--servers=1"]
            command = ["ip", "netns", "exec", self.namespaces[host], *command, *place]
        else:
            command += ["--workers=2", "--servers=2"]
        # A launcher that is killed leaves its temporary folder behind.
        variables = {"OARLOCK_TOKEN": self._token, "OMP_NUM_THREADS": "1", "TMPDIR": str(self.folder.parent)}
        with self.folder.with_suffix(f".host-{host}").open("a") as log:
            return subprocess.Popen(
                [*command, *self._arguments], cwd=self.folder.parent, env=os.environ | variables, stderr=log
            )

    def status(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads((self.folder / "status.json").read_text()))
        return {"step": 0}

    def copyings(self) -> list[int]:
        """The process that each catch-up so far has filled."""
        log = (self.folder / "logs" / "run.log").read_text()
        return [*map(int, re.findall(r"copying shard \d+ to server \d+, process (\d+)", log))]

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + DEADLINE
        while not condition():
            if any(launcher.poll() for launcher in self.launchers):
                raise SystemExit(f"{self.folder} failed before {what}")
            if time.monotonic() > deadline:
                raise SystemExit(f"{self.folder} hung before {what}")
            time.sleep(0.02)

    def wait_for_losses(self, count: int) -> None:
        self.wait_until(lambda: len(losses.read(self.folder)) >= count, "a failover")

    def wait_for_steps(self, *, protected: bool) -> None:
        """Until a status that is written from now on shows progress, and if asked two copies of everything."""
        step = self.status()["step"]
        self.wait_until(lambda: self.status()["step"] != step, "its next status")
        step = self.status()["step"]
        self.wait_until(lambda: self.status()["step"] > step + 10, "its next steps")
        if protected:
            self.wait_until(lambda: not self.status()["shards_with_one_copy"], "the end of a catch-up")

    def finish(self) -> None:
        self.wait_until(lambda: all(launcher.poll() == 0 for launcher in self.launchers), "its end")

    def close(self) -> None:
        for launcher in self.launchers:
            launcher.kill()
            launcher.wait()


def deliver(job: Job, fault: str, target: int, rng: random.Random) -> None:
    action, _, role = fault.partition(" ")
    if fault == "partition":
        ip("-n", job.namespaces[-1], "link", "set", f"port{target}", "down")
        time.sleep(rng.uniform(2.5, 4))
        ip("-n", job.namespaces[-1], "link", "set", f"port{target}", "up")
    elif role == "host":
        job.launchers[target].kill()
        job.launchers[target].wait()
        time.sleep(rng.uniform(0, 2))
        job.launchers[target] = job.launch(target)
    else:
        pid = job.status()["pids"][f"{role}-{target}"]
        os.kill(pid, {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "stop": signal.SIGTERM}[action])
        if action == "freeze":  # It may come back after it has been given up, and before its launcher ends it.
            time.sleep(rng.uniform(2.3, 3.5))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def disturb(job: Job, faults: int, rng: random.Random, tally: collections.Counter[str]) -> None:
    kinds = SERVER_FAULTS + WORKER_FAULTS + (HOST_FAULTS if job.namespaces else [])
    while faults > 0:
        job.wait_for_steps(protected=True)
        fault = rng.choice(kinds)
        target = rng.randrange(2)
        time.sleep(rng.uniform(0, 0.3))
        if rng.random() < 0.25:
            job.wait_until(lambda: list((job.folder / "checkpoints").glob(".*")), "a checkpoint")
            tally["of which in a checkpoint"] += 1
        known = len(losses.read(job.folder))
        copies_before = len(job.copyings())
        print(f"{job.folder.name}: {fault} {target} at about step {job.status()['step']}", flush=True)
        deliver(job, fault, target, rng)
        tally[fault] += 1
        faults -= 1
        job.wait_for_losses(known + 1)
        if fault == "kill server" and faults and rng.random() < 0.6:
            tally[disturb_catch_up(job, target, copies_before, rng)] += 1
            tally["of which in a catch-up"] += 1
            faults -= 1
    job.wait_for_steps(protected=True)


def disturb_catch_up(job: Job, server: int, copies_before: int, rng: random.Random) -> str:
    """Kill the new server or a worker, once the copying has begun."""
    job.wait_until(lambda: len(job.copyings()) > copies_before, "a catch-up")
    known = len(losses.read(job.folder))
    time.sleep(rng.uniform(0, 0.1))
    if rng.random() < 0.5:
        print(f"{job.folder.name}: kill server {server} as it catches up", flush=True)
        os.kill(job.copyings()[-1], signal.SIGKILL)
        return "kill server"
    print(f"{job.folder.name}: kill a worker as server {server} catches up", flush=True)
    deliver(job, "kill worker", rng.randrange(2), rng)
    job.wait_for_losses(known + 1)
    return "kill worker"


def check_steps(job: Job, mode: str) -> None:
    """Each attempt must begin where the one before had got to, by the workers' own lists."""
    attempts = []
    for worker in range(2):
        text = job.folder.with_suffix(f".steps-{worker}").read_text()
        steps = [[*map(int, attempt.split())] for attempt in text.split("start")]
        attempts.append([each for each in steps if each])
    for worker, its_attempts in enumerate(attempts):
        for before, after in itertools.pairwise(its_attempts):
            # In sync a step has finished only if the other worker, too, has begun the next.
            others = [each[-1] for each in attempts[1 - worker] if abs(each[-1] - before[-1]) <= 1 and mode == "sync"]
            finished = min([before[-1], *others]) - IN_FLIGHT[mode]
            if after[0] < finished:
                raise SystemExit(f"worker {worker} of {job.folder} went back from step {finished} to {after[0]}")
    if redone := losses.totals(job.folder)["steps_redone"]:
        raise SystemExit(f"{job.folder} says that it trained {redone} steps again")


def check_model(job: Job, mode: str, passes: int) -> None:
    if mode == "sync":
        calm = Job(job.folder.with_name(f"{job.folder.name}-calm"), mode, job.namespaces, pause=0)
        with contextlib.closing(calm):
            calm.finish()
        ours, theirs = (
            {path.name: path.read_bytes() for path in (each.folder / "model").glob("*.safetensors")}
            for each in (job, calm)
        )
        if not ours or ours != theirs:
            raise SystemExit(f"the models of {job.folder} and {calm.folder} differ")
        return
    model = fleet.load(job.folder / "model", chaos_job.Counter()).eval()
    ids, counts = chaos_job.ids().unique(return_counts=True)
    with torch.no_grad():
        rows_are_right = (model.embed(ids) == counts[:, None] * passes).all()
    if not rows_are_right or (model.steps != 2 * STEPS_A_PASS * passes).any():
        raise SystemExit(f"in {job.folder}, some update is missing or has been applied twice")


def trial(
    folder: Path, mode: str, hosts: int, faults: int, rng: random.Random, tally: collections.Counter[str]
) -> None:
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        namespaces = stack.enter_context(two_hosts()) if hosts == 2 else []
        job = Job(folder / f"{mode}-on-{hosts}", mode, namespaces, pause=0.03)
        stack.callback(job.close)
        disturb(job, faults, rng, tally)
        last_pass = job.status()["step"] // STEPS_A_PASS + 1
        (folder / "draft").write_text(str(last_pass))
        (folder / "draft").rename(folder / "last-pass")
        job.finish()
        check_steps(job, mode)
        check_model(job, mode, last_pass + 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--modes", nargs="+", default=["sync", "async", "geo"], choices=["sync", "async", "geo"])
    parser.add_argument("--hosts", nargs="+", type=int, default=[1, 2], choices=[1, 2])
    parser.add_argument(
        "--out", type=Path, help="A new folder for the jobs and their logs. By default, a temporary one."
    )
    options = parser.parse_args()
    out = options.out or Path(tempfile.mkdtemp(prefix="oarlock-chaos-"))
    out.mkdir(exist_ok=True)
    trials = list(itertools.product(options.modes, options.hosts))
    tally: collections.Counter[str] = collections.Counter()
    for number, (mode, hosts) in enumerate(trials):
        share = len(range(number, options.faults, len(trials)))
        trial(out.absolute() / str(number), mode, hosts, share, random.Random(f"{options.seed} {number}"), tally)
    print(
        f"All {len(trials)} jobs in {out} ended rightly, after:",
        *(f"{n:5} {kind}" for kind, n in sorted(tally.items())),
        sep="\n",
    )


if __name__ == "__main__":
    main()
