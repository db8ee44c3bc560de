"""Which processes this host runs, and what each is told."""

import contextlib
import dataclasses
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from oarlock.errors import ConfigError
from oarlock.runtime import environment
from oarlock.runtime.tuning import cores
from oarlock.transport import deadlines, net, security

# A worker makes this file when the job has got further than its last restart.
PROGRESS = "progress"


@dataclasses.dataclass(frozen=True)
class Layout:
    """`workers` and `servers` count this host's. Every host runs the same number of workers."""

    workers: int = 1
    servers: int = 0
    nnodes: int = 1
    node_rank: int = 0
    master: str | None = None
    max_restarts: int = 3
    replicas: int = 1

    def __post_init__(self) -> None:
        for name, least in (("workers", 1), ("servers", 0), ("nnodes", 1), ("node_rank", 0), ("max_restarts", 0)):
            if getattr(self, name) < least:
                raise ConfigError(f"--{name.replace('_', '-')} is {getattr(self, name)}; it must be {least} or more")
        if self.replicas not in (1, 2):
            raise ConfigError(f"--replicas is {self.replicas}; it must be 1 or 2")
        if self.replicas > 1 and self.nnodes == 1 and max(self.servers, len(environment.named_servers())) < 2:
            raise ConfigError("--replicas 2 keeps each shard on two servers; add --servers 2, or more")
        if self.node_rank >= self.nnodes:
            raise ConfigError(
                f"--node-rank is {self.node_rank}; with --nnodes {self.nnodes} it runs from 0 to {self.nnodes - 1}"
            )
        if self.master is not None:
            net.split_address(self.master)
        elif self.nnodes > 1:
            raise ConfigError(
                "several hosts need --master HOST:PORT: the host with --node-rank 0, and a free port on it"
            )


class Role(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str]


@contextlib.contextmanager
def roles(command: Sequence[str], layout: Layout, scratch: Path) -> Iterator[list[Role]]:
    """This host's processes, which may leave files in `scratch`. Their ports stay reserved within the block."""
    # A bad value should be reported once, not by every process.
    deadlines.timeout()
    deadlines.silence()
    if layout.servers and (named := environment.named_servers()):
        raise ConfigError(f"OARLOCK_SERVERS names running servers ({','.join(named)}); unset it or drop --servers")
    settings = {
        "OARLOCK_WORKERS": str(layout.workers * layout.nnodes),
        "OARLOCK_REPLICAS": str(layout.replicas),
        "OARLOCK_PROGRESS_FILE": str(scratch / PROGRESS),
    }
    host = "127.0.0.1"
    if layout.nnodes > 1 and layout.servers and layout.master is not None:
        host = net.await_source_address("worker 0", layout.master)
        security.require_token(host, "this host's servers")
    elif layout.nnodes == 1 and security.token() is None and not environment.named_servers():
        # Loopback is open to every user of the host, and nobody outside this job needs to get in.
        settings["OARLOCK_TOKEN"] = secrets.token_hex(32)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(_reserved(host)) for _ in range(layout.servers)]
        settings["OARLOCK_MASTER"] = layout.master or stack.enter_context(_reserved(host))
        settings["OARLOCK_HOST_SERVERS"] = ",".join(servers)
        defaults = _threads(layout)
        first = layout.node_rank * layout.workers
        planned = [
            Role(f"server-{k}", ["--server", address], environment.child_environment(settings, defaults))
            for k, address in enumerate(servers)
        ]
        for k in range(layout.workers):
            own = settings | {
                "OARLOCK_INDEX": str(first + k),
                "OARLOCK_LOCAL_INDEX": str(k),
                "OARLOCK_HANDOVER": str(scratch / f"handover-{k}"),
            }
            planned.append(Role(f"worker-{first + k}", list(command), environment.child_environment(own, defaults)))
        yield planned


@contextlib.contextmanager
def _reserved(host: str) -> Iterator[str]:
    """An address with a free port, which is kept for the process that will listen there.

    Our socket is bound but not listening. So the system never hands the port out at random, yet lets a listener
    bind it by number.
    """
    with socket.socket(net.family(host)) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        address = net.join_address(host, holder.getsockname()[1])
        if os.uname().sysname != "Linux":  # Only Linux lets the second socket in.
            holder.close()
        yield address


def _threads(layout: Layout) -> dict[str, str]:
    """Share out the cores. An OpenMP thread that spins beside another process slows both several times over."""
    threads = str(max((cores() - layout.servers) // layout.workers, 1))
    variables = {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
    if environment.threads_are_ours():
        variables["OARLOCK_THREADS"] = threads
        variables["OARLOCK_MOST_THREADS"] = str(cores() // layout.workers)
    return variables
