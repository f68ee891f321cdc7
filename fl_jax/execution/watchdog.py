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
            is_same, place = _is_still_at(watched, place)
            if (looks := looks + 1 if is_same else 0) == _LOOKS:
                stack = traceback.extract_stack(sys._current_frames()[watched], 6)
                calls = " > ".join(call.name for call in stack)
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


def _is_still_at(thread: int, place: object) -> tuple[bool, object]:
    """Whether it is in the very call and instruction of the last look, and its place now."""
    frame = sys._current_frames()[thread]
    # Another call may get the same id, and to keep the frame would keep its arrays. So it gets a
    # mark, which only a debugger would notice.
    is_marked, frame.f_trace_lines = not frame.f_trace_lines, False
    now = id(frame), frame.f_lasti
    return is_marked and now == place, now
