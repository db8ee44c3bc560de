"""Working on a few pieces of a stream at once, so that reading, checking and storing need not take turns."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def overlapped(function: Callable[[T], R], items: Iterable[T], in_flight: int = 3) -> Generator[R, None, None]:
    """Like `map`, on threads, with results and errors in order.

    Unlike an executor's `map`, it takes only a few of `items` ahead, so memory stays bounded.
    """
    pending: collections.deque[Future[R]] = collections.deque()
    source = iter(items)
    with ThreadPoolExecutor(in_flight, "oarlock-overlap") as threads:
        while True:
            try:
                pending.append(threads.submit(function, next(source)))
            except StopIteration:
                break
            except Exception as error:
                pending.append(Future())
                pending[-1].set_exception(error)
                break
            if len(pending) == in_flight:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
