"""The signals that ask a run to stop: Ctrl-C, a scheduler's SIGTERM, and its warning, SIGUSR1."""

import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Iterator

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Interrupted(KeyboardInterrupt):
    """The run stopped on `signal_number`, and has lost no round."""

    def __init__(
        self, signal_number: int, message: str = "Stopped. The same command resumes."
    ) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@dataclasses.dataclass
class _Handler:
    received: list[int] = dataclasses.field(default_factory=list)
    is_deferred: bool = False

    def __call__(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)
        if len(self.received) > 1:  # Schedulers repeat theirs, and that must not cut a save short.
            return
        if not self.is_deferred:
            raise Interrupted(number)
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping as soon as every round is saved.\n")


@contextlib.contextmanager
def stop_signals(*, deferred: bool = False) -> Iterator[list[int]]:
    """Within it, a signal raises Interrupted. Blocks may be nested.

    If `deferred`, a signal only joins the list that this yields, except for a second Ctrl-C. If the
    block does not obey it, this does so when it ends, however it ends.
    """
    if threading.current_thread() is not threading.main_thread():
        yield []
        return
    outer = signal.getsignal(signal.SIGTERM)
    handler = outer if isinstance(outer, _Handler) else _Handler()
    was_deferred, received = handler.is_deferred, handler.received
    handler.is_deferred |= deferred
    before = {number: signal.signal(number, handler) for number in STOPPING}
    try:
        yield received
    except Exception as error:  # A sweep would take it for one run's failure, and go on.
        if received:
            raise Interrupted(received[0], str(error)) from error
        raise
    finally:
        handler.is_deferred = was_deferred
        for number, earlier in before.items():
            signal.signal(number, earlier)
    if received and not was_deferred:
        raise Interrupted(received[0])
