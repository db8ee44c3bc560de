"""Carrying the profiler's records between workers, and what a job's end prints and writes.

They go by remote calls, and not by collectives, so that looking at timings can never hang or reorder a job.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from oarlock.log import logger
from oarlock.profiler import Profiler, job, trace, verdict
from oarlock.profiler.phases import STEP
from oarlock.profiler.record import record
from oarlock.runtime import comm, environment
from oarlock.runtime.world import world
from oarlock.transport.wire import Message

_CLOCK_READINGS = 8


class Profiling(job.Job):
    def __init__(self, settings: Callable[[], dict[str, Any]]) -> None:
        super().__init__()
        self._settings = settings
        self.index = comm.index()
        self.size = comm.size()
        self._final_records: dict[int, dict[str, Any]] = {}
        self._has_run = False
        if world.peers is not None:
            handlers = {"clock": self._on_clock, "record": self._on_record, "final_record": self._on_final_record}
            world.peers.listener.add(handlers | {"trace_part": self._on_part})
        job.current = self
        self._window: Profiler | None = None
        if (steps := environment.profiled_steps()) is not None:
            self._window = Profiler(Path("trace.json").absolute(), skip=steps.start - 1, steps=len(steps)).__enter__()

    def use_folder(self, folder: Path) -> None:
        self._has_run = True
        if self._window is not None:
            self._window.path = folder.absolute() / "trace.json"

    def snapshots(self) -> dict[int, dict[str, Any]]:
        known = super().snapshots() | self._final_records
        if world.peers is not None and (others := sorted(set(range(self.size)) - known.keys())):
            for index, answer in world.peers.ask(others, "record", Message()).items():
                if isinstance(answer, Message):
                    known[index] = _unpacked(answer)
                elif index not in self._final_records:
                    logger.warning("the timings lack worker %d: %s", index, answer)
        return dict(sorted((known | self._final_records).items()))

    def hand_in(self, window: int, part: dict[str, Any]) -> None:
        if world.peers is None or self.index == 0:
            super().hand_in(window, part)
            return
        first = world.peers.caller(0)
        # Worker 0 reads its clock between our two readings, so each call narrows the bounds on the clocks' offset.
        low = -math.inf
        high = math.inf
        for _ in range(_CLOCK_READINGS):
            asked = perf_counter()
            theirs = first.call("clock", Message()).fields["now"]
            answered = perf_counter()
            low = max(low, theirs - answered)
            high = min(high, theirs - asked)
        part |= {"offset": trace.offset_within(low, high)}
        first.call("trace_part", _packed(part, window=window, worker=self.index))

    def check(self) -> None:
        comm.check()

    def settings(self) -> dict[str, Any]:
        return self._settings()

    def leave(self) -> None:
        """This worker's script has ended well."""
        if self._window is not None:
            self._window._end()
        if world.peers is not None and self.index:
            world.peers.tell(0, "final_record", _packed(record.snapshot(), worker=self.index))

    def conclude(self) -> None:
        """Write the trace and log the verdict. Called on worker 0, once the others have left."""
        if self._window is not None:
            self._window._write(0)
        record.flush()
        wanted = self._has_run or self._window is not None
        if wanted and STEP in record.phases and len(self._final_records) == self.size - 1:
            logger.info("%s", verdict())

    def _on_clock(self, _: Message) -> Message:
        return Message({"now": perf_counter()})

    def _on_record(self, _: Message) -> Message:
        return _packed(record.snapshot())

    def _on_final_record(self, request: Message) -> Message:
        self._final_records[request.number("worker", self.size)] = _unpacked(request)
        return Message()

    def _on_part(self, request: Message) -> Message:
        window = request.field("window", int)
        worker = request.number("worker", self.size)
        self.parts.setdefault(window, {})[worker] = _unpacked(request)
        return Message()


def _packed(content: dict[str, Any], **fields: int) -> Message:
    """As an array, since a trace is too long for a message's header."""
    return Message(fields, {"json": np.frombuffer(json.dumps(content).encode(), np.uint8)})


def _unpacked(message: Message) -> dict[str, Any]:
    return dict(json.loads(message.arrays["json"].tobytes()))
