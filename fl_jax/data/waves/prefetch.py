"""Reads ahead on a thread, so that the host works while the devices do."""

import collections
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

Item = TypeVar("Item")


class Prefetcher(Iterator[Item], AbstractContextManager["Prefetcher[Item]"]):
    """An iterator that keeps `depth` items of another one ready. Use it in a `with` block.

    Attributes:
      waited: Seconds spent waiting for items that were not ready.
    """

    def __init__(self, items: Iterator[Item], depth: int) -> None:
        self.waited = 0.0
        self._items = items
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._ahead = collections.deque(self._thread.submit(next, items) for _ in range(depth))

    def __next__(self) -> Item:
        self._ahead.append(self._thread.submit(next, self._items))
        start = time.perf_counter()
        item = self._ahead.popleft().result()
        self.waited += time.perf_counter() - start
        return item

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown(cancel_futures=True)
