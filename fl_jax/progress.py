"""Progress on standard error: a live bar on a terminal, and a line now and then in a log."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from fl_jax.printable import printable

Update = Callable[..., None]

console = Console(stderr=True)

_SECONDS_BETWEEN_LINES = 15


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Update]:
    """Yields `update(done, total, status="")`."""
    label = printable(label)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=600,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task, printed = None, time.monotonic()

    def update(done: int, total: int | None, status: str = "") -> None:
        nonlocal task, printed
        if task is None:  # Only now, so that compiling and resumed rounds skew no estimate.
            task = bar.add_task(label, completed=done, total=total, status=status)
        bar.update(task, completed=done, total=total, status=status)
        due = time.monotonic() - printed > _SECONDS_BETWEEN_LINES or done == total
        if due and not console.is_terminal:
            left = bar.tasks[0].time_remaining
            time_left = f"{datetime.timedelta(seconds=left)} left" if left else ""
            parts = (label, f"{done}/{total or '?'}", status, time_left)
            console.out("  ".join(filter(None, parts)), highlight=False)
            printed = time.monotonic()

    with bar:
        yield update
