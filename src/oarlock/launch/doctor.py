"""Finding out why a cluster would not start. It contacts only the addresses that the job would."""

import contextlib
import importlib.metadata
import json
import platform
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from oarlock.errors import OarlockError
from oarlock.launch import fabric
from oarlock.launch.fabric import Finding
from oarlock.launch.layout import Layout
from oarlock.launch.supervisor import run_with_restarts
from oarlock.runtime import environment
from oarlock.runtime.environment import Cluster
from oarlock.transport import deadlines, net, security
from oarlock.transport.caller import Caller, Unreached
from oarlock.transport.wire import Message


def examine(layout: Layout, seconds: float) -> Iterator[Finding]:
    """Check this host's part in the job that `layout` describes, or else the environment."""
    packages = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("oarlock", "numba", "numpy"))
    yield Finding("ok", f"Python {platform.python_version()}, {packages}")
    try:
        deadlines.timeout()
        security.tls_for_listening()
        security.tls_for_calling()
        scheduled = layout.nnodes == 1 and environment.described()
        size = layout.nnodes * layout.workers
        first = layout.node_rank * layout.workers
        servers = environment.named_servers()
        me = (
            environment.current()
            if scheduled
            else Cluster(workers=size, index=first, master=layout.master or "127.0.0.1:0", servers=servers)
        )
    except OarlockError as error:
        yield Finding("FAIL", str(error))
        return
    findings = [*_network(me, several_hosts=layout.nnodes > 1), *fabric.check_infiniband(fabric.infiniband_ports())]
    yield from findings
    for index, address in enumerate(me.servers):
        if me.role == "worker" or index != me.index:
            yield _server(index, address)
    if me.role == "server":
        return
    if any(finding.level == "FAIL" for finding in findings):
        yield Finding("warn", "no all-reduce was tried; mend the failures above first")
        return
    if scheduled and me.workers > 1:
        yield from _torch(None, seconds)
    else:  # A job of one worker has no all-reduce of its own, so two workers try one.
        yield from _torch(layout if size > 1 else Layout(workers=2), seconds)


def _network(me: Cluster, *, several_hosts: bool) -> Iterator[Finding]:
    stats = psutil.net_if_stats()
    addresses = {
        name: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for name, entries in psutil.net_if_addrs().items()
        if name in stats and stats[name].isup
    }
    up = [name for name in addresses if addresses[name]]
    yield Finding("ok", f"interfaces: {', '.join(f'{name} {addresses[name][0]}' for name in up)}")
    yield _own_name()
    routed = None
    if me.role == "server" or me.master is not None:
        whom, address = (
            ("this server", me.servers[me.index]) if me.role == "server" else ("the master", me.master or "")
        )
        host, port = net.split_address(address)
        try:
            target = net.resolve(host)[0]
            source = net.source_address(host)
        except OSError as error:
            yield Finding("FAIL", f"cannot reach {whom}, {address}: {error}")
        else:
            routed = None if net.is_loopback(source) else net.interface_of(source)
            if net.is_loopback(target) and (several_hosts or host not in ("localhost", target)):
                advice = "If the job has other hosts they cannot reach it; use this host's real address"
                yield Finding("warn", f"{whom}, {host}, is the loopback address {target}. {advice}")
            elif port:
                yield Finding("ok", f"{whom}, {host}, is {target}, reached from {source}")
            if port and (me.role == "server" or (me.index == 0 and not environment.torchrun_holds(address))):
                yield _port(whom, target, port)
            if routed is not None and security.token() is None:
                yield Finding("warn", "OARLOCK_TOKEN is not set. A job with tables on several hosts needs it on all")
    yield from fabric.check_interfaces(up, routed)


def _own_name() -> Finding:
    name = socket.gethostname()
    advice = "Oarlock does not rely on it, but do not give it as the master of a job on several hosts"
    try:
        address = net.resolve(name)[0]
    except OSError:
        return Finding("warn", f"this host's name, {name}, does not resolve. {advice}")
    if net.is_loopback(address):
        return Finding("warn", f"this host's name, {name}, resolves to loopback ({address}; see /etc/hosts). {advice}")
    return Finding("ok", f"this host's name, {name}, resolves to {address}")


def _port(whom: str, address: str, port: int) -> Finding:
    if not net.is_local(address):
        return Finding("warn", f"{whom} should run here, but {address} is not this host's. Is this the right host?")
    try:
        socket.create_server((address, port), family=net.family(address)).close()
    except OSError as error:
        return Finding("FAIL", f"cannot listen on port {port}: {error.strerror}. Stop what uses it, or choose another")
    return Finding("ok", f"port {port} is free")


def _server(index: int, address: str) -> Finding:
    with contextlib.closing(Caller(f"server {index}", address)) as caller:
        try:
            busy = caller.attempt("notice", Message(), 5).fields["in_use"]
        except Unreached as cause:
            return Finding(
                "FAIL", f"{caller.whom}: {cause}. A server is started by `oarlock server --listen HOST:PORT`"
            )
        except OarlockError as error:
            return Finding("FAIL", str(error))
        if busy:
            return Finding("warn", f"{caller.whom} is serving a job. Another would wait for it to end")
        return Finding("ok", f"{caller.whom} answers")


def _torch(layout: Layout | None, seconds: float) -> Iterator[Finding]:
    """Try an all-reduce between the workers of `layout`, or without one, as the worker that a scheduler started."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        command = ["-m", "oarlock.launch.probe", str(report), str(seconds)]
        if layout is not None:
            run_with_restarts(command, layout)
        else:
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run([sys.executable, *command], timeout=60 + 4 * seconds, check=False)
        found = json.loads(report.read_text()) if report.exists() else None
    if found is None:
        yield Finding("FAIL", "the trial all-reduce crashed or hung; see the messages above")
        return
    yield from describe_gpus(found, nvidia_driver=Path("/proc/driver/nvidia").exists())
    if "error" in found:
        advice = "Run the doctor on all hosts at once, and open all TCP ports between them"
        yield Finding("FAIL", f"all-reduce: {found['error']}. {advice}")
        return
    yield Finding("ok", f"an all-reduce between {found['workers']} workers works on {' and '.join(found['devices'])}")
    if found["gpus"] and "cuda" not in found["devices"]:
        yield Finding("warn", f"NCCL was not tried: it needs a GPU for each of these {found['workers']} workers")
    if len(found["torches"]) > 1:
        yield Finding("FAIL", f"the workers have torch {' and '.join(found['torches'])}. Install one version on all")


def describe_gpus(found: dict[str, Any], *, nvidia_driver: bool) -> Iterator[Finding]:
    platform_name, library = (f"ROCm {found['rocm']}", "RCCL") if found["rocm"] else (f"CUDA {found['cuda']}", "NCCL")
    for_gpus = found["rocm"] or found["cuda"]
    build = f"{platform_name}, {library} {found['nccl'] or 'absent'}" if for_gpus else "built for CPUs"
    yield Finding("ok", f"torch {found['torch']}, {build}")
    if found["gpus"]:
        yield Finding("ok", f"GPUs: {', '.join(found['gpus'])}")
    elif for_gpus and nvidia_driver:
        advice = "Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows a driver new enough"
        yield Finding("warn", f"this host has an NVIDIA driver, but torch sees no GPU. {advice}")
    elif nvidia_driver:
        yield Finding("warn", "this host has an NVIDIA driver, but torch is built for CPUs. Install a CUDA build")
    else:
        yield Finding("ok", "no GPU, so workers use Gloo")
