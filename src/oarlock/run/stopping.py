"""Turns SIGTERM and Ctrl-C into a request to stop, which the run acts on between steps or while it waits for data."""

import contextlib
import contextvars
import dis
import inspect
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from types import FrameType
from typing import Any, TypeVar

import torch

from oarlock.errors import ConfigError
from oarlock.runtime import comm, headroom
from oarlock.runtime.world import world
from oarlock.transport.wire import Message

T = TypeVar("T")

# Stands for a signal that went to a server, and to no worker. Python ignores this one, so it cannot be a real one.
SERVER_LEAVING = signal.SIGPIPE
_POLL_SECONDS = 0.2
# The handlers that ours stand in for.
_replaced: dict[int, Any] = {}


def _restore_handlers() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


# SIGTERM must still end a forked child, such as a pool's.
os.register_at_fork(after_in_child=_restore_handlers)


class StopRequest:
    """Whether the run has been asked to stop. `signal` is the one that this worker has had, or has been told of."""

    def __init__(self) -> None:
        self.signal: int | None = None
        headroom.shortage = None
        if world.peers is not None:
            world.peers.listener.add({"stop": self._on_message})

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        if _replaced or not _on_main_thread():  # An outer loop is catching them already, or nothing can.
            yield
            return
        for number in (signal.SIGTERM, signal.SIGINT):
            if signal.getsignal(number) != signal.SIG_IGN:
                _replaced[number] = signal.signal(number, self._on_signal) or signal.SIG_DFL
        try:
            yield
        finally:
            if _on_main_thread():  # An abandoned generator can be collected on any thread.
                _restore_handlers()

    def note_server_leaving(self) -> None:
        self.signal = self.signal or SERVER_LEAVING

    def look_for_shortage(self) -> None:
        """A table that is running out of memory stops the run as a signal would."""
        if headroom.shortage is not None:
            self.signal = self.signal or signal.SIGTERM

    def raise_for_shortage(self, step: int) -> None:
        """Raise if it was a table's lack of memory that stopped the run. Every worker calls this."""
        if shortage := next(filter(None, comm.all_gather_json(headroom.shortage, "fleet.Run")), None):
            raise ConfigError(
                f"stopped at step {step} with a checkpoint, because {shortage}. {headroom.ADVICE}, and run again"
            )

    def tell(self, workers: list[int]) -> bool:
        """Pass the request on, and say whether all of them have it."""
        assert world.peers is not None
        answers = world.peers.ask(workers, "stop", Message({"signal": self.signal}))
        return all(isinstance(answer, Message) for answer in answers.values())

    @contextlib.contextmanager
    def telling_all(self) -> Iterator[None]:
        """Within this, a signal to this worker reaches all others, who may be waiting for data without a deadline."""
        others = [index for index in range(comm.size()) if index != comm.index()]
        over = threading.Event()

        def pass_on() -> None:
            while not over.wait(_POLL_SECONDS):
                if self.signal is not None and self.tell(others):
                    return

        if others:
            threading.Thread(target=pass_on, name="oarlock-stop", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def wait_for(self, work: "futures.Future[Any]") -> bool:
        """Wait for as long as `work` takes, and say whether it is done. A signal or a lost worker ends the wait."""
        _set_idle(True)
        try:
            while self.signal is None and not futures.wait([work], _POLL_SECONDS).done:
                comm.check()
        finally:
            _set_idle(False)
        return work.done()

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self.signal = number
        if signal.SIGINT in _replaced:  # From now on, Ctrl-C does what it usually does.
            signal.signal(signal.SIGINT, _replaced[signal.SIGINT])

    def _on_message(self, request: Message) -> Message:
        self.signal = self.signal or request.number("signal", signal.NSIG)
        return Message()


class DaemonThread:
    """Runs calls that may never return. An executor would wait for them when the process exits."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._thread = threading.Thread(target=self._serve, name="oarlock-passes", daemon=True)

    def submit(self, function: Callable[[], T]) -> "futures.Future[T]":
        result: futures.Future[T] = futures.Future()
        context = contextvars.copy_context()

        def call() -> None:
            try:
                result.set_result(context.run(function))
            except BaseException as error:
                result.set_exception(error)

        if not self._thread.is_alive():
            self._thread.start()
        self._calls.put(call)
        return result

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        if self._gpu is not None:  # Each thread has a current device of its own.
            torch.cuda.set_device(self._gpu)
        for call in iter(self._calls.get, None):
            call()


def left_by_break() -> bool:
    """Called in a generator that is being closed: whether its loop ended by `break` or `return`, or by an error.

    Python tells the generator nothing, and many scripts catch their errors. But a `break` drops the iterator with an
    instruction of its own, while an error leaves the loop's frame at the instruction that raised it.
    """
    for caller in inspect.stack(0)[2:]:
        instruction = dis.opname[caller.frame.f_code.co_code[caller.frame.f_lasti]]
        if instruction not in ("YIELD_VALUE", "RESUME"):  # A generator in between, such as tqdm's, is being closed too.
            return instruction in ("POP_TOP", "POP_ITER")
    return False


def _set_idle(idle: bool) -> None:
    """The others wait for an idle worker without a deadline."""
    if world.peers is not None:
        world.peers.idle = idle


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
