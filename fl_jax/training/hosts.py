"""One run on several processes: joining them, and starting and stopping together."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.execution import processes
from fl_jax.runs.folder import RunFolder
from fl_jax.signals import Interrupted


def join(config: Config, work: str | None = None) -> None:
    """Tasks that were started together are one run if they have the same `work`, or `out`."""
    hosts = config.hosts
    processes.join(
        coordinator=hosts.coordinator,
        count=hosts.count,
        index=hosts.index,
        slurm=hosts.slurm,
        devices=config.devices,
        work=work or str(Path(str(config.out)).expanduser().resolve()),
    )


@contextlib.contextmanager
def claimed(folder: RunFolder) -> Iterator[None]:
    """By the first process. The others read the folder only then, and are refused with it."""
    with contextlib.ExitStack() as stack:
        try:
            if processes.is_writer():
                stack.enter_context(folder.claimed())
        except UsageError as error:
            processes.exchange("claim", str(error))
            raise
        if refusal := processes.exchange("claim", None)[0]:
            raise UsageError(refusal)
        yield


def stop_if_signalled(signals: list[int]) -> None:
    """All do so if any has a signal. One that left alone would abort the others."""
    if number := max(processes.exchange("signal", max(signals, default=0))):
        raise Interrupted(number)
