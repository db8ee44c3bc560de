"""The user's own timers."""

import contextvars
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar, cast

from oarlock.errors import ConfigError
from oarlock.profiler import device
from oarlock.profiler.record import Span, add, record

F = TypeVar("F", bound=Callable[..., Any])

# A service that starts a thread for each request must not grow the record for ever.
_MOST_THREADS = 256


@dataclasses.dataclass(slots=True)
class _Open:
    timer: "timer"
    start: float
    event: Any
    inside: float = 0.0


# Each thread and each asyncio task has its own.
_open: contextvars.ContextVar[tuple[_Open, ...]] = contextvars.ContextVar("open_timers", default=())


class timer:
    """Times a block, or every call of a function, under a name. Timers nest, and any thread may use them.

    Once the process has had a CUDA tensor, a timer gives the time that the current stream took over the block,
    and is an NVTX range too. `cuda=False` keeps it to the host's clock.

    Examples:
        >>> profiler.reset()
        >>> @profiler.timer("parse")
        ... def parse(text):
        ...     return text.split()
        >>> with profiler.timer("prepare"):
        ...     words = parse("a b"), parse("c")
        >>> profiler.stats()["parse"].count
        2
        >>> profiler.stats(by="worker", sort="mean")["worker 0", "prepare"].count
        1
    """

    __slots__ = ("_cuda", "_name")

    def __init__(self, name: str, *, cuda: bool = True) -> None:
        if not isinstance(name, str):
            raise ConfigError('a timer needs a name: write profiler.timer("name")')
        self._name = name
        self._cuda = cuda

    def __enter__(self) -> None:
        if record.on:
            event = None
            if self._cuda and (cuda := device.in_use()) is not None:
                cuda.nvtx.range_push(self._name)
                event = device.event(cuda)
            _open.set((*_open.get(), _Open(self, perf_counter(), event)))

    def __exit__(self, *_: object) -> None:
        if not (stack := _open.get()):
            return
        end = perf_counter()
        at = len(stack) - 1
        while stack[at].timer is not self:  # A generator can be suspended inside a timer.
            if (at := at - 1) < 0:
                return
        _open.set(stack[:at] + stack[at + 1 :])
        mine = stack[at]
        outer = stack[at - 1] if at else None
        thread = threading.current_thread().name
        if record.spans is not None:
            record.spans.append(Span(f"timers of {thread}", self._name, mine.start, end))
        if mine.event is None or (cuda := device.in_use()) is None:
            self._count(thread, mine, outer, end - mine.start)
            return
        cuda.nvtx.range_pop()
        last = device.event(cuda)
        device.when_stamped(
            last, lambda: self._count(thread, mine, outer, device.seconds(mine.event, last, end - mine.start))
        )

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{function.__name__} is a generator, so a call does no work; time a block inside it")
        return cast(F, call_async if inspect.iscoroutinefunction(function) else call)

    def _count(self, thread: str, mine: _Open, outer: _Open | None, seconds: float) -> None:
        with record.lock:
            if outer is not None:
                outer.inside += seconds
            if thread not in record.timers and len(record.timers) >= _MOST_THREADS:
                thread = "other threads"
            add(record.timers.setdefault(thread, {}), self._name, seconds, max(seconds - mine.inside, 0.0))
