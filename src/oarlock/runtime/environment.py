"""Who this process is and who else is there. Besides `transport`, no other module reads the environment."""

import atexit
import contextlib
import dataclasses
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from oarlock.errors import ConfigError
from oarlock.transport.net import join_address, split_address

_TORCH_RANK = ("RANK", "WORLD_SIZE")
_TORCH = (*_TORCH_RANK, "MASTER_ADDR", "MASTER_PORT")
_OURS = ("OARLOCK_WORKERS", "OARLOCK_INDEX")
_PADDLE_JOB = ("TRAINING_ROLE", "PADDLE_PSERVERS_IP_PORT_LIST", "PADDLE_TRAINERS_NUM")
_PADDLE = (*_PADDLE_JOB, "PADDLE_TRAINER_ID")
_PADDLE_COLLECTIVE = ("PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ID")
# Slurm numbers its own steps from here on, and some versions print them as negative.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster:
    """A job's processes, and this one's place among them. `fleet.init` reads it from the environment by default.

    Attributes:
        workers: How many workers the job has.
        index: This process's number among the workers, or among the servers if `role` is "server".
        master: The `host:port` where worker 0 listens and the others find it. Without it they find
            worker 0 through the first server.
        servers: The `host:port` of every parameter server, in the same order for all.
        role: "worker" or "server".
        local_index: This worker's number on its host, which selects its GPU.
    """

    workers: int = 1
    index: int = 0
    master: str | None = None
    servers: Sequence[str] = ()
    role: Literal["worker", "server"] = "worker"
    local_index: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.servers, str):
            raise ConfigError(f"servers is a list of addresses; write [{self.servers!r}]")
        object.__setattr__(self, "servers", tuple(self.servers))
        for address in (*self.servers, *filter(None, [self.master])):
            split_address(address)
        if len(set(self.servers)) < len(self.servers):
            raise ConfigError(f"a server is listed twice in {','.join(self.servers)}")
        if self.role not in ("worker", "server"):
            raise ConfigError(f"role is {self.role!r}; it must be 'worker' or 'server'")
        count = self.workers if self.role == "worker" else len(self.servers)
        if not 0 <= self.index < count:
            raise ConfigError(f"there is no {self.role} {self.index} among {count}; numbers start at 0")
        if self.workers > 1 and self.master is None and not self.servers:
            raise ConfigError(f"{self.workers} workers need a place to meet; set master (OARLOCK_MASTER) to HOST:PORT")


def described() -> bool:
    """Whether a launcher or a scheduler has already said who this process is."""
    return _scheduled() is not None


def current() -> Cluster:
    """The cluster that the environment describes; one lone worker if it describes none."""
    return _scheduled() or Cluster(master=variable("OARLOCK_MASTER"), servers=named_servers())


def _scheduled() -> Cluster | None:
    # The innermost launcher wins: ours may run under torchrun's variables, and torchrun under Slurm's.
    if _any(_OURS):
        return _ours()
    if _any(_TORCH_RANK):
        return _torchrun()
    if _any(_PADDLE):
        return _paddle()
    if _in_slurm_shell():  # Any master that is set there is meant for the steps that the shell starts.
        return None
    if _any(["SLURM_PROCID"]):
        return _slurm()
    # Only a master is set. These raise, and name the variables that are missing.
    if _any(_TORCH):
        return _torchrun()
    if _any(["OARLOCK_MASTER"]):
        return _ours()
    return None


def _in_slurm_shell() -> bool:
    """A batch script and the shell of `salloc` have the variables of a task too, yet run once."""
    if (step := variable("SLURM_STEP_ID")) is None:
        return variable("ENVIRONMENT") == "BATCH"
    return step.startswith("-") or _number("SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP


def _ours() -> Cluster:
    _require(_OURS, "Oarlock")
    return Cluster(
        workers=_number("OARLOCK_WORKERS"),
        index=_number("OARLOCK_INDEX"),
        master=variable("OARLOCK_MASTER"),
        servers=named_servers(),
        local_index=_number("OARLOCK_LOCAL_INDEX"),
    )


def _torchrun() -> Cluster:
    _require(_TORCH, "torchrun")
    # On one host, torchrun names the host. Loopback serves as well and exposes nothing.
    alone = (
        variable("LOCAL_WORLD_SIZE") == variable("WORLD_SIZE") and variable("TORCHELASTIC_USE_AGENT_STORE") == "True"
    )
    return Cluster(
        workers=_number("WORLD_SIZE"),
        index=_number("RANK"),
        master=join_address("127.0.0.1" if alone else os.environ["MASTER_ADDR"], _number("MASTER_PORT")),
        servers=named_servers(),
        local_index=_number("LOCAL_RANK"),
    )


def _paddle() -> Cluster:
    role = variable("TRAINING_ROLE")
    servers = _list("PADDLE_PSERVERS_IP_PORT_LIST")
    workers = _number("PADDLE_TRAINERS_NUM")
    if role == "PSERVER":
        _require((*_PADDLE_JOB, "POD_IP", "PADDLE_PORT"), "Paddle")
        me = join_address(os.environ["POD_IP"], _number("PADDLE_PORT"))
        if me not in servers:
            raise ConfigError(f"POD_IP and PADDLE_PORT give {me}, which PADDLE_PSERVERS_IP_PORT_LIST does not list")
        return Cluster(workers=workers, index=servers.index(me), servers=servers, role="server")
    if role not in (None, "TRAINER"):
        raise ConfigError(f"TRAINING_ROLE is {role!r}; Oarlock knows TRAINER and PSERVER")
    endpoints = _list("PADDLE_TRAINER_ENDPOINTS")
    # Paddle's collective jobs have endpoints and no servers. Only under its Kubernetes operator do they have a role.
    _require(_PADDLE_COLLECTIVE if endpoints and not servers else _PADDLE, "Paddle")
    return Cluster(
        workers=workers,
        index=_number("PADDLE_TRAINER_ID"),
        master=None if servers else endpoints[0],
        servers=servers,
        local_index=_number("PADDLE_RANK_IN_NODE"),
    )


def _slurm() -> Cluster | None:
    _require(("SLURM_PROCID", "SLURM_NTASKS"), "Slurm")
    if _number("SLURM_NTASKS") == 1:
        return None
    nodes = variable("SLURM_STEP_NODELIST") or variable("SLURM_JOB_NODELIST") or variable("SLURM_NODELIST")
    master = variable("OARLOCK_MASTER")
    if master is None:
        if nodes is None and not _any(["MASTER_ADDR"]):
            raise ConfigError("SLURM_PROCID is set but no node list is; run under srun, or set OARLOCK_MASTER")
        # The first host of "a[01-03,07],b2" is a01.
        first = re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes or "").split(",")[0]
        port = _number("MASTER_PORT") or 20000 + (_number("SLURM_JOB_ID") * 16 + _number("SLURM_STEP_ID")) % 10000
        master = join_address(variable("MASTER_ADDR") or first, port)
    return Cluster(
        workers=_number("SLURM_NTASKS"),
        index=_number("SLURM_PROCID"),
        master=master,
        servers=named_servers(),
        local_index=_number("SLURM_LOCALID"),
    )


def variable(name: str) -> str | None:
    """A variable's value, or None if it is unset or empty."""
    return os.environ.get(name) or None


def _any(names: Sequence[str]) -> bool:
    return any(map(variable, names))


def _list(name: str) -> tuple[str, ...]:
    return tuple((variable(name) or "").replace(",", " ").split())


def _number(name: str) -> int:
    text = (variable(name) or "0").strip()
    if not text.isdecimal():
        raise ConfigError(f"{name} is {text!r}; it must be a whole number")
    return int(text)


def _require(names: Sequence[str], family: str) -> None:
    if missing := [name for name in names if not variable(name)]:
        raise ConfigError(
            f"some of the variables that describe a {family} job are set, but not {', '.join(missing)}. "
            f"Set all of {', '.join(names)}, or none to run as one process"
        )


def torchrun_holds(master: str) -> bool:
    """Whether the master's port is taken by the store of torchrun's agent."""
    return variable("TORCHELASTIC_USE_AGENT_STORE") == "True" and split_address(master)[1] == _number("MASTER_PORT")


def named_servers() -> tuple[str, ...]:
    return _list("OARLOCK_SERVERS")


def host_servers() -> tuple[str, ...]:
    """The servers that the launcher started on this host. The workers put the hosts' lists together."""
    return _list("OARLOCK_HOST_SERVERS")


def launcher_restarts() -> int:
    return _number("OARLOCK_RESTARTS")


def replicas() -> int:
    """How many servers hold each shard."""
    if (count := _number("OARLOCK_REPLICAS") or 1) > 2:
        raise ConfigError(f"OARLOCK_REPLICAS is {count}; it must be 1 or 2")
    return count


def ask_for_replicas(count: int) -> None:
    """Apply `--replicas` in a process that another launcher, such as torchrun, has started."""
    os.environ["OARLOCK_REPLICAS"] = str(max(count, replicas()))


def handover_file() -> Path | None:
    """Where the launcher lets this worker leave its state for its own next attempt."""
    return Path(path) if (path := variable("OARLOCK_HANDOVER")) else None


def stopped_hosts_return() -> bool:
    """Whether a scheduler replaces a host that it has stopped with a signal, as Kubernetes does an evicted pod."""
    return variable("OARLOCK_REJOIN") == "1"


def accepts_changed_data() -> bool:
    return variable("OARLOCK_ACCEPT_CHANGED_DATA") == "1"


def shares_memory() -> bool:
    return variable("OARLOCK_SHARED_MEMORY") != "0"


def timers_on() -> bool:
    return variable("OARLOCK_TIMERS") != "0"


def profiled_steps() -> range | None:
    """The steps of this attempt, counted from 1, that go into `trace.json`."""
    if (text := variable("OARLOCK_PROFILE")) is None:
        return None
    match = re.fullmatch(r"([0-9]+)-([0-9]+)", text)
    if match is None or not 0 < int(match[1]) <= int(match[2]):
        raise ConfigError(f"OARLOCK_PROFILE is {text!r}; set it to the first and last step to record, such as 101-120")
    return range(int(match[1]), int(match[2]) + 1)


def ask_for_profile() -> None:
    """For this process and those that it starts. The first step loads kernels, so it is left out."""
    os.environ["OARLOCK_PROFILE"] = variable("OARLOCK_PROFILE") or "2-21"
    profiled_steps()


def quiet_torch_profiler() -> None:
    """It would print a line on every worker as it starts and stops."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def tell_launcher_of_progress() -> None:
    """After a new checkpoint or a failover, the launcher counts its restarts from zero again."""
    if path := variable("OARLOCK_PROGRESS_FILE"):
        with contextlib.suppress(OSError):
            Path(path).touch()


def child_environment(settings: Mapping[str, str], defaults: Mapping[str, str]) -> dict[str, str]:
    """This environment, with `settings` imposed, and `defaults` where the user has set nothing."""
    return {**defaults, **os.environ, **settings}


def threads_are_ours() -> bool:
    """Whether the user has left torch's thread count to us. The launcher marks the one that it chose."""
    return variable("OMP_NUM_THREADS") in (None, variable("OARLOCK_THREADS")) and not variable("MKL_NUM_THREADS")


def most_threads() -> int:
    """A worker's share of this host's cores if the servers had none. It is 0 unless the launcher chose the threads."""
    return _number("OARLOCK_MOST_THREADS")


def malloc_is_tuned() -> bool:
    return _any(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")) or "malloc" in (variable("GLIBC_TUNABLES") or "")


def use_interface(name: str, *, nccl: bool) -> None:
    """Point Gloo, and NCCL if asked, at a network interface, unless the user has chosen one."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    if nccl:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # Without "=", NCCL takes it for a prefix.


@functools.cache
def cache_folder() -> Path:
    """A writable folder for compiled kernels. It holds code, so a shared /tmp is used only if the folder is ours."""
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "oarlock")  # noqa: PTH111
    shared = Path(tempfile.gettempdir(), f"oarlock-cache-{os.getuid()}")
    for folder in (Path(os.environ.get("OARLOCK_CACHE") or user), shared):
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            if folder != shared or (folder.lstat().st_uid == os.getuid() and not folder.lstat().st_mode & 0o022):
                return folder
    private = Path(tempfile.mkdtemp(prefix="oarlock-cache-"))
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    return private
