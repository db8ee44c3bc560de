"""Resuming, in one process, where a crash is an exception and so can be tried at every step."""

import contextlib
import errno
import fcntl
import functools
import gc
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import scenarios
import torch
import xxhash
from processes import run as run_process
from processes import run_workers, started, wait_for, write_script
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

import oarlock
from oarlock import ConfigError, PeerError, StoreError, fleet, launch
from oarlock.checkpoint import disk
from oarlock.run import folder as folder_module
from oarlock.run import loop as run_module
from oarlock.run.changes import file_changes
from oarlock.run.checkpoints import Checkpoints


class Crash(Exception):
    pass


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, lone_worker):
    monkeypatch.chdir(tmp_path)
    scenarios.write("data", 36)


class Script:
    """One attempt. It crashes at the `crash_at`th call of `tick`."""

    def __init__(self, folder="run", crash_at=None, batch_size=8, table=None, **options):
        self.model, self.optimizer = scenarios.wrap(lambda: scenarios.Net(**table or {}))
        random.seed(0)
        np.random.seed(0)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.data = oarlock.QueueDataset("data", scenarios.SCHEMA, batch_size=batch_size, shuffle_buffer=16)
        options = {"checkpoint_every": 2, "state": {"scheduler": self.scheduler}} | options
        self.run = fleet.Run(folder, self.model, self.optimizer, **options)
        self.ticks, self.crash_at = 0, crash_at

    def tick(self):
        self.ticks += 1
        if self.ticks == self.crash_at:
            raise Crash

    def train(self, data=None, accumulate=1):
        for batch in self.run.batches(data or self.data):
            self.tick()
            scenarios.log_loss(torch.nn.functional.dropout(self.model(batch), 0.3), batch.label).backward()
            if (self.run.step + 1) % accumulate == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()

    def meddle(self):
        """Something that must happen exactly once, however often it is replayed."""
        self.scheduler.step()
        self.model.embed.shrink(decay=0.9)
        torch.rand(1)
        self.tick()

    def result(self):
        self.run.close()
        return [self.model.state_dict(), self.scheduler.get_last_lr(), self.run.step, self.run.rows, torch.rand(1)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run.close()


def passes(script):
    for _ in script.run.passes(["a", "b", "a"]):
        script.meddle()
        script.train()
        script.meddle()


def two_loops_in_a_pass(script):
    for _ in script.run.passes(range(2)):
        script.train()
        script.meddle()
        script.train(list(itertools.islice(script.data, 3)))


def no_passes(script):
    for _ in range(3):
        script.train()
        script.meddle()


def two_phases_with_accumulation(script):
    for _ in script.run.passes(range(1)):
        script.train()
    script.meddle()
    for _ in script.run.passes(range(2)):
        script.train(accumulate=5)


def early_stop_then_another_phase(script):
    for name in script.run.passes(range(5)):
        script.train()
        if name == 1:
            break
    script.meddle()
    for _ in script.run.passes(["fine", "finer"]):
        script.train()


def accumulation_across_passes(script):
    for _ in script.run.passes(range(3)):
        script.train(accumulate=3)


def wrapped_datasets(script):
    batches = list(script.data)
    sampler = oarlock.DistributedBatchSampler(batches, 1, shuffle=True)
    for _ in script.run.passes(range(2)):
        script.train(batch for batch in script.data)
        script.train(batches[index] for (index,) in sampler)


def shuffled_by_the_script(script):
    batches = list(script.data)
    for _ in script.run.passes(range(2)):
        script.train([batches[index] for index in np.random.permutation(len(batches))])
        script.train(random.sample(batches, 3))
        script.train(DataLoader(batches[:3], batch_size=None, shuffle=True))


LOOPS = [passes, two_loops_in_a_pass, no_passes, two_phases_with_accumulation]
LOOPS += [early_stop_then_another_phase, accumulation_across_passes, wrapped_datasets, shuffled_by_the_script]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("loop", LOOPS)
def test_a_crash_anywhere_ends_where_an_unbroken_run_ends(loop):
    with Script("unbroken") as unbroken:
        loop(unbroken)
        expected = unbroken.result()
    for crash_at in range(1, unbroken.ticks + 1):
        with Script(f"run-{crash_at}", crash_at) as script, pytest.raises(Crash):
            loop(script)
        with Script(f"run-{crash_at}") as script:
            loop(script)
            assert script.run.restarts == 1
            torch.testing.assert_close(script.result(), expected, rtol=0, atol=0, msg=f"at {crash_at}: {{}}".format)
    assert script.ticks < unbroken.ticks / 2


def test_an_order_that_cannot_be_drawn_again_is_refused(monkeypatch):
    def attempt(order, crash_at=None):
        with Script(crash_at=crash_at) as script:
            script.train(list(script.data)[::order])
            return script.run.step

    with pytest.raises(Crash):
        attempt(1, crash_at=4)
    with pytest.raises(ConfigError, match="begins with other rows"):
        attempt(-1)
    monkeypatch.setenv("OARLOCK_ACCEPT_CHANGED_DATA", "1")
    assert attempt(-1) == 5


def test_a_loader_with_a_generator_of_its_own_goes_on_in_the_same_order():
    def attempt(folder, crash_at=None):
        loader = DataLoader(range(8), shuffle=True, generator=torch.Generator().manual_seed(1))
        with Script(folder, crash_at, checkpoint_every=1) as script:
            for _ in script.run.passes(range(3)):
                for row in script.run.batches(loader):
                    script.tick()
                    yield row.item()

    with pytest.raises(Crash):
        list(attempt("run", crash_at=12))
    assert list(attempt("run")) == list(attempt("unbroken"))[11:]


def warm_up_then_cosine(optimizer):
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=3), schedulers.CosineAnnealingLR(optimizer, 9)]
    return schedulers.SequentialLR(optimizer, parts, [3])


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: schedulers.StepLR(optimizer, 3),
        lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
        lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, patience=2),
        warm_up_then_cosine,
    ],
)
@pytest.mark.parametrize("on_wrapper", [True, False])
def test_a_scheduler_that_the_run_was_not_given_goes_on_as_in_plain_torch(make, on_wrapper):
    def rates(optimizer, scheduled, steps):
        scheduler = make(scheduled)
        for _ in steps:
            optimizer.step()
            scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))
            yield optimizer.param_groups[0]["lr"]

    def attempt(steps):
        model = torch.nn.Linear(1, 1)
        inner = torch.optim.SGD(model.parameters(), 1.0)
        optimizer = fleet.distributed_optimizer(inner, model)
        with contextlib.closing(fleet.Run("run", model, optimizer, checkpoint_every=4)) as run:
            scheduled = optimizer if on_wrapper else inner
            return list(itertools.islice(rates(optimizer, scheduled, run.batches(range(10))), steps))

    plain = torch.optim.SGD([torch.zeros(1)], 1.0)
    expected = list(rates(plain, plain, range(10)))
    attempt(6)
    assert attempt(10) == expected[4:]


def test_a_warm_start_takes_the_optimizers_state_and_keeps_its_own_settings():
    def job(**settings):
        model = torch.nn.Linear(1, 1, bias=False)
        optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), momentum=0.5, **settings), model)
        return model, optimizer, Checkpoints(Path("run"), model, optimizer, state={}, job={}, keep=1)

    def step(model, optimizer):
        model.weight.grad = torch.ones(1, 1)
        optimizer.step()

    model, optimizer, checkpoints = job(lr=1.0)
    torch.nn.init.constant_(model.weight, 5.0)
    step(model, optimizer)
    checkpoints.write(Path("state"), {})

    model, optimizer, checkpoints = job(lr=0.5, weight_decay=0.25)
    checkpoints.start_from(Path("state"))
    step(model, optimizer)
    assert model.weight.item() == 4 - 0.5 * (0.5 + 1 + 0.25 * 4)


def crashed(**options):
    """A run of one pass of five steps, with checkpoints at steps 2 and 4."""
    with Script(crash_at=5, **options) as script, pytest.raises(Crash):
        script.train()


def names():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


def test_finished_passes_are_skipped_even_if_no_longer_listed():
    with Script(keep=2) as script:
        for name in script.run.passes(itertools.count()):
            if name == 3:
                break
            script.train()
    assert names() == ["step-000000014", "step-000000015"]
    with Script() as script:
        assert list(script.run.passes(range(2, 5))) == [3, 4]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?")])
def test_a_damaged_file_is_named_and_the_checkpoint_before_is_used(damage, caplog):
    crashed()
    shutil.copytree("run", "whole")
    for name in sorted(path.name for path in Path("whole/checkpoints/step-000000004").iterdir()):
        shutil.rmtree("run")
        shutil.copytree("whole", "run")
        damage(Path("run/checkpoints/step-000000004", name))
        with Script() as script:
            assert script.run.step == 2 and name in caplog.text
            script.train()
    for checkpoint in Path("run/checkpoints").iterdir():
        damage(checkpoint / "dense-00000.safetensors")
    before = names()
    with pytest.raises(StoreError, match="no checkpoint in run/checkpoints is whole"):
        Script()
    assert names() == before


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"job": {"lr": 2}}, "lr was 1 and is now 2"),
        ({"batch_size": 4}, "batch_size was 8 and is now 4"),
        ({"table": {"optimizer": oarlock.SGD()}}, 'optimizer.kind was "row_adagrad" and is now "sgd"'),
        ({"state": {}}, "state was"),
        ({}, "data"),
    ],
)
def test_resuming_something_else_is_refused_with_the_difference(change, difference):
    crashed(job={"lr": 1})
    if not change:
        scenarios.write("data", 36, seed=9)
    with (
        pytest.raises(ConfigError, match=f"(?s)cannot resume.*{difference}"),
        Script(**{"job": {"lr": 1}} | change) as script,
    ):
        script.train()
    assert names() == ["step-000000002", "step-000000004"]


def spoil(line):
    lines = Path("data").read_text().splitlines(keepends=True)
    Path("data").write_text("".join([*lines[:line], "spoilt\n", *lines[line + 1 :]]))


def test_a_run_goes_on_in_mended_data_only_when_told_to_and_keeps_its_shuffle(monkeypatch, caplog):
    def attempt(folder):
        with Script(folder) as script:
            script.data.epoch = 0 if script.run.step else 3
            script.train()
            return script.result()

    expected = attempt("unbroken")
    spoil(35)
    with pytest.raises(oarlock.DataError):
        attempt("run")
    scenarios.write("data", 36)
    with pytest.raises(ConfigError, match=r"(?s)data: data had [\d,]+ bytes and has.*OARLOCK_ACCEPT_CHANGED_DATA=1"):
        attempt("run")
    monkeypatch.setenv("OARLOCK_ACCEPT_CHANGED_DATA", "1")
    with pytest.raises(ConfigError, match=r"(?s)batch_size was 8.*other keys"), Script(batch_size=4) as script:
        script.train()
    torch.testing.assert_close(attempt("run"), expected, rtol=0, atol=0)
    assert "although this has changed" in caplog.text and "from step 4" in caplog.text


def test_an_unfinished_pass_can_be_given_up(monkeypatch):
    def attempt(hours, crash_at=None):
        with Script(crash_at=crash_at) as script:
            for _ in script.run.passes(hours):
                script.train()
            return script.run.step, script.run.finished_passes

    with pytest.raises(Crash):
        attempt("abc", crash_at=9)
    with pytest.raises(ConfigError, match=r'(?s)unfinished pass was "b" and is now "c".*ACCEPT_CHANGED_DATA'):
        attempt("ac")
    monkeypatch.setenv("OARLOCK_ACCEPT_CHANGED_DATA", "1")
    assert attempt("ac") == (8 + 5, ["a", "c"])


def test_a_later_releases_checkpoint_is_read_if_it_only_adds_keys_and_is_never_taken_for_damaged():
    def rewrite():
        (newest / "manifest.json").write_text(text := json.dumps(fields))
        (newest / "manifest.xxh128").write_text(xxhash.xxh3_128_hexdigest(text.encode()))

    crashed()
    newest = Path("run/checkpoints/step-000000004")
    fields = json.loads((newest / "manifest.json").read_text())
    for part in (fields, fields["meta"]["place"], fields["tables"]["embed"], fields["tables"]["embed"]["spec"]):
        part["later"] = 1
    rewrite()
    with Script() as script:
        assert script.run.step == 4
    fields["version"] = 99
    rewrite()
    with pytest.raises(StoreError, match="upgrade Oarlock"):
        Script()
    assert names() == ["step-000000002", "step-000000004"]


def test_a_job_that_is_not_json_is_refused_before_any_training():
    with pytest.raises(ConfigError, match="job must be made of JSON values"):
        Script(job={"data": Path("data")})


def test_the_history_is_json_lines_and_a_cut_line_spoils_no_other():
    crashed()
    history = Path("run/logs/history.jsonl")
    history.write_text(history.read_text() + '{"step')
    with Script() as script:
        script.train()
    lines = history.read_text().splitlines()
    lines.remove('{"step')
    assert [line["restarts"] for line in map(json.loads, lines) if "restarts" in line] == [0, 1]


def test_left_alone_checkpoints_come_by_the_clock_and_with_zero_only_on_a_signal(monkeypatch):
    monkeypatch.setattr(run_module, "_CHECKPOINT_SECONDS", 0)
    crashed(checkpoint_every=None)
    assert names() == ["step-000000002", "step-000000003", "step-000000004"]
    shutil.rmtree("run")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
    with Script(checkpoint_every=0) as script, pytest.raises(SystemExit, match="130"):
        for _ in script.run.batches(script.data):
            if script.run.step == 2:
                signal.raise_signal(signal.SIGINT)
    assert names() == ["step-000000003"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_run_that_was_left_by_an_error_is_not_finished():
    with Script(crash_at=3, checkpoint_every=0) as script, pytest.raises(Crash):
        try:
            script.train()
        finally:
            script.run._finish()  # As at the exit of a script that catches the error.
    with Script() as script:
        assert script.run.step == 0


def passing_on(items):
    for item in items:  # noqa: UP028 (as tqdm does it)
        yield item


@pytest.mark.parametrize("wrap", [iter, passing_on])
@pytest.mark.parametrize("where", ["passes", "batches"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_break_finishes_a_run_and_a_caught_error_does_not(wrap, where, fails):
    with Script() as script:
        script.train()
        with contextlib.suppress(Crash):
            for _ in wrap(getattr(script.run, where)(range(3))):
                if fails:
                    raise Crash
                break
        script.run._finish()  # As at the script's exit.
    assert json.loads(Path("run/status.json").read_text())["finished"] is not fails


@pytest.mark.parametrize("write", ["a checkpoint", "a model"])
@pytest.mark.parametrize("moment", ["before it", "during it"])
def test_a_run_whose_folder_was_replaced_writes_nothing_there(write, moment, monkeypatch):
    def replace_folder():
        shutil.rmtree("run")
        Path("run/checkpoints").mkdir(parents=True)
        Path("run/.lock").touch()

    def replacing_first(path, *args, **options):
        monkeypatch.undo()
        monkeypatch.chdir(here)
        replace_folder()
        path.mkdir(*args, **options)

    here = Path.cwd()
    with Script(checkpoint_every=1) as script:
        if moment == "before it":
            replace_folder()
        else:  # Just after the first check, as the draft is made.
            monkeypatch.setattr(Path, "mkdir", replacing_first)
        with pytest.raises(StoreError, match="run was deleted or moved"):
            script.train() if write == "a checkpoint" else fleet.save("run/model", script.model)
    assert sorted(map(str, Path("run").rglob("*"))) == ["run/.lock", "run/checkpoints"]


@pytest.mark.parametrize("depth", [300, 100_000])
def test_deep_json_is_damage_and_is_never_written(depth):
    crashed()
    text = '{"version": 1, "kind": "model", "meta": {"a": ' + "[" * depth + "]" * depth + "}}"
    newest = Path("run/checkpoints/step-000000004")
    for path in (newest / "manifest.json", Path("run/status.json")):
        path.write_text(text)
    (newest / "manifest.xxh128").write_text(xxhash.xxh3_128_hexdigest(text.encode()))
    with Script() as script:
        assert script.run.step == 2
        with pytest.raises(ConfigError, match="meta is nested"):
            fleet.save("model", script.model, meta=functools.reduce(lambda inner, _: {"a": inner}, range(depth), {}))


SAME_ROWS = """
    import contextlib, json, torch
    from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler
    from torch.utils.data import TensorDataset, WeightedRandomSampler
    import oarlock
    from oarlock import fleet
    fleet.init()
    me = fleet.worker_index()
    rows = TensorDataset(torch.eye(8), torch.zeros(8))
    torch.manual_seed(me)
    cases = {
        "a loader": DataLoader(rows, 2),
        "a loader that shuffles": DataLoader(rows, 2, shuffle=True),
        "a list": list(DataLoader([{"x": k, "text": "a"} for k in range(8)], 2)),
        "a generator that shuffles": (batch for batch in DataLoader(rows, 2, shuffle=True)),
        "weighted": DataLoader(rows, 2, sampler=WeightedRandomSampler(torch.ones(8), 8)),
        "a subset": DataLoader(rows, 2, sampler=SubsetRandomSampler(range(5)), drop_last=True),
        "half of the draws each": DataLoader(rows, 2, sampler=WeightedRandomSampler(torch.ones(8), 4)),
        "a subset each": DataLoader(rows, 2, sampler=SubsetRandomSampler(range(me, 8, 2))),
        "torch's sampler": DataLoader(rows, 2, sampler=DistributedSampler(rows, 2, me)),
        "our sampler": DataLoader(torch.ones(8, 2), batch_sampler=oarlock.DistributedBatchSampler(8, 2)),
        "a dataset each": DataLoader(TensorDataset(*rows[me::2]), 2),
        "texts each": DataLoader([(f"text {me}", 0)] * 4, 2),
        "step numbers": range(3),
    }
    model = fleet.distributed_model(torch.nn.Linear(1, 1))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 1), model)
    refused = {}
    for name, data in cases.items():
        with contextlib.closing(fleet.Run(name, model, optimizer, checkpoint_every=0)) as run:
            try:
                list(run.batches(data))
            except oarlock.ConfigError as error:
                assert "fleet.distributed_loader" in str(error)
                refused[name] = run.step
    if me == 0:
        print(json.dumps(refused))
"""


def test_an_iterable_that_gives_two_workers_the_same_rows_is_refused(tmp_path):
    refused_at = json.loads(run_workers(SAME_ROWS, tmp_path, workers=2).stdout)
    at_once = ["a loader", "a loader that shuffles", "a list", "weighted", "a subset"]
    assert refused_at == dict.fromkeys(at_once, 0) | {"a generator that shuffles": 4}


def test_an_optimizer_that_has_gained_a_group_resumes_only_if_the_script_adds_it_again():
    def attempt(crash_at, adds):
        with Script(crash_at=crash_at, state={}) as script:
            if adds:
                script.optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)]})
            script.train()
            return script.run.step

    with pytest.raises(Crash):
        attempt(4, adds=True)
    with pytest.raises(ConfigError, match="Add all groups before"):
        attempt(None, adds=False)
    assert attempt(None, adds=True) == 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sigterm_ends_a_forked_child_but_not_a_loaders_process():
    with Script(checkpoint_every=0) as script:
        seen = []
        for batch in script.run.batches(fleet.distributed_loader(range(6), batch_size=1, num_workers=1)):
            seen += batch.tolist()
            if len(seen) == 1:
                (loading,) = multiprocessing.active_children()
                run_process(["sh", "-c", f"kill {loading.pid}"])
                if (child := os.fork()) == 0:
                    signal.raise_signal(signal.SIGTERM)
                    os._exit(0)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert seen == list(range(6))


def test_a_signal_ends_a_wait_for_the_next_pass():
    def hours():
        yield 0
        os.kill(os.getpid(), signal.SIGTERM)
        over.wait(200)

    over = threading.Event()
    with Script(checkpoint_every=0) as script, pytest.raises(SystemExit, match="143"):
        for _ in script.run.passes(hours()):
            script.train()
    over.set()
    with Script() as script:
        assert list(script.run.passes(range(2))) == [1]


SCRIPT = """
    import pathlib, sys, time, torch, oarlock
    from oarlock import fleet
    embed = oarlock.SparseEmbedding(64)
    optimizer = fleet.distributed_optimizer(None, embed)
    run = fleet.Run(sys.argv[1], embed, optimizer, checkpoint_every=int(sys.argv[2]))
    for ids in run.batches(torch.arange(5000).split(1000)):
        embed(ids).sum().backward()
        optimizer.step()
    while pathlib.Path("stay").exists():
        time.sleep(0.02)
"""


def test_two_jobs_cannot_share_a_folder_and_a_finished_run_is_not_overwritten(tmp_path):
    def logs_its_failure():
        Path("fails.py").write_text("raise SystemExit(3)")
        assert launch.supervise(["fails.py"], launch.Layout(), Path("run")) == 3
        return Path("run/logs/launcher.log").exists()

    Path("stay").touch()
    with started([sys.executable, write_script(SCRIPT, tmp_path), "run", 0]) as other:
        status = Path("run/status.json")
        wait_for(lambda: status.exists() and json.loads(status.read_text())["step"] == 5, "the other job")
        with pytest.raises(ConfigError, match=f"another job is using run .process {other.pid} on"):
            Script()
        assert not logs_its_failure()
        Path("stay").unlink()
        assert other.wait(60) == 0
    assert logs_its_failure()
    with pytest.raises(ConfigError, match="holds a finished run"):
        Script()


def test_a_checkpoint_that_cannot_be_read_or_written_for_now_is_not_taken_for_damaged(monkeypatch):
    def read(path):
        if path.name.startswith("table") and faults:
            raise OSError(number := faults.pop(), os.strerror(number))
        return read_bytes(path)

    def write(path, data):
        raise OSError(errno.ESTALE, "Stale file handle")

    crashed()
    before = names()
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", read)
    monkeypatch.setenv("OARLOCK_TIMEOUT", "3")
    faults = [errno.EIO] * 99
    with pytest.raises(PeerError, match=r"step-000000004/table.*Input/output error"):
        Script()
    faults = [errno.EACCES]
    with pytest.raises(StoreError, match="Permission denied"):
        Script()
    faults = [errno.ESTALE, errno.EIO]
    monkeypatch.setattr(disk, "write_synced", lambda path, data: write(path, data) if "table" in path.name else None)
    with pytest.raises(PeerError, match=r"cannot write .*Stale file handle"), Script() as script:
        assert script.run.step == 4
        script.train()
    assert names() == before


def test_the_lock_of_a_holder_that_shows_no_sign_of_life_is_waited_for(monkeypatch):
    Path("run").mkdir()
    hold = "import fcntl, time; fcntl.lockf(f := open('run/.lock', 'w'), fcntl.LOCK_EX); print('a host', file=f, "
    hold += "end='', flush=True); time.sleep(200)"
    monkeypatch.setattr(folder_module, "_LOCK_SECONDS", 0.1)
    with started([sys.executable, "-c", hold]) as holder:
        wait_for(lambda: Path("run/.lock").exists() and Path("run/.lock").read_text(), "the lock")
        monkeypatch.setenv("OARLOCK_TIMEOUT", "0.6")
        with pytest.raises(PeerError, match="still locked by a host"):
            Script()
        monkeypatch.setenv("OARLOCK_TIMEOUT", "60")
        threading.Timer(0.5, holder.kill).start()
        with Script() as script:
            assert script.run.step == 0


@pytest.mark.parametrize(("owner", "name"), [(Path, "rename"), (Path, "replace"), (fcntl, "lockf")])
def test_a_folder_that_cannot_rename_or_lock_is_refused_before_training(monkeypatch, owner, name):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(owner, name, refuse)
    with pytest.raises(StoreError, match="choose a folder where files can be written, renamed and locked"):
        Script()
    assert not list(Path("run/logs").glob(".*"))


def test_a_full_disk_loses_no_earlier_checkpoint(tmp_path):
    if os.geteuid() != 0 or run_process(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("needs to mount a small file system")
    # Checkpoint n takes about 0.3 n MB, so the third does not fit beside the first two.
    shell = 'mkdir small && mount -t tmpfs -o size=1300k none small && "$0" "$1" small/run 1; cp -r small/run .'
    result = run_process(["unshare", "--mount", "sh", "-c", shell, sys.executable, write_script(SCRIPT, tmp_path)])
    assert "cannot write small/run/checkpoints/step-000000003: No space left on device" in result.stderr
    assert names() == ["step-000000001", "step-000000002"]
    assert len(fleet.load("run/checkpoints/step-000000002", oarlock.SparseEmbedding(64))) == 2000


def test_only_a_script_that_finds_its_passes_done_is_told_so(caplog):
    caplog.set_level("INFO", "oarlock")
    for epochs, told in ((1, False), (2, False), (2, True)):
        script = Script()
        for _ in script.run.passes(range(epochs)):
            script.train()
        script.run.close()
        assert ("done already; to train anew, remove" in caplog.text) == told


def test_a_count_of_passes_is_explained():
    with pytest.raises(ConfigError, match=r"run.passes\(range\(2\)\)"):
        next(Script().run.passes(2))


def test_a_closed_run_lets_go_of_its_model(begun_runs):
    def train(folder):
        model = fleet.distributed_model(torch.nn.Linear(1, 1))
        optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        with contextlib.closing(fleet.Run(folder, model, optimizer)) as run:
            for x in run.batches([torch.ones(2, 1)]):
                model(x).sum().backward()
                optimizer.step()
        return weakref.ref(model)

    first, _ = train("first"), train("second")
    begun_runs.clear()
    gc.collect()
    assert first() is None


def test_a_stored_name_that_ends_in_a_query_is_the_same_file():
    stored = {"files": ["rows.csv?Signature=abc"], "sizes": [5], "content": "1f"}
    assert file_changes("train", stored, stored | {"files": ["rows.csv"]}) == []
    changed = stored | {"files": ["rows.csv"], "sizes": [6]}
    assert file_changes("train", stored, changed) == ["train: rows.csv had 5 bytes and has 6"]
