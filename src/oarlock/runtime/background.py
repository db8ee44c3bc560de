"""Whether other threads may work beside the one that trains, and the thread that prepares its next steps."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Set when torch has a thread on every core. A background thread would then delay one of them while the rest wait
# for it, which costs several times more than doing the work on the training thread.
cores_are_full = False


def set_cores_full(value: bool) -> None:
    global cores_are_full
    finish()  # Or work that now runs at once could overtake what is still queued.
    cores_are_full = value


def start(work: Callable[[], T]) -> "Future[T]":
    """Do `work` after all that was started before it: on the background thread, or at once if no core is free."""
    if not cores_are_full:
        try:
            return _thread().submit(work)
        except RuntimeError:  # Pools take no work once the script has ended, though its exit hooks may yet evaluate.
            _thread().shutdown()
    done: Future[T] = Future()
    try:
        done.set_result(work())
    except Exception as error:
        done.set_exception(error)
    return done


def finish() -> None:
    """Wait for all that has been started."""
    if _thread.cache_info().currsize:
        start(lambda: None).result()


def on_own_thread(function: Callable[..., T], *arguments: object) -> "Future[T]":
    """Run on a daemon thread, which unlike a pool's cannot hold up the process's exit."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(function(*arguments))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


@functools.cache
def _thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "oarlock-background")


# A child has no such thread, so it must not inherit a table in the midst of a step.
os.register_at_fork(before=finish, after_in_child=_thread.cache_clear)
