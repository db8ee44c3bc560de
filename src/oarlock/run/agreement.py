"""Agreeing on a step at which all workers checkpoint, without any wait in an ordinary step.

A thread on worker 0 asks every worker for the first step that it has not finished ("hold"), and tells all the
largest of the answers ("release"). Between the two messages, a few milliseconds, workers do not finish that step.
"""

import threading
import time
from collections.abc import Callable

from oarlock.errors import PeerError
from oarlock.run.stopping import StopRequest
from oarlock.runtime import comm
from oarlock.runtime.world import world
from oarlock.transport import deadlines
from oarlock.transport.wire import Message

# A worker goes on if the second message has not come by then.
_HOLD_SECONDS = 30.0


class StepAgreement:
    def __init__(self, stop: StopRequest) -> None:
        self._stop = stop
        self._changed = threading.Condition()
        self._next_step = 0
        self._held_until = 0.0
        self._agreed_step: int | None = None
        self._asking: threading.Thread | None = None
        self._told_first_worker = False
        if world.peers is not None:
            world.peers.listener.add({"hold": self._on_hold, "release": self._on_release})

    def finish_step(self, step: int, *, wanted: bool) -> bool:
        """Say whether all workers checkpoint at this step. `wanted`, on worker 0, asks for such a step soon."""
        stopping = self._stop.signal is not None
        if world.peers is None:
            return wanted or stopping
        with self._changed:
            while (left := self._held_until - time.monotonic()) > 0:
                self._changed.wait(left)
            self._next_step = step + 1
            if self._agreed_step is not None:
                reached = step >= self._agreed_step
                if reached:
                    self._agreed_step = None
                return reached
        if comm.index() == 0 and (wanted or stopping):
            self._ask_in_background(self._agree)
        elif stopping and not self._told_first_worker:
            self._ask_in_background(self._tell_first_worker)
        return False

    def _ask_in_background(self, ask: Callable[[], None]) -> None:
        if self._asking is None or not self._asking.is_alive():
            self._asking = threading.Thread(target=ask, name="oarlock-agreement", daemon=True)
            self._asking.start()

    def _tell_first_worker(self) -> None:
        self._told_first_worker = self._stop.tell([0])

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
                self._agreed_step = request.fields["step"]
            self._changed.notify_all()
        return Message()


def check_same_pass(description: str) -> None:
    """A folder that arrives late can reach two hosts in different orders. A restart puts that right."""
    first, *others = comm.all_gather_json(description, "the next pass")
    for index, theirs in enumerate(others, 1):
        if theirs != first:
            raise PeerError(f"worker 0 has {first} and worker {index} has {theirs}; give all workers the same names")
