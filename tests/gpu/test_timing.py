"""Timers, phases and traces on a GPU."""

import json
import time

import pytest
import torch
import traces

from oarlock import SparseEmbedding, fleet, profiler

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("lone_worker")]

CYCLES = 200_000_000  # A tenth of a second, or more.


def test_a_timer_holds_the_gpus_time_and_does_not_wait_for_it():
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.ones(1, device="cuda")
    torch.cuda._sleep(1)
    profiler.reset()
    start = time.perf_counter()
    with profiler.cuda_capture():
        with profiler.timer("host", cuda=False), profiler.timer("stream"):
            first.record()
            torch.cuda._sleep(10 * CYCLES)
            last.record()
        assert not last.query()
    stats = profiler.stats()
    assert stats["host"].total < 0.999 * first.elapsed_time(last) / 1000 <= stats["stream"].total
    assert stats["stream"].total < time.perf_counter() - start


def test_a_timer_within_a_cuda_graph_does_not_break_its_capture():
    x, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), profiler.timer("captured"):
        x += 1
    graph.replay()
    assert x.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_timer_works_in_a_loaders_forked_process():
    torch.ones(1, device="cuda")
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(range(4), 2, collate_fn=profiler.timer("collate")(sum), **options)
    assert list(loader) == [1, 5]


def test_a_slow_kernel_counts_in_its_phase_and_the_trace_has_the_gpus_tracks(tmp_path):
    model = fleet.distributed_model(torch.nn.Sequential(SparseEmbedding(4), torch.nn.Linear(4, 1)).cuda())
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)

    def step():
        output = model(torch.arange(5, device="cuda"))
        torch.cuda._sleep(CYCLES)
        optimizer.zero_grad()
        output.mean().backward()
        optimizer.step()

    step()
    profiler.reset()
    for _ in range(5):
        step()
    stats = profiler.stats()
    # Not its share, which falls when other tests use the GPU. On the host's clock it would be next to nothing.
    assert stats["step"].count == stats["step/backward"].count == 5 and stats["step/loss"].min > 0.05

    with profiler.Profiler(path := tmp_path / "trace.json", skip=1, steps=2):
        for _ in range(4):
            step()
    trace = traces.Trace(path)
    assert len(trace.slices("worker 0", "step")) == 2 and "GPU tensors" in trace.counters
    events = json.loads(path.read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spins = [event for event in events if event.get("cat") == "kernel" and "spin" in event["name"]]
    assert len(spins) == 2 and all(names[event["tid"]].startswith("GPU 0 stream") for event in spins)
