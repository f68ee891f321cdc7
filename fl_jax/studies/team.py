"""A study on several hosts. The first process keeps the study, and all of them take each run.

The others hold no lock and write no table: they wait to be told the next run's settings.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fl_jax.errors import Diverged, UsageError
from fl_jax.execution import processes
from fl_jax.signals import Interrupted, stop_signals

Json = dict[str, Any]

# A failure that all processes share comes to each within this time.
_SECONDS_APART = 120


class OutOfStep(UsageError):
    """Another process may still be inside the run, so no other run can begin."""


def lead(work: Callable[[], Json]) -> Json:
    """The others then end as this does."""
    ending: Json = {"error": "The first process has failed. Its log has the cause."}
    try:
        ending = {"found": work()}
        return ending["found"]
    except Interrupted as stop:
        ending = {"signal": stop.signal_number}
        raise
    except OutOfStep:
        ending = {}
        raise
    finally:
        if ending:
            with contextlib.suppress(TimeoutError):
                processes.exchange("order", ending, _SECONDS_APART)


@contextlib.contextmanager
def taken_by_all(stage: str, overrides: Sequence[str]) -> Iterator[None]:
    """Around the first process's part in a run."""
    with stop_signals(deferred=processes.has_peers()):
        processes.exchange("order", {"run": [stage, overrides]})
        with _ending_alike():
            yield


def follow(take: Callable[[str, Sequence[str]], object]) -> Json:
    """Calls `take` with each run's stage and overrides, and returns what the first process does."""
    with stop_signals(deferred=True):  # All obey a signal together, in the next run at the latest.
        while "run" in (order := processes.exchange("order", None)[0]):
            try:
                with _ending_alike():
                    take(*order["run"])
            except OutOfStep:
                raise
            except (Exception, Interrupted):  # The first process has met the same, and reports it.
                continue
    if "signal" in order:
        raise Interrupted(order["signal"])
    if "error" in order:
        raise UsageError(order["error"])
    return order["found"]


@contextlib.contextmanager
def _ending_alike() -> Iterator[None]:
    try:
        yield
    except (Exception, Interrupted) as error:
        is_agreed = isinstance(error, Interrupted | Diverged)  # But their words may differ.
        _compare(type(error).__name__ if is_agreed else repr(error), _SECONDS_APART)
        raise
    _compare("it finished", float("inf"))


def _compare(own: str, seconds: float) -> None:
    try:
        endings = dict.fromkeys(processes.exchange("ending", own, seconds))
    except TimeoutError:
        endings = dict.fromkeys([own, "it still goes on"])
    if len(endings) > 1:
        raise OutOfStep(
            f"The processes differ in how a run ended: {'; '.join(endings)}.\n"
            "Put that right, and start all of them again with the same command."
        )
