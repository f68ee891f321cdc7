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
    """Yields a list that gets the first signal's number. A second Ctrl-C acts at once.

    If the block does not obey the signal itself, this does so when it ends, however it ends.
    """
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
    except Exception as error:  # A sweep would take it for one run's failure, and go on.
        if received:
            raise Interrupted(received[0], str(error)) from error
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise Interrupted(received[0], "Stopped. The same command resumes.")
