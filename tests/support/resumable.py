"""A training script with every kind of state, and faults planted at chosen steps.

    resumable.py FOLDER [sync|disk|plain|async|geo]

An empty file `faults/KIND-STEP` plants a fault, which happens once. "plain" is sync without randomness,
and "disk" is sync with most rows on disk.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import async_scenarios
import numpy as np
import scenarios
import torch
from processes import wait_for

import oarlock
from oarlock import fleet
from oarlock.checkpoint import disk
from oarlock.parallel.job import roles
from oarlock.run.failover.snapshots import Failover


def planted(kind, step, worker=0):
    fault = Path("faults", f"{kind}-{step}")
    if found := fleet.worker_index() == worker and fault.exists():
        fault.unlink()
    return found


def suffer(run):
    """Called between backward and the optimizer's step."""
    step = run.step + 1
    if planted("worker", step, fleet.worker_num() - 1):
        os.kill(os.getpid(), signal.SIGKILL)
    if planted("server", step):
        os.kill(roles.worker().pids["server-0"], signal.SIGKILL)
    if planted("first", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if planted("servers", step):
        for name in ("server-0", "server-1"):
            os.kill(roles.worker().pids[name], signal.SIGKILL)
    if planted("leave", step):
        os.kill(roles.worker().pids["server-0"], signal.SIGTERM)
        wait_for(lambda: run._stop.signal, "the server to say that it is leaving")
    if planted("job", step):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(100)
    if planted("term", step):
        os.kill(os.getppid(), signal.SIGTERM)
        wait_for(lambda: run._stop.signal, "the launcher to pass the signal on")
    if planted("hold", step):
        Path(f"paused-{step}").touch()
        wait_for(lambda: run._stop.signal, "a signal from the scheduler")
    pause_if_planted("pause", step)


def pause_if_planted(kind, step):
    if planted(kind, step):
        Path(f"paused-{step}").touch()
        wait_for(Path(f"go-{step}").exists, "the test")


def main(folder, kind="sync"):
    counting, noisy = kind in ("async", "geo"), kind in ("sync", "disk")
    fleet.init(fleet.DistributedStrategy(mode=kind if counting else "sync", k_steps=3))
    if counting:
        model, optimizer = scenarios.wrap(async_scenarios.Counter, lambda parameters: torch.optim.SGD(parameters, 1.0))
    else:
        model, optimizer = scenarios.wrap(lambda: scenarios.EveryOption(500 if kind == "disk" else None))
    random.seed(0)
    np.random.seed(0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 1.0 if counting else 0.9)
    data = oarlock.InMemoryDataset("short", scenarios.SCHEMA, format="multislot", batch_size=32, shuffle=True)
    run = fleet.Run(folder, model, optimizer, checkpoint_every=5, state={"scheduler": scheduler}, keep=20)

    write_synced = disk.write_synced

    def write_or_die(path, data):
        if path.name.startswith("table1") and planted("save", run.step):
            os.kill(os.getpid(), signal.SIGKILL)
        write_synced(path, data)

    disk.write_synced = write_or_die
    leave_note = Failover._leave_note

    def lose_worker_around_note(failover, *arguments):
        if planted("unnoted", run.step):
            failover._client.confirm()
            os.kill(os.getpid(), signal.SIGKILL)
        leave_note(failover, *arguments)
        if planted("noted", run.step):
            wait_for(Path(f"began-{run.step + 1}").exists, "the other worker to finish the step")
            os.kill(roles.worker().pids["worker-1"], signal.SIGKILL)
            wait_for(lambda: failover._replication._has_handed_over, "the handover to begin")
            time.sleep(0.5)  # A handover that did not wait for the snapshot would be over by now.

    Failover._leave_note = lose_worker_around_note
    for _ in run.passes(range(2)):
        if not counting:
            model.wide.shrink(decay=0.5)
        for batch in run.batches(data):
            pause_if_planted("rest", run.step + 1)
            if planted("begin", run.step + 1, worker=1):
                Path(f"began-{run.step + 1}").touch()
            if counting:
                loss = model(batch.sparse)
            else:
                logits = torch.nn.functional.dropout(model(batch), 0.2 * noisy)
                loss = scenarios.log_loss(logits, batch.label) * (1 + noisy * (random.random() + np.random.rand()))
            optimizer.zero_grad()
            loss.backward()
            suffer(run)
            optimizer.step()
            scheduler.step()
    assert run.rows == 2 * 609
    fleet.save(Path(folder, "model"), model)


if __name__ == "__main__":
    main(*sys.argv[1:])
