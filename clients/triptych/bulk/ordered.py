"""Concurrent calls whose results keep their order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_order(
    call: Callable[[Item], Result], items: Iterable[Item], concurrency: int
) -> Iterator[Result]:
    """Items are taken on this thread, and at most twice `concurrency` ahead of the results."""
    sent: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(concurrency)
    try:
        for item in items:
            sent.append(pool.submit(call, item))
            while sent and (len(sent) >= 2 * concurrency or sent[0].done()):
                yield sent.popleft().result()
        while sent:
            yield sent.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
