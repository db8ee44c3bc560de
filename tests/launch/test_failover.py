"""Jobs with `--replicas 2` that lose processes at chosen steps, and at random."""

import sys
from pathlib import Path

import pytest
import resumable
import scenarios
from processes import oarlock, plant, run, stored_bytes, write_script

from oarlock.run.failover import losses

CHAOS = Path(__file__).parents[2] / "tools" / "chaos.py"


@pytest.fixture
def launch(tmp_path):
    scenarios.write_all(tmp_path)

    def launch(folder, *options, kind="sync"):
        layout = ["--workers", 2, "--servers", 2]
        return oarlock("launch", *layout, *options, resumable.__file__, folder, kind, cwd=tmp_path)

    return launch


@pytest.mark.slow
def test_losses_cost_no_finished_step_unless_both_copies_go(tmp_path, launch):
    launch("unbroken")
    plant(tmp_path, "worker-8", "server-13", "noted-17", "begin-18", "first-23", "servers-29", "save-35")
    launch("broken", "--replicas", 2, kind="disk")
    found = [(line["lost"], line["step"], line["steps_redone"]) for line in losses.read(tmp_path / "broken")]
    assert found[0] == ("worker 1", 7, 0)
    assert found[1][::2] == ("server 0", 0)
    assert found[2] == ("worker 1", 17, 0)
    assert found[3] == ("worker 0", 22, 0)
    assert found[-2][:2] == ("the job", 25)
    assert found[-1] == ("worker 0", 35, 0)
    for part in ("model", "checkpoints/step-000000035", "checkpoints/step-000000040"):
        unbroken = stored_bytes(tmp_path / "unbroken" / part)
        assert len(unbroken) >= 3 and stored_bytes(tmp_path / "broken" / part) == unbroken


@pytest.mark.slow
def test_in_geo_mode_a_part_of_a_period_that_was_sent_for_a_checkpoint_counts_once(tmp_path, launch):
    launch("unbroken", kind="geo")
    plant(tmp_path, "unnoted-10")
    launch("broken", "--replicas", 2, kind="geo")
    assert [(line["lost"], line["step"]) for line in losses.read(tmp_path / "broken")] == [("worker 0", 8)]
    unbroken = stored_bytes(tmp_path / "unbroken" / "model")
    assert len(unbroken) >= 2 and stored_bytes(tmp_path / "broken" / "model") == unbroken


@pytest.mark.slow
def test_without_replicas_a_server_that_is_asked_to_stop_has_the_job_checkpoint_first(tmp_path, launch):
    plant(tmp_path, "leave-12")
    said = launch("run").stderr
    step = int(said.partition("resuming run from step ")[2].split()[0])
    assert step >= 12 and "was asked to stop" in said
    assert losses.totals(tmp_path / "run") == {"failovers": 0, "steps_redone": 0}


AROUND_CHECKPOINTS = """
    import os
    import time

    import torch

    from oarlock import fleet

    model = fleet.distributed_model(torch.nn.Linear(1, 1))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    run = fleet.Run("run", model, optimizer)
    print(f"step {run.step} and {(time.monotonic() - run._saved) // 100 * 100:g} s since a checkpoint")
    run._saved -= 200 * (not run.restarts)

    def die(attempt):
        if fleet.worker_index() and run.restarts == attempt:
            os.kill(os.getpid(), 9)

    def hours():
        if "first" not in run.finished_passes and run.restarts < 2:  # Its data is archived once it is done.
            yield "first"
        die(1)
        yield "second"

    for hour in run.passes(hours()):
        for x in run.batches(fleet.distributed_loader(torch.arange(8.0)[:, None], batch_size=2)):
            if run.step == 2:
                die(0)
            model(x).mean().backward()
            optimizer.step()
    assert run.step == 8
"""


@pytest.mark.slow
def test_a_failover_neither_puts_off_a_checkpoint_nor_reopens_a_finished_pass(tmp_path):
    script = write_script(AROUND_CHECKPOINTS, tmp_path)
    said = oarlock("launch", "--workers", 2, "--servers", 2, "--replicas", 2, script, cwd=tmp_path).stdout
    assert said.count("step 2 and 200 s") == said.count("step 4 and 0 s") == 2
    assert losses.totals(tmp_path / "run") == {"failovers": 2, "steps_redone": 0}


RANDOM_BATCHES = """
    import os

    import torch

    from oarlock import fleet
    from oarlock.checkpoint import disk

    torch.manual_seed(0)
    model = fleet.distributed_model(torch.nn.Linear(1, 1, bias=False))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 1.0), model)
    counter = torch.nn.BatchNorm1d(1)
    expected = model.weight.item() - torch.rand(8, generator=torch.Generator().manual_seed(1)).sum().item() * 1.5
    run = fleet.Run("run", model, optimizer, checkpoint_every=4, state={"counter": counter})
    print(f"attempt {run.restarts} begins at step {run.step}")
    if not run.restarts and fleet.is_first_worker():
        disk.write_synced = lambda *_: os.kill(os.getpid(), 9)

    def draw():
        counter.num_batches_tracked += 1
        return torch.rand(1, 1) * (1 + fleet.worker_index())

    torch.manual_seed(1)
    for x in run.batches(draw() for _ in range(8)):
        if run.restarts == 1 and run.step == 6 and fleet.is_first_worker():
            for process in ("server-0", "server-1", "worker-0"):
                os.kill(run._worker.pids[process], 9)
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
    assert abs(model.weight.item() - expected) < 1e-5 and counter.num_batches_tracked == 8
"""


@pytest.mark.slow
def test_a_checkpoint_that_a_failover_cut_short_is_written_again_and_resumes_rightly(tmp_path):
    script = write_script(RANDOM_BATCHES, tmp_path)
    said = oarlock("launch", "--workers", 2, "--servers", 2, "--replicas", 2, script, cwd=tmp_path).stdout
    assert "attempt 1 begins at step 4" in said and "attempt 2 begins at step 4" in said


LOST_BETWEEN_LOOPS = """
    import os
    import time

    import torch

    from oarlock import fleet

    fleet.init(fleet.DistributedStrategy(mode="async"))
    model = fleet.distributed_model(torch.nn.Linear(1, 1))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    run = fleet.Run("run", model, optimizer)
    for number in run.passes(range(2)):
        if number and fleet.worker_index() and not run.restarts:
            time.sleep(1)  # Time enough for the other to train on alone.
            os.kill(os.getpid(), 9)
        for x in run.batches(fleet.distributed_loader(torch.arange(8.0)[:, None], batch_size=2)):
            model(x).mean().backward()
            optimizer.step()
            if fleet.is_first_worker():
                print("trained", run.step, flush=True)
"""


@pytest.mark.slow
def test_in_async_mode_no_step_is_redone_for_a_worker_that_was_lost_between_loops(tmp_path):
    script = write_script(LOST_BETWEEN_LOOPS, tmp_path)
    result = oarlock("launch", "--workers", 2, "--servers", 2, "--replicas", 2, script, cwd=tmp_path)
    assert "resuming run from step 4" in result.stderr
    assert [line.split()[-1] for line in result.stdout.splitlines() if "trained" in line] == [*"01234567"]


LOST_AFTER_A_RESUME = """
    import os
    import sys
    import time

    import torch

    from oarlock import fleet

    fleet.init(fleet.DistributedStrategy(mode="async"))
    model = fleet.distributed_model(torch.nn.Linear(1, 1))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    run = fleet.Run("run", model, optimizer, checkpoint_every=4)
    data = fleet.distributed_loader(torch.arange(16.0)[:, None], batch_size=2)
    for x in run.batches(data if sys.argv[1] == "ours" else (x for x in data)):
        if run.step == 4 and not run.restarts:
            sys.exit(1)
        if fleet.worker_index() and run.restarts == 1 and not os.path.exists("died"):
            open("died", "w").close()
            time.sleep(1)  # Time enough for the other to train on alone.
            os.kill(os.getpid(), 9)
        model(x).mean().backward()
        optimizer.step()
        if fleet.is_first_worker():
            print("trained", run.step, flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("data", ["ours", "wrapped"])
def test_in_async_mode_no_step_is_redone_for_a_worker_that_was_lost_just_after_a_resume(tmp_path, data):
    command = ["launch", "--workers", 2, "--servers", 2, "--replicas", 2, write_script(LOST_AFTER_A_RESUME, tmp_path)]
    said = oarlock(*command, data, cwd=tmp_path, check=False).stdout + oarlock(*command, data, cwd=tmp_path).stdout
    assert (tmp_path / "died").exists()
    assert [line.split()[-1] for line in said.splitlines() if "trained" in line] == [*"01234567"]


READS_BETWEEN_LOOPS = """
    import sys

    import torch

    from oarlock import fleet

    torch.manual_seed(0)
    model = fleet.distributed_model(torch.nn.Linear(1, 1))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.001), model)
    run = fleet.Run(sys.argv[1], model, optimizer, checkpoint_every=2)
    data = fleet.distributed_loader(torch.arange(16.0)[:, None], batch_size=4, shuffle=True)
    for epoch in range(2):
        for x in run.batches(data):
            if run.step == 6 and sys.argv[1] == "broken" and not run.restarts:
                sys.exit(1)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        for x in data:  # This moves the shuffle on, and does so again on the way back to the checkpoint.
            model(x)
    fleet.save(f"{sys.argv[1]}/model", model)
"""


@pytest.mark.slow
def test_a_resume_with_replicas_goes_on_in_the_checkpoints_shuffle(tmp_path):
    command = ["launch", "--workers", 2, "--servers", 2, "--replicas", 2, write_script(READS_BETWEEN_LOOPS, tmp_path)]
    assert oarlock(*command, "broken", cwd=tmp_path, check=False).returncode == 1
    assert "from step 6" in oarlock(*command, "broken", cwd=tmp_path).stderr
    oarlock(*command, "unbroken", cwd=tmp_path)
    unbroken = stored_bytes(tmp_path / "unbroken" / "model")
    assert unbroken and stored_bytes(tmp_path / "broken" / "model") == unbroken


TWO_RUNS = """
    import torch

    from oarlock import fleet

    for folder in ("first", "second"):
        model = fleet.distributed_model(torch.nn.Linear(1, 1))
        optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        run = fleet.Run(folder, model, optimizer)
        for x in run.batches(fleet.distributed_loader(torch.arange(8.0)[:, None], batch_size=2)):
            model(x).mean().backward()
            optimizer.step()
        assert run.step == 4
"""


@pytest.mark.slow
def test_a_run_does_not_take_an_earlier_runs_notes_for_lost_steps(tmp_path):
    oarlock("launch", "--workers", 2, "--servers", 2, "--replicas", 2, write_script(TWO_RUNS, tmp_path), cwd=tmp_path)
    assert (tmp_path / "second" / "checkpoints").exists() and not losses.read(tmp_path / "second")


def test_replicas_need_two_servers(tmp_path):
    result = oarlock("launch", "--servers", 1, "--replicas", 2, resumable.__file__, cwd=tmp_path, check=False)
    assert result.returncode and "add --servers 2" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "seed"), [("sync", 1), ("async", 2), ("geo", 3)])
def test_a_short_round_of_chaos(tmp_path, mode, seed):
    options = ["--faults", 4, "--seed", seed, "--modes", mode, "--hosts", 1, "--out", tmp_path]
    assert "ended rightly" in run([sys.executable, CHAOS, *options]).stdout
