"""Timers and phases in one process, on a clock that the test moves."""

import asyncio
import threading
import types

import pytest
import torch
import traces

import oarlock
from oarlock import fleet, profiler
from oarlock.profiler import device, phases, timers


@pytest.fixture(autouse=True)
def fresh(lone_worker):
    phases.pause()
    profiler.reset()
    yield
    profiler.enable()


@pytest.fixture
def spend(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(device, "in_use", lambda: None)  # Another test may have used a GPU.
    for module in (timers, phases):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    return spend


def totals(stats=None):
    return {name: t.total for name, t in (stats or profiler.stats()).items() if t.total and "shard/" not in name}


def test_nested_timers_give_every_column(spend):
    inner = profiler.timer("inner")(spend)
    with profiler.timer("outer"):
        spend(4)
        inner(1), inner(3), inner(2)
    stats = profiler.stats()
    assert stats["inner"] == profiler.Timing(count=3, total=6, mean=2, min=1, max=3, own=6, share=0.6, bytes=0)
    assert (stats["outer"].total, stats["outer"].own, stats["outer"].share) == (10, 4, 1)
    assert list(stats) == ["outer", "inner"] and list(profiler.stats(sort="count")) == ["inner", "outer"]
    assert str(stats).splitlines()[2].split() == [
        "inner",
        "3",
        "6.000",
        "6.000",
        "2000.000",
        "1000.000",
        "3000.000",
        "60.0%",
    ]
    profiler.reset()
    assert not profiler.stats()


def test_timers_survive_errors_generators_tasks_and_being_switched(spend):
    def suspended():
        with profiler.timer("generator"):
            yield

    @profiler.timer("task")
    async def task(seconds):
        await asyncio.sleep(0)
        spend(seconds)

    async def both():
        await asyncio.gather(task(1), task(2))

    with pytest.raises(KeyError), profiler.timer("failed"):
        next(waiting := suspended())
        spend(1)
        raise KeyError
    spend(1)
    waiting.close()
    asyncio.run(both())
    profiler.enable(False)
    with profiler.timer("off"):
        spend(1)
        profiler.enable()
    assert totals() == {"failed": 1, "generator": 2, "task": 1 + 3}
    for mistake in (lambda: profiler.timer(spend), lambda: profiler.timer("g")(suspended), lambda: profiler.stats("x")):
        with pytest.raises(oarlock.ConfigError):
            mistake()


def test_threads_lose_no_count():
    shared = profiler.timer("shared")(lambda: None)
    threads = [threading.Thread(target=lambda: [shared() for _ in range(5000)], name=f"t{k}") for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert profiler.stats()["shared"].count == 20_000
    assert {key: t.count for key, t in profiler.stats(by="thread").items()} == {
        (f"t{k}", "shared"): 5000 for k in range(4)
    }


def loop(spend, folder, wrap=lambda model: model):
    """Two passes of three steps, each followed by an evaluation."""

    class Net(torch.nn.Linear):
        def forward(self, x):
            spend(2)
            hidden = super().forward(x)
            if hidden.requires_grad:
                hidden.register_hook(lambda _: spend(8))
            return hidden * 2

    class Saved:
        def state_dict(self):
            spend(100)
            return {}

        load_state_dict = id

    def batches():
        for _ in range(3):
            spend(1)
            yield torch.ones(4, 2)

    model = fleet.distributed_model(Net(2, 1))
    inner = torch.optim.SGD(model.parameters(), 0.1)
    inner.register_step_post_hook(lambda *_: spend(16))
    optimizer = fleet.distributed_optimizer(inner, model)
    run = fleet.Run(folder, model, optimizer, checkpoint_every=2, state={"saved": Saved()})
    for _ in run.passes(range(2)):
        for x in run.batches(batches()):
            loss = model(x).mean()
            spend(4)
            loss.backward()
            optimizer.step()
            spend(32)
        with torch.no_grad():
            for x in batches():
                model(x)
    run.close()


def test_a_users_loop_is_split_into_phases_and_evaluation_is_left_out(spend, tmp_path):
    loop(spend, tmp_path)
    each = {"waiting for data": 1, "forward": 2, "loss": 4, "backward": 8, "dense step": 16, "other": 32}
    assert totals() == {f"step/{name}": 6 * seconds for name, seconds in each.items()} | {
        "step/checkpoint": 300,
        "step": 6 * 63 + 300,
        "checkpoint between passes": 200,
    }
    assert profiler.stats()["step/checkpoint"].share == 300 / 678
    assert "Checkpoints are the limit" in profiler.verdict()


def test_a_users_timer_keeps_a_name_that_oarlock_has_too(spend, tmp_path):
    profiler.timer("step")(spend)(7)
    profiler.timer("step/other")(spend)(1)
    loop(spend, tmp_path)
    stats = profiler.stats()
    assert (stats["step"].total, stats["step"].share, stats["step (Oarlock)"].total) == (7, 7 / 8, 678)


def test_the_verdict_leaves_out_the_first_steps_and_those_that_wait_for_a_trace(spend, tmp_path):
    model = fleet.distributed_model(torch.nn.Linear(2, 1))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    with profiler.Profiler(tmp_path / "trace.json", skip=1, steps=2, operators=False):
        for seconds in (90, 90, 1, 90, 90, 2, 6):
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
            spend(seconds)
    assert profiler.verdict().startswith("A step takes 3,000 ms")
    assert profiler.stats()["step"].total == 369


def test_a_compiled_model_stays_one_graph_and_has_phases():
    model = fleet.distributed_model(torch.nn.Sequential(torch.nn.Linear(2, 1)))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for x in fleet.distributed_loader(torch.ones(6, 2), batch_size=2):
        compiled(x).mean().backward()
        optimizer.step()
    assert [profiler.stats()[f"step/{name}"].count for name in ("forward", "backward")] == [3, 3]


def test_a_window_counted_by_hand_and_one_that_never_opens(tmp_path, caplog):
    with profiler.Profiler(tmp_path / "trace.json", skip=2, steps=3) as window:
        for step in range(9):
            with profiler.timer(f'<"{step}">'):
                torch.ones(9).cumsum(0)
            window.step()
        with pytest.raises(oarlock.ConfigError, match="another Profiler"), profiler.Profiler():
            pass
    trace = traces.Trace(tmp_path / "trace.json")
    assert [step for step in range(9) if trace.slices("worker 0", f'<"{step}">')] == [2, 3, 4]
    assert len(trace.slices("worker 0", "aten::cumsum")) == 3
    with profiler.Profiler(tmp_path / "trace.json", skip=2):
        pass
    assert "its trace is empty" in caplog.text and not traces.Trace(tmp_path / "trace.json").processes


def test_with_a_stand_in_gpu_timers_take_its_time_and_never_wait_for_it(monkeypatch, tmp_path):
    gpu, calls = types.SimpleNamespace(queued=0.0, done=-1.0), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = gpu.queued

        def query(self):
            return self.at <= gpu.done

        def synchronize(self):
            gpu.done = max(gpu.done, self.at)

        def elapsed_time(self, later):
            assert later.query()
            return 1000 * (later.at - self.at)

    def launch(seconds):
        gpu.queued += seconds

    nvtx = types.SimpleNamespace(range_push=calls.append, range_pop=lambda: calls.append("pop"))
    nvtx.range_start, nvtx.range_end = lambda name: calls.append(name) or 1, lambda _: calls.append("end")
    monkeypatch.setattr(device, "in_use", lambda: types.SimpleNamespace(Event=Event, nvtx=nvtx))
    with profiler.timer("outer"):
        launch(1)
        profiler.timer("inner")(launch)(2)
    assert calls == ["outer", "inner", "pop", "pop"]
    loop(launch, tmp_path)
    assert gpu.done == -1 and calls.count("backward") == 6 and calls[-1] != "backward"
    stats = profiler.stats()
    assert (stats["outer"].total, stats["outer"].own, stats["step/backward"].total) == (3, 1, 48)


@pytest.mark.parametrize(("forked", "tensors", "used"), [(False, 1, True), (False, 0, False), (True, 1, False)])
def test_a_gpu_is_in_use_once_it_has_had_a_tensor_and_not_after_a_fork(monkeypatch, forked, tensors, used):
    stand_in = {
        "_initialized": True,
        "_is_in_bad_fork": lambda: forked,
        "memory_stats_as_nested_dict": lambda: {"allocation": {"all": {"allocated": tensors}}},
        "is_current_stream_capturing": lambda: False,
    }
    with monkeypatch.context() as patch:
        patch.setattr(device, "_had_tensors", False)
        for name, value in stand_in.items():
            patch.setattr(torch.cuda, name, value)
        assert (device.in_use() is not None) == used


def test_nested_captures_start_and_stop_the_cuda_profiler_once(monkeypatch):
    calls = []
    for name in ("start", "stop"):
        monkeypatch.setattr(torch.cuda.profiler, name, lambda name=name: calls.append(name))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    for available, expected in ((False, ["inside"]), (True, ["start", "inside", "stop"])):
        calls.clear()
        monkeypatch.setattr(torch.cuda, "is_available", lambda available=available: available)
        with pytest.raises(KeyError), profiler.cuda_capture():
            with profiler.cuda_capture():
                pass
            calls.append("inside")
            raise KeyError
        assert calls == expected
