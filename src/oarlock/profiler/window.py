"""Recording a window of steps."""

import contextlib
import ctypes
import itertools
import json
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from oarlock.errors import ConfigError
from oarlock.log import logger
from oarlock.profiler import job, phases, trace
from oarlock.profiler.record import record
from oarlock.runtime import environment
from oarlock.transport import deadlines

_numbers = itertools.count()
_ERRORS_ONLY = 2


class Profiler:
    """Records a window of steps on every worker and server, as one trace for Perfetto or Chrome.

    Every worker enters it, and worker 0 writes `path` soon after the window ends. The optimizer that
    `fleet.distributed_optimizer` returns counts the steps; any other loop calls `step()`.

    Args:
        skip: Steps to let pass first.
        steps: Steps to record. None is all that are left of the block.
        operators: Also record torch's operators, memory and CUDA kernels, which slows the steps.

    Examples:
        >>> with profiler.Profiler("trace.json", skip=1, steps=2) as window:
        ...     for _ in range(5):
        ...         total = torch.ones(100, 100).sum()
        ...         window.step()  # not needed in a loop that steps our optimizer
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = "trace.json",
        *,
        skip: int = 0,
        steps: int | None = None,
        operators: bool = True,
    ) -> None:
        if not isinstance(skip, int) or skip < 0 or not (steps is None or (isinstance(steps, int) and steps > 0)):
            raise ConfigError(f"Profiler: skip is {skip!r} and steps is {steps!r}; give 0 or more, and 1 or more")
        self.path = Path(path)
        self._skip = skip
        self._steps = steps
        self._operators = operators
        self._torch: Any = None
        self._quiet = contextlib.ExitStack()
        self._seen = 0
        self._number = 0
        self._recording = False
        self._handed_in = False
        self._written = False
        self._by_hand = False

    def __enter__(self) -> Self:
        if any(isinstance(getattr(action, "__self__", None), Profiler) for action in phases.after_step):
            raise ConfigError("another Profiler is open; use one at a time, and none under --profile")
        record.flush()
        self._seen = 0
        self._number = next(_numbers)
        self._handed_in = False
        self._written = False
        self._was_on = record.on
        record.on = True
        phases.after_step.append(self._on_step)
        self._act()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._end(failed=kind is not None and not issubclass(kind, SystemExit))
        if kind is None:
            self._write(deadlines.timeout())

    def step(self) -> None:
        """Count a step. From the first call on, only these calls count."""
        self._by_hand = True
        record.flush()
        self._seen += 1
        self._act()

    def _on_step(self) -> None:
        if not self._by_hand:
            self._seen += 1
            self._act()

    def _act(self) -> None:
        """Start the window, end it or write its trace, whichever is due after the steps seen so far."""
        if self._handed_in:
            self._write(None)
        elif self._seen == self._skip:
            self._start()
        elif self._steps is not None and self._seen == self._skip + self._steps:
            self._hand_in()
            self._write(None)

    def _start(self) -> None:
        if self._operators:
            import torch

            environment.quiet_torch_profiler()
            self._quiet.enter_context(_no_native_warnings(Path(torch.__file__).parent))
            self._torch = torch.profiler.profile(profile_memory=True, record_shapes=True)
            with warnings.catch_warnings(action="ignore"):  # They concern schedules, and we use none.
                self._torch.start()
        self._recording = True
        self._epoch = time.time() - time.perf_counter()
        record.spans = []

    def _end(self, *, failed: bool = False) -> None:
        """Stop, and hand in what there is."""
        record.flush()
        phases.after_step.remove(self._on_step)
        record.on = self._was_on
        if failed:
            self._stop()
        elif not self._handed_in:
            if not self._recording and job.current.index == 0:
                logger.warning("the profiler skips %d steps and saw %d, so its trace is empty", self._skip, self._seen)
            self._hand_in()

    def _stop(self) -> dict[str, Any]:
        if not self._recording:
            return {"spans": [], "events": [], "origin": 0.0}
        spans = record.spans
        record.spans = None
        self._recording = False
        recorded: dict[str, Any] = {}
        if self._torch is not None:
            self._torch.stop()
            self._quiet.close()
            with tempfile.TemporaryDirectory(prefix="oarlock-") as scratch:
                self._torch.export_chrome_trace(str(path := Path(scratch, "trace.json")))
                recorded = json.loads(path.read_text(errors="replace"), strict=False)
                self._torch = None
        # Torch counts microseconds from a moment on the wall clock. This is that moment on our clock.
        origin = recorded.get("baseTimeNanoseconds", 0) / 1e9 - self._epoch
        # The events of its own bookkeeping have a name in place of a process number, and are dropped.
        events = [e for e in recorded.get("traceEvents", ()) if e.get("ph") != "M" and isinstance(e.get("pid"), int)]
        return {"spans": list(spans or ()), "events": events, "origin": origin}

    def _hand_in(self) -> None:
        self._handed_in = True
        job.current.hand_in(self._number, self._stop())
        # In the next step workers wait for each other's parts, and in the one after that for worker 0 to write.
        record.leave_out(2)

    def _write(self, patience: float | None) -> None:
        """On worker 0, write the trace if all its parts have come. After `patience` seconds, write those that have."""
        current = job.current
        if self._written or current.index != 0:
            return
        for _ in deadlines.polls(patience or 0):
            if len(current.parts[self._number]) == current.size:
                break
            current.check()
        else:
            if patience is None:
                return
            missing = [str(index) for index in range(current.size) if index not in current.parts[self._number]]
            logger.warning("the trace lacks worker %s; every worker must enter the Profiler", ", ".join(missing))
        self._written = True
        try:
            trace.write(self.path, current.parts.pop(self._number))
        except OSError as error:  # Training is worth more than its trace.
            logger.warning("cannot write the trace to %s: %s", self.path, error.strerror)
        else:
            logger.info("wrote %s; open it in Perfetto or chrome://tracing", self.path)


@contextlib.contextmanager
def _no_native_warnings(torch_folder: Path) -> Iterator[None]:
    """Torch's allocator warns when it frees a tensor that is older than the window, as every training loop does.

    Only torch's C++ log level silences that, and once torch is imported there is no other way to set it.
    """
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL(str(torch_folder / "lib" / "libc10.so")), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):  # Another build of torch, which may then warn.
        level = ctypes.c_int()
    before = level.value
    level.value = max(level.value, _ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = before
