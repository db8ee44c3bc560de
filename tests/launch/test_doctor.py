import socket

import pytest
from processes import free_port, oarlock, running_server

from oarlock.launch import doctor, fabric
from oarlock.transport import net


def lines(result, level):
    return [line for line in result.stdout.splitlines() if line.startswith(level)]


def test_a_healthy_host_passes_with_a_real_all_reduce():
    with running_server() as (_, address):
        result = oarlock("doctor", env={"OARLOCK_SERVERS": address})
    passed = "\n".join(lines(result, "ok"))
    assert f"server 0 at {address} answers" in passed
    assert "an all-reduce between 2 workers works on cpu" in passed


def test_each_fault_is_named_with_what_to_change():
    with socket.create_server(("127.0.0.1", 0)) as taken, running_server(env={"OARLOCK_TOKEN": "a"}) as (_, address):
        port, nobody = taken.getsockname()[1], f"127.0.0.1:{free_port()}"
        env = {"OARLOCK_SERVERS": f"{nobody},{address}", "NCCL_SOCKET_IFNAME": "ib7", "NCCL_IB_HCA": "mlx9"}
        result = oarlock("doctor", "--nnodes", 2, "--master", f"127.0.0.1:{port}", env=env, check=False)
    expected = [f"port {port}", "NCCL_SOCKET_IFNAME=ib7", "NCCL_IB_HCA=mlx9", f"{nobody}: connection refused", "token"]
    assert result.returncode == 1
    assert all(text in line for text, line in zip(expected, lines(result, "FAIL"), strict=True))
    assert any("the master, 127.0.0.1, is the loopback address" in line for line in lines(result, "warn"))


def test_a_host_that_does_not_come_is_named():
    result = oarlock("doctor", "--nnodes", 2, "--master", f"127.0.0.1:{free_port()}", "--timeout", 1, check=False)
    assert "worker 1 has not joined" in lines(result, "FAIL")[0]


def test_half_a_set_of_variables_is_a_failure():
    assert "not WORLD_SIZE" in lines(oarlock("doctor", env={"RANK": 1}, check=False), "FAIL")[0]


@pytest.mark.parametrize(("address", "level"), [("127.0.1.1", "warn"), ("192.0.2.1", "ok")])
def test_a_hostname_that_resolves_to_loopback_is_pointed_out(monkeypatch, address, level):
    monkeypatch.setattr(net, "resolve", lambda host: [address])
    assert doctor._own_name().level == level


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        ("mlx5_1", ["mlx5_1:1", "mlx5_1:2", "mlx5_10:1"]),
        ("=mlx5_1", ["mlx5_1:1", "mlx5_1:2"]),
        ("=mlx5_1:2,mlx5_0:1", ["mlx5_0:1", "mlx5_1:2"]),
        ("^=mlx5_1,mlx5_0", ["mlx5_10:1"]),
        ("^mlx5", []),
    ],
)
def test_filters_are_read_as_nccl_reads_them(setting, kept):
    assert fabric.selected(setting, ["mlx5_0:1", "mlx5_1:1", "mlx5_1:2", "mlx5_10:1"]) == kept


@pytest.mark.parametrize(
    ("variables", "levels"),
    [
        ({}, ["ok"]),
        ({"NCCL_IB_HCA": "mlx5_0"}, ["ok"]),
        ({"NCCL_IB_HCA": "mlx5_1"}, ["FAIL"]),
        ({"NCCL_IB_DISABLE": "1"}, ["warn"]),
        ({"NCCL_SOCKET_IFNAME": "^docker,lo"}, ["ok", "ok"]),
        ({"NCCL_SOCKET_IFNAME": "docker"}, ["ok", "warn"]),
        ({"GLOO_SOCKET_IFNAME": "eth"}, ["ok", "FAIL"]),
    ],
)
def test_variables_are_held_against_the_hardware(tmp_path, monkeypatch, variables, levels):
    for device, state in (("mlx5_0", "4: ACTIVE"), ("mlx5_1", "1: DOWN")):
        (tmp_path / device / "ports/1").mkdir(parents=True)
        (tmp_path / device / "ports/1/state").write_text(state)
    for name in ("NCCL_IB_HCA", "NCCL_IB_DISABLE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, variables.get(name, ""))
    findings = [*fabric.check_infiniband(fabric.infiniband_ports(tmp_path))]
    findings += fabric.check_interfaces(["lo", "eth0", "docker0"], "eth0")
    assert [finding.level for finding in findings] == levels


def test_gpu_builds_and_drivers_are_compared():
    found = {"torch": "2.13", "cuda": None, "rocm": None, "nccl": None, "gpus": []}
    assert "Install a CUDA build" in [*doctor.describe_gpus(found, nvidia_driver=True)][1].text
    build, gpus = doctor.describe_gpus(found | {"rocm": "7.0", "nccl": "2.27", "gpus": ["MI300"]}, nvidia_driver=False)
    assert (build.text, gpus.text) == ("torch 2.13, ROCm 7.0, RCCL 2.27", "GPUs: MI300")
