"""Running a generator on a thread, a bounded way ahead of its consumer."""

import atexit
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Generic, TypeVar

from oarlock.runtime import background, comm

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Iterates over what `produce(stop)` yields, and then raises what it raised. `produce` should heed `stop`.

    With no core to spare, it makes each item only when the consumer waits for one.
    """

    def __init__(self, produce: Callable[[threading.Event], Generator[T, None, None]]) -> None:
        self._stop = threading.Event()
        self._wanted = threading.Event()
        self._queue: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(maxsize=2)
        self._thread = threading.Thread(target=self._run, args=(produce,), name="oarlock-reader", daemon=True)
        self._thread.start()
        # A thread that is still in a kernel when the interpreter ends can crash it, and leaves its filter running.
        atexit.register(self.close)

    def __iter__(self) -> Iterator[T]:
        while True:
            if self._queue.empty():
                self._wanted.set()
            try:
                message = self._queue.get(timeout=0.2)
            except queue.Empty:
                comm.check()
                continue
            if message is None:
                return
            if isinstance(message, BaseException):
                raise message
            yield message[0]

    def close(self) -> None:
        """Stop the thread and whatever it started."""
        atexit.unregister(self.close)
        self._stop.set()
        self._wanted.set()
        with contextlib.suppress(queue.Empty):
            while True:
                self._queue.get_nowait()
        if self._thread is not threading.current_thread():  # The garbage collector runs on any thread.
            self._thread.join(30)

    def _run(self, produce: Callable[[threading.Event], Generator[T, None, None]]) -> None:
        # After `close` has emptied the queue, at most two more messages are put, so no `put` blocks for ever.
        try:
            with contextlib.closing(produce(self._stop)) as items:
                clock = time.perf_counter()
                work = time.thread_time()
                for item in items:
                    # Whether the item took the CPU for over half its time. Waiting for a disk or a filter takes
                    # no core, so that is always done ahead.
                    computes = time.perf_counter() - clock < 2 * (time.thread_time() - work)
                    self._wanted.clear()
                    self._queue.put((item,))
                    if background.cores_are_full and computes and not self._stop.is_set():
                        self._wanted.wait()
                    if self._stop.is_set():
                        break
                    clock = time.perf_counter()
                    work = time.thread_time()
        except BaseException as error:
            self._queue.put(error)
        else:
            self._queue.put(None)
