"""Work on every core, with its results in order."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Self, TypeVar

_TASKS_PER_WORKER = 2

Task = TypeVar("Task")
Result = TypeVar("Result")


class Workers:
    """Threads or, for work that holds Python's lock, processes."""

    def __init__(self, processes: bool = False) -> None:
        self._count = _usable_cores()
        self._pool: Executor
        if processes:
            # A process that started afresh would spend seconds on importing JAX.
            fork = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(self._count, fork, _follow_parent)
            self._pool.submit(int).result()  # They fork now, before any shard is open.
        else:
            self._pool = ThreadPoolExecutor(self._count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def each(
        self, work: Callable[[Task], list[Result]], tasks: Iterable[Task]
    ) -> Generator[Result, None, None]:
        """Executor.map would submit all at once, and hold all the audio if the disk is slow."""
        pending: deque[Future[list[Result]]] = deque()
        for task in tasks:
            pending.append(self._pool.submit(work, task))
            if len(pending) > self._count * _TASKS_PER_WORKER:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _follow_parent() -> None:
    """The parent handles Ctrl-C. If it is killed, nobody would tell a worker to end."""

    def end_with_it() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_it, daemon=True).start()


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # Linux, where a job may own few of the machine's cores
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
