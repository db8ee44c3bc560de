"""Agreeing on a step at which all workers stop to checkpoint, without any wait in an ordinary step.

A thread on worker 0 asks every worker for the first step that it has not finished, and tells all the
latest of the answers. Between the two messages, a few milliseconds, workers do not finish that step.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from oarlock.runtime import comm
from oarlock.runtime.world import world
from oarlock.transport import deadlines
from oarlock.transport.wire import Message

T = TypeVar("T")

# A worker goes on if the second message has not come by then.
_HOLD_SECONDS = 30.0


# The handlers that ours stand in for. A forked child, such as a pool's, gets them back, or SIGTERM could not end it.
_replaced: dict[signal.Signals, Any] = {}


def _restore_in_child() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        signal.signal(number, handler or signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_in_child)


class _Woken(BaseException):
    """A signal has interrupted a wait for the next pass."""


class Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._next_step = 0
        self._held_until = 0.0
        self._target: int | None = None
        self._asking = threading.Lock()
        # The signal that asked this worker, or one that told us of it, to stop.
        self.signal: int | None = None
        self._told = False
        self._idle = False
        if world.peers is not None:
            world.peers.listener.add({"hold": self._on_hold, "release": self._on_release, "stop": self._on_stop})

    def arrive(self, step: int, *, wanted: bool) -> bool:
        """Report a finished step, and say whether all workers meet at it. `wanted` counts on worker 0."""
        if world.peers is None:
            return wanted or self.signal is not None
        with self._changed:
            while (left := self._held_until - time.monotonic()) > 0:
                self._changed.wait(left)
            self._next_step = step + 1
            if self._target is not None:
                if due := step >= self._target:
                    self._target = None
                return due
        if comm.index() == 0 and (wanted or self.signal is not None):
            self._in_background(self._agree)
        elif self.signal is not None and not self._told:
            self._in_background(self._tell_first)
        return False

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn SIGTERM and Ctrl-C into a request to stop."""
        numbers = [
            number
            for number in (signal.SIGTERM, signal.SIGINT)
            if _on_main_thread() and signal.getsignal(number) not in (signal.SIG_IGN, self._on_signal)
        ]
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        _replaced.update(previous)
        try:
            yield
        finally:
            for number, handler in previous.items():
                _replaced.pop(number, None)
                if _on_main_thread():  # An abandoned generator can be collected on any thread.
                    signal.signal(number, handler or signal.SIG_DFL)

    def wait_for(self, function: Callable[[], T], instead: T) -> T:
        """Call `function`, which may wait for hours, unless a signal or, when `listening`, a failure comes first."""
        with contextlib.suppress(_Woken):
            try:
                self._set_idle(True)
                if self.signal is None:
                    return function()
            finally:
                self._set_idle(False)
        comm.check()
        return instead

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Make any worker's signal or failure end every worker's `wait_for`.

        That wait is in the user's code, which only a signal can interrupt. SIGURG is otherwise ignored.
        """
        if (peers := world.peers) is None or not _on_main_thread():
            yield
            return
        over, main = threading.Event(), threading.get_ident()

        def listen() -> None:
            while not over.wait(0.2):
                if self.signal is not None:
                    peers.ask(set(range(peers.size)) - {peers.index}, "stop", Message({"signal": self.signal}))
                if self._idle and (self.signal is not None or peers.failure is not None):
                    signal.pthread_kill(main, signal.SIGURG)

        previous = signal.signal(signal.SIGURG, self._wake)
        threading.Thread(target=listen, name="oarlock-idle", daemon=True).start()
        try:
            yield
        finally:
            over.set()
            signal.signal(signal.SIGURG, previous or signal.SIG_DFL)

    def _set_idle(self, idle: bool) -> None:
        self._idle = idle
        if world.peers is not None:
            world.peers.idle = idle

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self.signal is not None:
            raise KeyboardInterrupt
        self.signal = number
        self._wake()

    def _wake(self, *_: object) -> None:
        if self._idle and (self.signal is not None or (world.peers and world.peers.failure)):
            self._set_idle(False)
            raise _Woken

    def _in_background(self, function: Callable[[], None]) -> None:
        def run() -> None:
            try:
                function()
            finally:
                self._asking.release()

        if self._asking.acquire(blocking=False):
            threading.Thread(target=run, name="oarlock-gate", daemon=True).start()

    def _tell_first(self) -> None:
        assert world.peers is not None
        self._told = isinstance(world.peers.ask([0], "stop", Message({"signal": self.signal}))[0], Message)

    def _agree(self) -> None:
        assert world.peers is not None
        others = list(range(1, comm.size()))
        held = [self._on_hold(Message()), *world.peers.ask(others, "hold", Message()).values()]
        steps = [answer.fields["step"] for answer in held if isinstance(answer, Message)]
        decision = Message({"step": max(steps) if len(steps) == len(held) else None})
        self._on_release(decision)
        if decision.fields["step"] is None:
            world.peers.ask(others, "release", decision)
            time.sleep(_HOLD_SECONDS)  # Someone is frozen. The rest can train while we wait to try again.
            return
        # A decision must reach everyone, or those that have it would wait for the rest in vain.
        for _ in deadlines.polls(deadlines.timeout(), 0.2):
            answers = world.peers.ask(others, "release", decision)
            others = [index for index, answer in answers.items() if not isinstance(answer, Message)]
            if not others or world.peers.failure is not None:
                return

    def _on_hold(self, _: Message) -> Message:
        with self._changed:
            self._held_until = time.monotonic() + _HOLD_SECONDS
            return Message({"step": self._next_step})

    def _on_release(self, request: Message) -> Message:
        with self._changed:
            self._held_until = 0.0
            # A repeat of a decision that we have acted on must not count again.
            if request.fields.get("step") is not None and request.field("step", int) >= self._next_step:
                self._target = request.fields["step"]
            self._changed.notify_all()
        return Message()

    def _on_stop(self, request: Message) -> Message:
        self.signal = self.signal or request.number("signal", signal.NSIG)
        return Message()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
