"""Verdicts and traces of real jobs."""

import json
import select
import sys
from pathlib import Path

import scenarios
import traces
from processes import DEADLINE, oarlock, running_server, started, write_script

HERE = Path(__file__).parents[1] / "support/profiler"


def test_verdicts_name_what_was_planted_and_the_trace_aligns_clocks(tmp_path):
    with running_server() as (_, quick), started([sys.executable, HERE / "slow_server.py"]) as slow:
        assert select.select([slow.stderr], [], [], DEADLINE)[0]
        servers = {"OARLOCK_SERVERS": f"{quick},{slow.stderr.readline().split()[-1]}"}
        oarlock("launch", "--workers", 2, HERE / "planted.py", cwd=tmp_path, env=servers)
    results = json.loads((tmp_path / "results.json").read_text())

    for name, words in {
        "reader": ["The reader is the limit", "InMemoryDataset"],
        "worker": ["Worker 1 holds the others up", "difference is forward", '"async"'],
        "worker behind a mean": ["Worker 1 holds the others up", "difference is forward"],
        "one reader": ["Worker 1 holds the others up", "waiting for its reader"],
        "server": ["Server 1 holds the others up"],
        "link": ["The link to server 1 is the limit"],
        "network": ["The dense network is the limit"],
        "all-reduce": ["The links between workers are the limit", "gradient_merge"],
        "loop": ["The loop's own code is the limit"],
    }.items():
        assert all(word in results[name]["verdict"] for word in words), f"{name}: {results[name]['verdict']}"

    timings = results["worker"]["timings"]
    assert timings["worker 0: step/waiting for peers"]["share"] > 0.6 < timings["worker 1: step/forward"]["share"]
    assert timings["worker 1: my step"]["count"] == timings["worker 1: step/pull"]["count"] == 6
    # Each of the 384 ids goes out, and comes back as 4 floats. Its gradient goes out with it and a count.
    for part, size in (("lookup", 8 + 16), ("update", 8 + 8 + 16)):
        assert sum(timings[f"server {k}: shard/{part}"]["bytes"] for k in (0, 1)) == 384 * size
    for name in ("reader", "server", "network"):
        for index, seconds in enumerate(results[name]["seconds"]):
            own = {key: t["total"] for key, t in results[name]["timings"].items() if f"worker {index}: step/" in key}
            del own[f"worker {index}: step/other"]
            assert 0.95 * seconds < sum(own.values()) <= seconds, (name, own, seconds)

    trace = traces.Trace(tmp_path / "window.json")
    assert trace.processes == {"worker 0", "worker 1", "server 0", "server 1"}
    assert sorted(
        (call.process, call.name, served.process) for call, served in trace.arrows if call.name == "pull"
    ) == [(f"worker {worker}", "pull", f"server {server}") for worker in (0, 1) for server in (0, 1) for _ in range(3)]
    assert "push" in {call.name for call, _ in trace.arrows}
    assert all(call.holds(served) and call.name == served.name for call, served in trace.arrows)
    # No worker can leave an all-reduce before the other has entered it.
    for first, second in zip(*(trace.slices(f"worker {k}", "all-reduce") for k in (0, 1)), strict=True):
        assert first.start < second.end + 5000 and second.start < first.end + 5000
    for worker in ("worker 0", "worker 1"):
        assert len(trace.slices(worker, "step")) == len(trace.slices(worker, "my step")) == 3
        products = trace.slices(worker, "aten::addmm")
        assert len(products) == 3
        assert all(any(step.holds(product) for step in trace.slices(worker, "step")) for product in products)
    assert "CPU tensors" in trace.counters


def test_profile_flag_traces_a_plain_script_into_its_run_and_ends_with_a_verdict(tmp_path):
    scenarios.write(tmp_path / "short", 8 * scenarios.BATCH)
    script = """
        import scenarios
        from oarlock import fleet

        model, optimizer = scenarios.wrap(scenarios.Net)
        run = fleet.Run("out", model, optimizer, checkpoint_every=4)
        for batch in run.batches(scenarios.dataset("short")):
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()
    """
    result = oarlock(
        "launch", "--workers", 2, "--servers", 1, "--profile", write_script(script, tmp_path), cwd=tmp_path
    )
    assert [line.split()[0] for line in result.stderr.splitlines()[-3:]][::2] == ["A", "Try:"]
    assert "Memory block" not in result.stderr
    trace = traces.Trace(tmp_path / "out/trace.json")
    assert trace.processes == {"worker 0", "worker 1", "server 0"}
    assert len(trace.slices("worker 1", "step")) == 7 and len(trace.slices("worker 1", "checkpoint")) >= 2
    assert len(trace.arrows) >= 2 * 6 and all(call.holds(served) for call, served in trace.arrows)
