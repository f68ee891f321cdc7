"""Progress on standard error: a live bar on a terminal, and a line now and then in a log."""

import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from fl_jax.printable import printable

Update = Callable[..., None]

console = Console(stderr=True)

# Between a log's lines. It grows with the time that has passed.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_OVER_ELAPSED = 5.0, 15.0, 0.1
# What describes each piece of work that is under way, from the outermost to the innermost.
_under_way: list[Callable[[], str]] = []


@contextlib.contextmanager
def working_on(label: str) -> Iterator[None]:
    """For a step that cannot be counted. A quick one leaves no trace."""
    label, start = printable(label), time.monotonic()
    spinner = progress.Progress(
        progress.SpinnerColumn("line"),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeElapsedColumn(),
        console=console,
        refresh_per_second=4,
        transient=True,
        redirect_stdout=False,
    )
    spinner.add_task(label, total=None)
    with spinner if console.is_interactive else _logged(lambda: f"{label}  {_since(start)}"):
        yield


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Update]:
    """Yields `update(done, total, status="")`."""
    label, start = printable(label), time.monotonic()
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
    )
    task = bar.add_task(label, start=False, total=None, status="starting")

    def line() -> str:
        (shown,) = bar.tasks
        if not shown.started:
            return f"{label}  starting  {_since(start)}"
        left = shown.time_remaining
        time_left = f"{datetime.timedelta(seconds=left)} left" if left else ""
        count = f"{shown.completed}/{shown.total or '?'}"
        return "  ".join(filter(None, (label, count, shown.fields["status"], time_left)))

    def update(done: int, total: int | None, status: str = "") -> None:
        if not bar.tasks[0].started:  # Only now, so that compiling and resuming skew no estimate.
            bar.reset(task, completed=done, total=total, status=status)
        bar.update(task, completed=done, total=total, status=status)
        if done == total and not console.is_interactive:
            console.out(line(), highlight=False)

    with bar if console.is_interactive else _logged(line):
        try:
            yield update
        finally:
            bar.update(task, visible=bar.tasks[0].started)


@contextlib.contextmanager
def _logged(line: Callable[[], str]) -> Iterator[None]:
    """The outermost work keeps time, so that a row of short steps is not silent either."""
    start, ended = time.monotonic(), threading.Event()

    def remind() -> None:
        pause = _SHORTEST_PAUSE
        while not ended.wait(pause):
            for innermost in _under_way[-1:]:
                console.out(innermost(), highlight=False)
            elapsed = time.monotonic() - start
            pause = min(max(_PAUSE_OVER_ELAPSED * elapsed, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    if not _under_way:
        threading.Thread(target=remind, name="progress", daemon=True).start()
    _under_way.append(line)
    try:
        yield
    finally:
        ended.set()
        _under_way.remove(line)


def _since(start: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=round(time.monotonic() - start))
