"""A job on three hosts, which are network namespaces joined by a bridge in a fourth."""

import contextlib
import os
import re
import shutil
import subprocess
import time

import psutil
import pytest
import resumable
import scenarios
import torch
from processes import OARLOCK, finish, oarlock, plant, started, wait_for

from oarlock import fleet


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=30, capture_output=True)


@pytest.fixture
def hosts():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    switch, *hosts = (f"oarlock-{os.getpid()}-{name}" for name in ("switch", 0, 1, 2))
    with contextlib.ExitStack() as stack:
        for name in (switch, *hosts):
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError:
                pytest.skip("may not make network namespaces")
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
        ip("-n", switch, "link", "add", "br0", "up", "type", "bridge")
        for index, host in enumerate(hosts):
            ip("-n", switch, "link", "add", f"port{index}", "type", "veth", "peer", "name", "wire", "netns", host)
            ip("-n", switch, "link", "set", f"port{index}", "master", "br0", "up")
            ip("-n", host, "address", "add", f"10.77.0.{index + 1}/24", "dev", "wire")
            ip("-n", host, "link", "set", "wire", "up")
        yield switch, hosts


@pytest.mark.slow
def test_a_job_rides_out_a_cut_link_and_the_loss_of_a_host(tmp_path, hosts, monkeypatch):
    switch, names = hosts
    scenarios.write_all(tmp_path)
    plant(tmp_path, "pause-8", "pause-23")
    with contextlib.ExitStack() as stack:

        def start(rank):
            place = ["--nnodes", 3, "--node-rank", rank, "--master", "10.77.0.1:7000", "--servers", min(rank, 1)]
            command = [
                "ip",
                "netns",
                "exec",
                names[rank],
                *OARLOCK,
                "launch",
                *place,
                resumable.__file__,
                "run",
                "plain",
            ]
            return stack.enter_context(started(command, tmp_path, {"OARLOCK_TOKEN": "test"}))

        def reached(step):
            wait_for(lambda: (tmp_path / f"paused-{step}").exists() or any(each.poll() for each in launchers), "a step")
            assert all(each.poll() is None for each in launchers), [finish(each, check=False) for each in launchers]

        launchers = [start(rank) for rank in range(3)]
        reached(8)
        ip("-n", switch, "link", "set", "port1", "down")
        (tmp_path / "go-8").touch()
        time.sleep(10)
        assert not (tmp_path / "run/checkpoints/step-000000010").exists()
        ip("-n", switch, "link", "set", "port1", "up")

        reached(23)
        for process in [top := psutil.Process(launchers[2].pid), *top.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        # The scheduler starts the lost host again at once, so its new worker meets old ones.
        launchers[2] = start(2)
        (tmp_path / "go-23").touch()
        first, second, _ = map(finish, launchers)
        for survivor in (first, second):
            assert re.search(r"10\.77\.0\.3.*; restarting", survivor.stderr), survivor.stderr
        assert "resuming run from step 20" in first.stderr

    oarlock("launch", resumable.__file__, "alone", "plain", cwd=tmp_path)
    monkeypatch.chdir(tmp_path)
    ours, alone = (
        scenarios.predictions(fleet.load(f"{run}/model", scenarios.EveryOption())) for run in ("run", "alone")
    )
    torch.testing.assert_close(ours, alone, rtol=0, atol=1e-5)
