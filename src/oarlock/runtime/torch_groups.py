"""Torch's process groups, and collectives on them whose waits have our deadlines and name who is missing."""

import ctypes
import datetime
import functools
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from oarlock import errors
from oarlock.runtime import environment, gloo
from oarlock.runtime.background import on_own_thread
from oarlock.transport import deadlines, net
from oarlock.transport.wire import Message

if TYPE_CHECKING:
    from oarlock.runtime.health import Peers

T = TypeVar("T")

_SLICE = datetime.timedelta(seconds=0.2)
_RETURN_SECONDS = 2.0
_SHARED_GPU = (
    "two workers have tensors on the same GPU, which NCCL refuses; this host shows {}. "
    "Start at most one worker for each GPU, or keep the model on the CPU"
)
# Gloo's own timeout cannot name a peer and cannot be extended, so ours must always come first.
_NEVER = datetime.timedelta(days=20)


class TorchGroups:
    def __init__(self, peers: "Peers") -> None:
        self._peers = peers
        # For data and then for roll calls: among all workers, and among each host's first worker.
        self._groups: list[Any] = []
        self._host_groups: list[Any] = []
        self._has_nccl = False

    def connect(self, store: Any, ask_others: Callable[[str, Message], Mapping[int, object]]) -> None:
        """Set up torch.distributed, once the workers have met."""
        if dist.is_initialized():
            raise errors.ConfigError("torch.distributed is already set up; leave that to fleet.init()")
        self._store = store
        members = self._peers.roster.members
        toward = net.split_address(members[-1 if self._peers.index == 0 else 0].address)[0]
        nccl = torch.cuda.is_available() and dist.is_nccl_available()
        if interface := net.interface_of(net.source_address(toward)):
            environment.use_interface(interface, nccl=nccl)
        on_demand = self._peers.roster.store_port is None
        backend = gloo.ON_DEMAND if on_demand else "cpu:gloo,cuda:nccl" if nccl else "gloo"

        def start() -> None:
            # The default group is for torch's own wrappers and for users, and needs Gloo's timeout.
            patience = datetime.timedelta(seconds=deadlines.timeout())
            dist.init_process_group(
                backend, store=store, rank=self._peers.index, world_size=len(members), timeout=patience
            )
            roll_calls = dist.new_group(timeout=_NEVER, backend="gloo" if nccl else backend)
            self._groups = [dist.new_group(timeout=_NEVER), roll_calls]

        self._peers.begin("connecting Gloo", roll_call=False)
        self._await(start, "connecting Gloo")
        if on_demand:
            gloo.offer_to_script(self._peers.listener, ask_others)
        else:
            self.run(functools.partial(dist.all_reduce, torch.zeros(1)), "a first all-reduce")
        gloo.lower_priority()

    def connect_hosts(self, firsts: list[int]) -> None:
        """Make groups of each host's first worker. Every worker calls this."""

        def start() -> None:
            self._host_groups = [dist.new_group(firsts, timeout=_NEVER, backend="gloo") for _ in range(2)]

        self._peers.begin("connecting the hosts", roll_call=False)
        self._await(start, "connecting the hosts")
        gloo.lower_priority()

    def gather_text(self, text: str, what: str) -> list[str]:
        """Every worker's text, through the store, which is slow but needs neither Gloo nor shared memory."""

        def gather() -> list[str]:
            keys = [f"oarlock/{self._peers.begun}/{index}" for index in range(self._peers.size)]
            self._store.set(keys[self._peers.index], text)
            return [self._store.get(key).decode() for key in keys]

        self._peers.begin(what, roll_call=False)
        return self._await(gather, what)

    def run(self, collective: "functools.partial[Any]", what: str, *, roll_call: bool = False) -> None:
        self.start(collective, what, roll_call=roll_call)()

    def start(self, collective: "functools.partial[Any]", what: str, *, roll_call: bool = False) -> Callable[[], None]:
        """Start one of torch's collectives, whose first argument is a tensor or a list of them. The result waits.

        Gloo aborts the process when workers call different collectives. Roll calls are all alike and have a
        group of their own, so a worker that makes one alone only waits, and can say what the others are doing.
        """
        self._peers.begin(what, roll_call=roll_call)
        first = collective.args[0][0] if isinstance(collective.args[0], list) else collective.args[0]
        if first.is_cuda and not self._has_nccl:
            self._connect_nccl(first.device, what)
        for_data, for_roll_calls = self._host_groups if self._peers.is_in_stages else self._groups
        group = for_roll_calls if roll_call else for_data
        if isinstance(group, gloo.OnDemandGroup) and group.connected is None:
            self._await(group.connect, what)
        work = collective(group=group, async_op=True)

        def done() -> bool:
            try:
                return bool(work.wait(_SLICE))
            except RuntimeError:
                return bool(work.is_completed() and work.wait())

        def done_on_gpu() -> bool:
            # A wait that times out would abort NCCL's communicator.
            return any(work.is_completed() for _ in deadlines.polls(_SLICE.total_seconds(), 2e-5)) and bool(work.wait())

        return lambda: self._peers.wait_until(done_on_gpu if first.is_cuda else done, what)

    def close(self) -> None:
        if self._peers.failure is None and dist.is_initialized():
            dist.destroy_process_group()
        elif dist.is_initialized():
            if self._has_nccl:  # Or its watchdog would still be calling CUDA while the process unloads it.
                for group in self._groups:
                    group._get_backend(torch.device("cuda")).abort()
            # Gloo cannot abandon a collective, and destroying the group would wait for it for ever.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object([dist.group.WORLD, *self._groups, *self._host_groups]))

    def _await(self, blocking: Callable[[], T], what: str) -> T:
        result = on_own_thread(blocking)
        self._peers.wait_until(lambda: _done(result), what)
        return result.result()

    def _connect_nccl(self, device: torch.device, what: str) -> None:
        """NCCL connects within its first collective, and that call blocks until every worker has made it."""

        def connect() -> bool:
            torch.cuda.set_device(device)
            try:
                dist.all_reduce(one := torch.ones(1, device=device), group=self._groups[0])
            except dist.DistBackendError as error:
                if "Duplicate GPU" in str(error):
                    return False
                raise
            return bool(one)

        connected = on_own_thread(connect)
        try:
            self._peers.wait_until(lambda: _done(connected), what)
        finally:  # A thread that comes back from NCCL while Python shuts down aborts the process.
            futures.wait([connected], _RETURN_SECONDS)
        if not connected.result():
            self._peers.abort(errors.ConfigError(_SHARED_GPU.format(torch.cuda.device_count())))
        self._peers.check()
        self._has_nccl = True


def _done(result: "Future[Any]") -> bool:
    try:
        result.result(_SLICE.total_seconds())
    except TimeoutError:
        return False
    return True
