"""Jobs under a real Slurm, whose two nodes are network namespaces."""

import contextlib
import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import resumable
import scenarios
from clusters.network import daemon
from processes import OARLOCK, plant, run, stored_bytes, wait_for

CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket=/run/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
SchedulerParameters=requeue_delay=0,sched_interval=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
SIZE = [sys.executable, "-c", "from oarlock import fleet; fleet.init(); print('workers:', fleet.worker_num())"]
TRAIN = shlex.join([sys.executable, resumable.__file__, "run"])


@pytest.fixture(scope="module", autouse=True)
def slurm(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "key").write_bytes(os.urandom(128))
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))
        nodes = [network.add_host(f"node{number}") for number in (1, 2)]
        network.publish({node.name: node.address for node in nodes})
        munge = ["munged", "--foreground", "--force", "--socket=/run/munge.socket", f"--key-file={folder}/key"]
        munge += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("pid", "seed")]
        stack.enter_context(daemon(munge, folder / "munge.log"))
        wait_for(Path("/run/munge.socket").exists, "munged")
        stack.enter_context(daemon(["slurmctld", "-D"], folder / "head.log"))
        for node in nodes:
            stack.callback(node.remove)
            stack.enter_context(daemon(node.command("slurmd", "-D"), folder / f"{node.name}.log"))
        wait_for(lambda: run(["sinfo", "-ho", "%D %t"], check=False).stdout == "2 idle\n", "the nodes", 60)
        yield


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenarios.write_all(tmp_path)
    yield
    run(["scancel", "--me"])


def submit(line, *options):
    Path("job.sh").write_text(f"#!/bin/sh\n{line}\n")
    return run(["sbatch", "--parsable", "--output=log", "--open-mode=append", *options, "job.sh"]).stdout.strip()


def state_of(job):
    return re.search(r"JobState=(\w+)", run(["scontrol", "show", "job", job]).stdout)[1]


def end_of(job):
    wait_for(lambda: state_of(job) not in ("PENDING", "RUNNING", "COMPLETING"), "the job's end")
    return state_of(job)


def log():
    return Path("log").read_text()


def reach(job, step):
    wait_for(lambda: Path(f"paused-{step}").exists() or state_of(job) == "FAILED", f"step {step}")
    assert state_of(job) == "RUNNING", log()


def test_srun_makes_one_job_of_its_tasks(clicks):
    run(["srun", "--nodes=2", "--ntasks=3", *OARLOCK, "train", clicks.job, "--out=run"], env={"OARLOCK_TOKEN": "test"})
    assert sorted(json.loads(Path("run/status.json").read_text())["pids"]) == ["worker-0", "worker-1", "worker-2"]
    assert json.loads(Path("run/metrics.json").read_text())["test"]["auc"] > 0.7


def test_a_batch_script_and_the_shell_of_salloc_are_no_tasks():
    job = submit(f"export MASTER_ADDR=node1\n{shlex.join(SIZE)}\nsrun {shlex.join(SIZE)}", "--nodes=2", "--ntasks=2")
    assert end_of(job) == "COMPLETED", log()
    assert re.findall(r"workers: (\d)", log()) == ["1", "2", "2"]
    # What salloc runs when it is given no command, and Slurm's `use_interactive_step` is set.
    shell = ["srun", "--interactive", "--preserve-env", "sh", "-c", 'echo $SLURM_STEP_ID; "$@"', "sh", *SIZE]
    step, size = run(["salloc", "--ntasks=2", *shell]).stdout.splitlines()
    assert step in ("4294967290", "-6") and size == "workers: 1"


@pytest.mark.parametrize("how", ["srun", "exec", "srun-launch"])
def test_scancel_leaves_a_checkpoint_in_time_and_the_next_job_goes_on(how, unbroken):
    launch = shlex.join([*OARLOCK, "launch"])
    script = shlex.join([resumable.__file__, "run"])
    place = "--nnodes 2 --node-rank $SLURM_NODEID --master node1:7000"
    line = {
        "srun": f"srun {TRAIN}",
        "exec": f"OARLOCK_SHARED_MEMORY=0 exec {launch} --workers 2 {script}",
        "srun-launch": "srun sh -c " + shlex.quote(f"exec {launch} {place} {script}"),
    }[how]
    line = f"export OARLOCK_TOKEN=test\n{line}"
    plant(Path(), "hold-13")
    job = submit(line, "--nodes=2", "--ntasks=2")
    reach(job, 13)
    run(["scancel", job])
    assert end_of(job) == "CANCELLED"
    step = re.search(r"stopped at step (\d+) with a checkpoint", log())
    assert step and 13 <= int(step[1]) < 40, log()
    assert end_of(submit(line, "--nodes=2", "--ntasks=2")) == "COMPLETED", log()
    assert f"resuming run from step {step[1]}" in log()
    assert stored_bytes(Path("run/model")) == unbroken


def test_a_requeued_job_goes_on_by_itself(unbroken):
    plant(Path(), "hold-13")
    job = submit(f"OARLOCK_TOKEN=test srun {TRAIN}", "--nodes=2", "--ntasks=2", "--requeue")
    reach(job, 13)
    run(["scontrol", "requeue", job])
    wait_for(lambda: state_of(job) == "PENDING", "the requeue")
    run(["scontrol", "update", f"job={job}", "StartTime=now"])  # Slurm would wait for two minutes.
    assert end_of(job) == "COMPLETED", log()
    step = re.search(r"stopped at step (\d+) with a checkpoint", log())
    assert step and f"resuming run from step {step[1]}" in log(), log()
    assert stored_bytes(Path("run/model")) == unbroken
