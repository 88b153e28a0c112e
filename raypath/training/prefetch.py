"""Reads a little ahead in threads, so that training does not wait for storage."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Content = TypeVar("Content")

_READER_THREADS = 2


def prefetch(
    read: Callable[[Item], Content],
    items: Iterable[Item],
    *,
    ahead: int,
    is_in_memory: Callable[[Item], bool] = lambda item: False,
) -> Iterator[Content]:
    """Yields `read(item)` for each item in order, while threads read up to `ahead` of the next ones.

    An item that is in memory is read when its turn comes, since handing it to a thread would cost more.
    """
    waiting: deque[Callable[[], Content]] = deque()
    with ThreadPoolExecutor(_READER_THREADS) as readers:
        for item in items:
            if is_in_memory(item):
                waiting.append(partial(read, item))
            else:
                waiting.append(readers.submit(read, item).result)
            if len(waiting) > ahead:
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()
