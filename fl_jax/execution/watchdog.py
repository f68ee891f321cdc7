"""Ends a process that waits for a hung one. JAX itself notices only those that have died."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator

_LOOKS = 60


@contextlib.contextmanager
def ending_if_hung(minutes: float) -> Iterator[None]:
    """Exits if this thread stays in one call for so long, whatever the devices are.

    No exception can reach a thread that waits inside XLA. The other processes then miss this one's
    heartbeats, and end too.
    """
    watched, is_over = threading.get_ident(), threading.Event()

    def watch() -> None:
        place, looks = None, 0
        while not is_over.wait(60 * minutes / _LOOKS):
            frame = sys._current_frames()[watched]  # Each call has a frame of its own.
            now = (frame, frame.f_lasti)
            place, looks = now, looks + 1 if now == place else 0
            if looks == _LOOKS:
                calls = " > ".join(call.name for call in traceback.extract_stack(frame, 6))
                message = (
                    f"fl-jax: This process or another has hung for {minutes:g} minutes, in "
                    f"{calls}. The same command resumes. If it was only slow, raise "
                    "hosts.hung_minutes.\n"
                )
                with contextlib.suppress(OSError):
                    os.write(2, message.encode())
                os._exit(1)

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
