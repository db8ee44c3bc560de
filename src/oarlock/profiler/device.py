"""CUDA's side of timing. All of it does nothing in a process that has had no tensor on a GPU."""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from oarlock.profiler.record import record

_pending: collections.deque[tuple[Any, Callable[[], None]]] = collections.deque()
_captures = 0
_capture_lock = threading.Lock()
_had_tensors = False


def in_use() -> Any:
    """`torch.cuda` if events can be recorded now, and otherwise None."""
    global _had_tensors
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not getattr(cuda, "_initialized", False):
        return None
    if not cuda.is_initialized():  # A forked child, such as a loader's, keeps the flag but cannot use CUDA.
        return None
    # Torch's Adam sets CUDA up even for a model on the CPU, so only a tensor counts as use.
    _had_tensors = _had_tensors or cuda.memory_stats_as_nested_dict()["allocation"]["all"]["allocated"] > 0
    return cuda if _had_tensors and not cuda.is_current_stream_capturing() else None


def event(cuda: Any) -> Any:
    """A mark that the current stream stamps when it gets there."""
    made = cuda.Event(enable_timing=True)
    made.record()
    return made


def seconds(first: Any, last: Any, on_host: float) -> float:
    """The time between two events, or `on_host` if one is None or they are on different GPUs."""
    if first is not None and last is not None:
        with contextlib.suppress(RuntimeError):
            return float(first.elapsed_time(last)) / 1000
    return on_host


def when_stamped(last: Any, action: Callable[[], None]) -> None:
    """Run `action` at some later call, once the GPU has passed `last`. The host is not made to wait."""
    with record.lock:
        _pending.append((last, action))
        while _pending and _pending[0][0].query():
            _pending.popleft()[1]()


def _wait_for_all() -> None:
    with record.lock:
        while _pending:
            last, action = _pending.popleft()
            last.synchronize()
            action()


record.flushes.append(_wait_for_all)


@contextlib.contextmanager
def cuda_capture() -> Iterator[None]:
    """Run the CUDA profiler for this block only. Regions may nest, and without a GPU they do nothing.

    Start the script under `nsys profile --capture-range=cudaProfilerApi` or `ncu --profile-from-start off`.

    Examples:
        >>> with profiler.cuda_capture():
        ...     torch.ones(3).sum()
        tensor(3.)
    """
    import torch

    if not torch.cuda.is_available():
        yield
        return
    _count_capture(torch.cuda, 1)
    try:
        yield
    finally:
        _count_capture(torch.cuda, -1)


def _count_capture(cuda: Any, change: int) -> None:
    global _captures
    with _capture_lock:
        if _captures == 0 or _captures + change == 0:  # The outermost region begins or ends.
            cuda.synchronize()  # So that the capture holds this block's kernels, all of them and no others.
            (cuda.profiler.start if change > 0 else cuda.profiler.stop)()
        _captures += change
