"""Lets a run save before SIGTERM or Ctrl-C ends it."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


class Interrupted(KeyboardInterrupt):
    """The run saved a checkpoint and stopped, on `signal_number`."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that gets the first signal's number. A second Ctrl-C acts at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, frame: object) -> None:
        # Schedulers repeat SIGTERM, and that must not cut the save short.
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        os.write(2, b"\nStopping after this round, with a checkpoint.\n")

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
