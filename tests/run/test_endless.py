import contextlib
import itertools
import json
import shutil
import signal
import sys
import time
from pathlib import Path

import production_scenarios as scenarios
import pytest
import torch
from processes import finish, free_port, started, wait_for, write_script

import oarlock
from oarlock import ConfigError, fleet
from oarlock.run import watch
from oarlock.runtime import comm


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, lone_worker):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).glob("*/*")}


# examples/endless.py, with each worker on its own copy of the logs, as on two hosts.
WORKER = """
    import os, signal, sys, oarlock, production_scenarios
    from oarlock import fleet
    index, master, folder, fatal_shrink = sys.argv[1:]
    fleet.init(cluster=fleet.Cluster(workers=2, index=int(index), master=master))
    run, shrink = os.path.abspath(folder), oarlock.SparseEmbedding.shrink

    def shrink_and_suffer(*args, **kwargs):
        shrink(*args, **kwargs)
        exported = len(os.listdir(f"{run}/exports")) if os.path.exists(f"{run}/exports") else 0
        os.environ["OARLOCK_TIMEOUT"] = "4" if (folder, exported) == ("unbroken", 3) else "120"
        if index == "1" and str(exported) == fatal_shrink:
            os.kill(os.getpid(), signal.SIGKILL)

    oarlock.SparseEmbedding.shrink = shrink_and_suffer
    os.chdir(f"host-{index}")
    production_scenarios.example("endless").main("logs/*", run)
"""


@contextlib.contextmanager
def two_workers(folder, fatal_shrink=None):
    script, master = write_script(WORKER, "."), f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(started([sys.executable, script, k, master, folder, fatal_shrink])) for k in (0, 1)]


def wait_for_passes(workers, folder, count):
    def there():
        assert [worker.poll() for worker in workers] == [None, None], [
            worker.stderr.read(3000) for worker in workers if worker.poll()
        ]
        return Path(folder, f"checkpoints/step-{3 * count:09}").exists()

    wait_for(there, f"{count} passes")


@pytest.mark.slow
def test_six_hours_killed_between_a_shrink_and_its_export_end_as_an_unbroken_run_does():
    for host, number in itertools.product((0, 1), range(4)):
        scenarios.write_hour(f"host-{host}/logs", number)
    with two_workers("unbroken") as workers:
        wait_for_passes(workers, "unbroken", 4)
        for host in (0, 1):
            time.sleep(8 * host)  # Twice the deadline, during which worker 0 has its data and waits for worker 1.
            for number in (4, 5):
                scenarios.write_hour(f"host-{host}/logs", number)
        wait_for_passes(workers, "unbroken", 6)
        workers[1].send_signal(signal.SIGTERM)
        assert [finish(worker, check=False).returncode for worker in workers] == [143, 143]

    with two_workers("broken", fatal_shrink=3) as workers:
        assert "worker 1" in finish(workers[0], check=False).stderr
    assert sorted(path.name for path in Path("broken/exports").iterdir()) == ["000000", "000001", "000002"]
    for host in (0, 1):
        shutil.rmtree(f"host-{host}/logs/0{host}")
        Path(f"host-{host}/logs/0{1 - host}/part.csv").unlink()
        Path(f"host-{host}/logs/02/part.csv").write_text("no longer readable")
    with two_workers("broken") as workers:
        wait_for_passes(workers, "broken", 6)
        wait_for(lambda: "waiting for more of logs/*" in Path("broken/logs/run.log").read_text(), "the wait for data")
        workers[1].kill()
        assert "has died" in finish(workers[0], check=False).stderr

    assert contents("broken/exports") == contents("unbroken/exports")
    last = json.loads(Path("broken/exports/000005/manifest.json").read_text())
    assert last["kind"] == "delta" and last["tables"]["embed"]["changed"] > 0 < last["tables"]["embed"]["removed"]
    net = scenarios.example("endless").Net
    states = (fleet.load(f"{run}/checkpoints/step-000000018", net()).state_dict() for run in ("broken", "unbroken"))
    torch.testing.assert_close(*states, rtol=0, atol=0)


class Crash(Exception):
    pass


def attempt(folder, crash_at=None, noise=0):
    """Exports before the passes, before a loop and after it. `noise` stands for the async modes' luck."""
    ticks = itertools.count(1)

    def tick():
        if next(ticks) == crash_at:
            raise Crash

    def export(name, parent):
        embed.shrink(decay=0.5, min_score=0.02)
        tick()
        fleet.save(f"{folder}/exports/{name}", embed, parent=parent and f"{folder}/exports/{parent}")
        tick()

    embed = oarlock.SparseEmbedding(2)
    optimizer = fleet.distributed_optimizer(None, embed)
    with contextlib.closing(fleet.Run(folder, embed, optimizer, checkpoint_every=2)) as run:
        export("start", None)
        for name in run.passes("abc"):
            export(f"{name}-before", ["start", *run.finished_passes][-1])
            for ids in run.batches(torch.arange(12).view(3, 4) + 5 * ord(name)):
                optimizer.zero_grad()
                (embed(ids) - noise).square().sum().backward()
                optimizer.step()
                tick()
            export(name, f"{name}-before")
        export("end", "c")
    return next(ticks)


def test_a_crash_anywhere_leaves_the_exports_of_an_unbroken_run():
    for crash_at in range(1, attempt("unbroken")):
        with pytest.raises(Crash):
            attempt(f"run-{crash_at}", crash_at)
        attempt(f"run-{crash_at}")
        assert contents(f"run-{crash_at}/exports") == contents("unbroken/exports"), crash_at


def test_without_lockstep_an_export_that_servers_may_have_taken_is_never_changed(monkeypatch):
    monkeypatch.setattr(comm, "lockstep", lambda: False)
    with pytest.raises(Crash):
        attempt("run", crash_at=9)
    published = contents("run/exports")
    assert "a/manifest.json" in published
    attempt("run", noise=1)
    assert published.items() < contents("run/exports").items()


def complete(*names):
    for name in names:
        Path("logs", name).mkdir(parents=True, exist_ok=True)
        Path("logs", name, "part").touch()
        Path("logs", name, "_SUCCESS").touch()


@pytest.mark.parametrize("meanwhile", ["an old folder is emptied", "a folder comes late"])
@pytest.mark.parametrize("respelled", ["logs/*", "{here}/logs/*", "logs/../link/[0-9]/"])
def test_a_restart_goes_on_with_the_unfinished_folder(monkeypatch, meanwhile, respelled):
    def train(crash_in=None):
        pattern = "logs/*" if crash_in else respelled.format(here=Path.cwd())
        embed = oarlock.SparseEmbedding(2)
        optimizer = fleet.distributed_optimizer(None, embed)
        with contextlib.closing(fleet.Run("run", embed, optimizer, checkpoint_every=1)) as run:
            for hour in run.passes(itertools.takewhile(lambda path: path.name != "9", fleet.watch(pattern))):
                for index in run.batches(range(2)):
                    if (hour.name, index) == (crash_in, 1):
                        raise Crash
            return [Path(name).name for name in run.finished_passes], run.step

    monkeypatch.setattr(watch.time, "sleep", lambda _: pytest.fail("it waits"))
    complete("1", "3", "4", "9")
    Path("link").symlink_to("logs")
    with pytest.raises(Crash):
        train(crash_in="3")
    if meanwhile == "a folder comes late":
        complete("2")
        assert train() == (["1", "3", "2", "4"], 8)
    else:
        shutil.rmtree("logs/1")
        Path("logs/1").mkdir()
        assert train() == (["1", "3", "4"], 6)


def test_watch_takes_complete_folders_in_order_and_late_ones_late(monkeypatch):
    complete("d1/02", "d1/04", "d2/00", "d2/_temporary", "d2/.hidden", "_staging/00")
    Path("logs/d1/04/part").unlink()
    Path("logs/d1/03").mkdir()
    Path("logs/d1/00.txt").touch()
    events = [lambda: None, lambda: complete("d1/03"), lambda: complete("d2/01", "d1/01")]
    monkeypatch.setattr(watch.time, "sleep", lambda _: events.pop(0)())
    seen = [(str(path), len(events)) for path in itertools.islice(fleet.watch("logs/*/*"), 5)]
    assert seen == [("logs/d1/02", 3), ("logs/d1/03", 1), ("logs/d2/00", 1), ("logs/d1/01", 0), ("logs/d2/01", 0)]
    assert next(fleet.watch("logs/d1/*.txt", marker=None)) == Path("logs/d1/00.txt")
    for pattern, advice in (("logs", r"such as logs/\*"), ("s3://logs/*", "your own generator")):
        with pytest.raises(ConfigError, match=advice):
            fleet.watch(pattern)
