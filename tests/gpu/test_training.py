"""Models on a GPU, in one worker and in two."""

import os
import sys

import every_model
import gpu_scenarios
import pytest
import scenarios
import torch
from jobs.clicks import predict
from jobs.kills import Killed, kill_after
from jobs.shop import write_log
from processes import OARLOCK, finish, free_port, oarlock, run_workers, started, stored_bytes, write_script

from oarlock import Predictor
from oarlock.jobs import jobfile, training

pytestmark = pytest.mark.gpu

SCENARIOS = [
    "sync",
    "exact_strategies",
    "lossy_strategies",
    "recomputation_replays_dropout",
    "models_move_between_devices",
    "runs_resume",
    "a_nan_is_named_and_changes_nothing",
    "collectives_and_metrics",
]
# NCCL refuses two workers on one GPU of one host. Told that they are on two hosts, it joins them over loopback.
AS_TWO_HOSTS = """
import os
from oarlock import fleet
os.environ |= {"NCCL_HOSTID": f"host-{fleet.worker_index()}", "NCCL_IB_DISABLE": "1"}
"""
ONE_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    scenarios.write_all(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def launch(folder, names, workers, servers):
    script = f"{AS_TWO_HOSTS}import runpy\nrunpy.run_module('gpu_scenarios', run_name='__main__')"
    result = run_workers(script, folder, workers, servers, args=names)
    assert result.stdout.count("checked") == workers and "Warning" not in result.stderr, result.stderr


@pytest.mark.parametrize("name", SCENARIOS)
def test_one_process(folder, lone_worker, name):
    getattr(gpu_scenarios, name)()


def test_a_job_uses_the_gpu_repeats_and_agrees_with_the_cpu(clicks, tmp_path):
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    first, again = (clicks.train(tmp_path / name, "train.epochs=1")["test"] for name in ("first", "again"))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
    assert first == again
    assert stored_bytes(tmp_path / "first/model") == stored_bytes(tmp_path / "again/model")
    on_cpu = clicks.train(tmp_path / "cpu", "train.epochs=1", "train.device=cpu")["test"]
    assert first["logloss"] == pytest.approx(on_cpu["logloss"], abs=1e-3)


def assert_resumes_to_the_same_bits(job, folder, monkeypatch):
    training.train(job, folder / "whole")
    kill_after(monkeypatch, 8)
    with pytest.raises(Killed):
        training.train(job, folder / "cut")
    training.train(job, folder / "cut")
    assert stored_bytes(folder / "cut/model") == stored_bytes(folder / "whole/model")


def test_a_job_that_replays_a_graph_resumes_to_the_same_bits(clicks, tmp_path, monkeypatch, lone_worker):
    job = jobfile.read(clicks.job, ["train.epochs=1", "train.checkpoint_every=3"])
    assert_resumes_to_the_same_bits(job, tmp_path, monkeypatch)


@pytest.mark.parametrize(("case", "name"), [*((name, name) for name in every_model.CASES), ("mmoe", "deepfm")])
def test_each_kind_of_model_resumes_to_the_same_bits(tmp_path, monkeypatch, lone_worker, case, name):
    job = every_model.job(write_log(tmp_path, rows=501), case, f"model.name={name}", "train.checkpoint_every=2")
    assert_resumes_to_the_same_bits(job, tmp_path, monkeypatch)


def test_scoring_on_the_gpu_agrees_with_the_cpu(clicks, tmp_path):
    clicks.train(tmp_path, "train.epochs=1")
    expected = pytest.approx(Predictor(tmp_path, device="cpu").predict(clicks.test), abs=1e-5)
    assert Predictor(tmp_path, device="cuda").predict(clicks.test) == expected
    for workers in (1, 2):
        lines = predict(tmp_path, clicks.folder / "test.csv", device="cuda", workers=workers)
        assert [float(score) for (score,) in lines] == expected


def test_one_process_that_is_killed_ends_as_an_unbroken_one(folder):
    launch(folder, ["a_kill_changes_nothing"], 1, 0)


def test_one_worker_with_a_server(folder):
    launch(folder, ["sync", "asynchronous", "runs_resume"], 1, 1)


@pytest.mark.parametrize("name", [*SCENARIOS, "a_kill_changes_nothing"])
def test_two_workers_over_nccl(folder, name):
    launch(folder, [name], 2, int(name == "sync"))


def test_workers_with_models_on_the_cpu_put_no_tensor_or_timer_on_the_gpu(folder):
    launch(folder, ["the_cpu_leaves_the_gpu_alone"], 2, 0)


def test_two_workers_on_one_gpu_are_told_so(tmp_path):
    script = "import torch\nfrom oarlock import fleet\nfleet.init()\n"
    script += "fleet.distributed_model(torch.nn.Linear(2, 1).cuda())"
    result = run_workers(script, tmp_path, 2, env=ONE_GPU, check=False)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "Start at most one worker for each GPU" in line


@pytest.mark.parametrize("before", [0, 1], ids=["while connecting", "once connected"])
@pytest.mark.parametrize(("fault", "blame"), [("time.sleep(200)", "has not got there"), ("os._exit(9)", "has died")])
def test_a_worker_that_does_not_come_to_nccl_is_named_and_the_other_ends(tmp_path, before, fault, blame):
    """Started by hand, so that no launcher ends the worker that waits."""
    script = f"""{AS_TWO_HOSTS}import time, torch
from oarlock.transport import deadlines
from oarlock.runtime import comm
fleet.init()
for _ in range({before}):
    comm.all_reduce(torch.ones(3, device="cuda"))
fleet.barrier_worker()
if not fleet.is_first_worker():
    {fault}
deadlines.set_timeout(5)
comm.all_reduce(torch.ones(3, device="cuda"))
"""
    command = [sys.executable, write_script(script, tmp_path)]
    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with started(command, env=common | {"RANK": 1}), started(command, env=common | {"RANK": 0}) as first:
        first.wait(90)
        result = finish(first, check=False)
    assert result.returncode == 1 and "PeerError: " in result.stderr and blame in result.stderr, result.stderr


def test_the_doctor_names_the_gpu_and_says_that_nccl_needs_two():
    result = oarlock("doctor", env=ONE_GPU)
    assert "GPUs: " in result.stdout and "NCCL 2." in result.stdout and "workers works on cpu\n" in result.stdout
    assert "NCCL was not tried" in result.stdout and "terminate" not in result.stderr


def test_the_doctor_tries_nccl_between_hosts():
    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NCCL_IB_DISABLE": 1}
    first, second = (common | {"RANK": index, "NCCL_HOSTID": f"host-{index}"} for index in range(2))
    with started([*OARLOCK, "doctor"], env=second):
        assert "works on cpu and cuda" in oarlock("doctor", env=first).stdout
