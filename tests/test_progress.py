import io
import queue

import pytest
from rich.console import Console

from fl_jax import progress


@pytest.fixture
def log(monkeypatch):
    """The lines of a log that never pauses for long."""
    lines = queue.SimpleQueue()
    monkeypatch.setattr(progress.console, "out", lambda line, **_: lines.put(line))
    monkeypatch.setattr(progress, "_SHORTEST_PAUSE", 0.001)
    return lines


def next_with(log, text):
    while text not in (line := log.get(timeout=60)):
        pass
    return line


def test_a_log_names_the_innermost_step_while_nothing_reports(log):
    with progress.working_on("outer"):
        with progress.progress_bar("round") as update:
            assert next_with(log, "round").startswith("round  starting  0:")
            update(3, 10, "loss 2")
            assert next_with(log, "3/10").startswith("round  3/10  loss 2")
        assert next_with(log, "outer").startswith("outer  0:")


def test_a_quick_step_leaves_no_line_and_a_bar_its_last(capsys):
    with progress.working_on("outer"), progress.progress_bar("clips") as update:
        update(1, 2)
        update(2, 2)
    assert capsys.readouterr() == ("", "clips  2/2\n")


def test_a_terminal_shows_a_step_at_once_and_a_bar_inside_it(monkeypatch):
    terminal = Console(file=io.StringIO(), force_terminal=True, force_interactive=True)
    monkeypatch.setattr(progress, "console", terminal)
    with progress.working_on("[bold]outer"):
        assert "[bold]outer" in terminal.file.getvalue()
        with progress.progress_bar("clips") as update:
            update(2, 2)
    assert "2/2" in terminal.file.getvalue()
