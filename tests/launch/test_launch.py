import ipaddress
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from processes import OARLOCK, alive, finish, free_port, oarlock, run, run_workers, started, wait_for, write_script

from oarlock import checkpoint
from oarlock.checkpoint import tree
from oarlock.launch import layout

EXAMPLE = Path(__file__).parents[2] / "examples" / "clicks.py"


def test_the_example_trains_alike_under_python_our_launcher_and_torchrun(tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        f"1 {rng.integers(2)} 13 {' '.join(map(str, rng.random(13).round(2)))} {' '.join(f'1 {i}' for i in ids)}\n"
        for ids in rng.integers(0, 500, (2049, 26))
    ]
    seeded = write_script(f"import runpy, torch\ntorch.manual_seed(0)\nrunpy.run_path({str(EXAMPLE)!r})", tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    models = []
    for name, launcher in {
        "python": [sys.executable],
        "ours": [*OARLOCK, "launch", "--workers", 2, "--servers", 1],
        "torchrun": [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2"],
    }.items():
        (tmp_path / name / "clicks/multislot/train").mkdir(parents=True)
        (tmp_path / name / "clicks/multislot/train/part-0").write_text("".join(lines))
        run([*launcher, seeded], cwd=tmp_path / name)
        reader = checkpoint.Reader(tmp_path / name / "run/model")
        (rows,) = reader.pieces(reader.manifest.tables["embed"].parts)
        models.append([tree.read(reader, "dense"), rows["weight"]])
        assert (len(rows["ids"]), reader.manifest.tables["embed"].step) == (500, 6)
    torch.testing.assert_close(models[1:], [models[0]] * 2, rtol=0, atol=1e-5)


# Each worker leaves a child of its own running, and then does as its first argument says.
LINGERING = """
    import os, pathlib, subprocess, sys, time
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
    index = os.environ["OARLOCK_INDEX"]
    pathlib.Path(f"ready-{index}").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
    if sys.argv[1] == "raise":
        raise ValueError("my own mistake")
    if sys.argv[1] == "exit":
        sys.exit(7) if index == "1" else time.sleep(200)
"""


@pytest.mark.parametrize(("ending", "code"), [("return", 0), ("raise", 1), ("exit", 7), ("sigkill", -9)])
def test_no_process_is_left_behind(tmp_path, ending, code):
    script = write_script(LINGERING, tmp_path)
    with started([*OARLOCK, "launch", "--workers", 2, "--servers", 1, script, ending], tmp_path) as launcher:
        wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 2, "the workers")
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert len(family) >= 5
        if ending == "sigkill":
            psutil.Process(launcher.pid).children()[-1].suspend()  # A frozen process must go too.
            launcher.kill()
        else:
            (tmp_path / "go").touch()
        result = finish(launcher, check=False)
        wait_for(lambda: not any(alive(process.pid) for process in family), "every process to end", 20)
    assert result.returncode == code
    assert result.stderr.count("ValueError: my own mistake") == (ending == "raise")
    assert "restarting" not in result.stderr and "oarlock/launch" not in result.stderr


def test_a_job_listens_on_loopback_only_and_its_servers_do_not_load_torch(tmp_path):
    script = """
        import pathlib, time
        from oarlock import fleet
        fleet.init()
        fleet.barrier_worker()
        pathlib.Path("ready").touch()
        time.sleep(200)
    """
    command = [*OARLOCK, "launch", "--workers", 2, "--servers", 1, write_script(script, tmp_path)]
    with started(command, tmp_path) as launcher:
        wait_for((tmp_path / "ready").exists, "the job")
        top = psutil.Process(launcher.pid)
        listening = [c.laddr.ip for p in top.children() for c in p.net_connections() if c.status == "LISTEN"]
        assert len(listening) == 3  # The server's, and each worker's own.
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
        with_torch = [any("libtorch" in entry.path for entry in p.memory_maps()) for p in [top, *top.children()]]
        assert with_torch.count(True) == 2


def test_a_call_that_only_one_worker_makes_is_named_once_and_not_retried(tmp_path):
    script = """
        import torch
        from oarlock import fleet
        model = fleet.distributed_model(torch.nn.Linear(2, 1))
        if fleet.is_first_worker():
            fleet.save("model", model)
        model(torch.ones(3, 2)).sum().backward()
    """
    result = run_workers(script, tmp_path, 2, check=False)
    line, *others = result.stderr.splitlines()
    assert result.returncode == 1 and not others, result.stderr
    assert "fleet.save" in line and "the exchange of gradients" in line


def test_a_script_gets_its_arguments_and_its_share_of_the_cores(tmp_path, monkeypatch):
    script = "import json, os, sys; print(json.dumps([__name__, sys.argv[1:], os.environ['OMP_NUM_THREADS']]))"
    result = run_workers(script, tmp_path, 1, args=["--workers", "$(x) y", "--help"], env={"OMP_NUM_THREADS": 5})
    assert json.loads(result.stdout) == ["__main__", ["--workers", "$(x) y", "--help"], "5"]
    monkeypatch.setattr(layout, "cores", lambda: 16)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for workers, servers, threads in ((1, 0, "16"), (3, 2, "4"), (20, 1, "1")):
        with layout.roles(["x.py"], layout.Layout(workers, servers), tmp_path) as roles:
            assert roles[-1].environment["OMP_NUM_THREADS"] == threads


def test_restarts_are_bounded_and_progress_renews_them(tmp_path):
    script = """
        import os, signal, sys
        from oarlock.runtime import environment
        print(environment.launcher_restarts(), flush=True)
        if environment.launcher_restarts() == 2:
            environment.tell_launcher_of_progress()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    result = oarlock("launch", "--max-restarts", 2, write_script(script, tmp_path), check=False)
    assert (result.returncode, result.stdout.split()) == (75, ["0", "1", "2", "3", "4"])
    assert "worker 0 was killed by SIGKILL" in result.stderr and "giving up after 2 restarts" in result.stderr


def test_a_host_restarts_after_losing_a_peer_or_its_eviction_but_not_after_its_mistake(tmp_path):
    script = """
        import os, sys
        from oarlock import fleet
        from oarlock.runtime import environment
        attempt = environment.launcher_restarts()
        if attempt == 0:
            sys.exit(143)  # As every worker does when one has had SIGTERM.
        fleet.init()
        if fleet.worker_index() == 1 and attempt == 1:
            os.kill(os.getpid(), 9)
        if fleet.worker_index() == 1:
            raise KeyError("a slip")
        fleet.barrier_worker()
    """
    host = [*OARLOCK, "launch", "--nnodes", 2, "--master", f"127.0.0.1:{free_port()}", "--node-rank"]
    path = write_script(script, tmp_path)
    assert run([*host, 0, path], check=False).returncode == 143
    rejoin = {"OARLOCK_REJOIN": 1}
    with started([*host, 0, path], env=rejoin) as first, started([*host, 1, path], env=rejoin) as second:
        ends = [finish(launcher, check=False) for launcher in (first, second)]
    assert [(end.returncode, end.stderr.count("restarting")) for end in ends] == [(1, 2), (1, 2)], ends
    assert "worker 1 failed with KeyError: 'a slip'" in ends[0].stderr


def test_a_rendezvous_that_times_out_says_only_who_is_missing_and_a_fault_of_storage_is_retried(tmp_path):
    script = """
        from oarlock import fleet
        from oarlock.runtime import environment
        if not environment.launcher_restarts():
            raise OSError(5, "Input/output error")
        fleet.init()
    """
    place = ["--nnodes", 2, "--master", f"127.0.0.1:{free_port()}", "--max-restarts", 1]
    result = oarlock("launch", *place, write_script(script, tmp_path), env={"OARLOCK_TIMEOUT": 1}, check=False)
    _, last_attempt = result.stderr.split("Input/output error; restarting")
    assert result.returncode == 75 and "worker 1 has not joined" in last_attempt and "Traceback" not in last_attempt


def test_a_second_signal_stops_a_job_that_ignores_the_first(tmp_path):
    script = "import pathlib, signal, time\nsignal.signal(15, lambda *_: pathlib.Path('told').touch())\n"
    script += "pathlib.Path('ready').touch()\ntime.sleep(200)"
    with started([*OARLOCK, "launch", write_script(script, tmp_path)], tmp_path) as launcher:
        for sign in ("ready", "told"):
            wait_for((tmp_path / sign).exists, sign)
            os.kill(launcher.pid, signal.SIGINT)
        assert finish(launcher, check=False).returncode == 130


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.py"], "there is no script nowhere.py"),
        ([Path(__file__).parents[2] / "examples/ten_rows.toml"], "give it to `oarlock train`"),
        (["--workers", 0, __file__], "--workers is 0"),
        (["--nnodes", 2, __file__], "--master HOST:PORT"),
        (["--nnodes", 2, "--master", "host", __file__], "'host' is not an address"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(arguments, message):
    result = oarlock("launch", *arguments, check=False)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
