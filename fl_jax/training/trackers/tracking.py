"""Sends each round's figures to TensorBoard, Weights & Biases, MLflow or a user's function."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from fl_jax.runs.folder import RunFolder
from fl_jax.training.trackers.services import SERVICES, Outcome, Service

log = logging.getLogger(__name__)

OnRound = Callable[[dict[str, Any]], object]

_SECONDS_TO_FINISH = 60


class Trackers:
    """None of them can stop a run. Each service has a thread, so a slow one does not hold it up."""

    def __init__(
        self, names: Sequence[str], folder: RunFolder, resumed: int, on_round: OnRound | None
    ) -> None:
        self._on_round, self._failed = on_round, set[str]()
        self._outcome: Outcome = "FINISHED"
        self._queues = {name: queue.SimpleQueue[Any]() for name in names}
        self._threads = {
            name: threading.Thread(target=self._serve, args=(name, folder, resumed), daemon=True)
            for name in self._queues
        }
        for thread in self._threads.values():
            thread.start()

    def log(self, metrics: dict[str, Any], speed: dict[str, Any]) -> None:
        """A service gets numbers alone, so no name or transcript can reach it."""
        figures = {
            f"{group}/{key}": float(value)
            for group, line in (("train", metrics), ("speed", speed))
            for key, value in line.items()
            if key != "round" and not isinstance(value, str | None)
        }
        for name, waiting in self._queues.items():
            if self._threads[name].is_alive():
                waiting.put((metrics["round"], figures))
        if self._on_round:
            with self._surviving("on_round"):
                self._on_round(dict(metrics))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._outcome = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for waiting in self._queues.values():
            waiting.put(None)
        for name, thread in self._threads.items():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                log.warning("%s has not taken every round. metrics.jsonl has them all.", name)

    def _serve(self, name: str, folder: RunFolder, resumed: int) -> None:
        with self._surviving(name):
            service: Service = SERVICES[name](folder, resumed)
            for number, figures in iter(self._queues[name].get, None):
                with self._surviving(name):
                    service.log(number, dict(figures))
            service.close(self._outcome)

    @contextlib.contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                self._failed.add(name)
                log.warning("%s failed, and the run goes on: %.200r", name, error)
