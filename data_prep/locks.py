"""Locks between processes on any disk, which come free however their holder ends.

A cluster's disk may have no locks, or locks that hold within one node only. So a holder also keeps
a lease: a file that it touches every few seconds, and that another takes once it has gone still.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

_LEASE_SECONDS, _SECONDS_BETWEEN_TOUCHES, _SECONDS_BETWEEN_TRIES = 60.0, 1.0, 0.1

log = logging.getLogger(__name__)

_own_leases: dict[Path, str] = {}  # With the token that each file holds.
_own_leases_lock = threading.Lock()


class LockHeld(Exception):
    """By a process that is alive."""


class LockLost(OSError):
    """This process stood still for so long that another took its place."""


@contextlib.contextmanager
def held(path: str | Path, *, wait: bool = True) -> Iterator[None]:
    """Without `wait` it raises LockHeld, but it still outwaits a holder that has died."""
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch()
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(_system_lock(path))
                stack.enter_context(_lease(_lease_of(path)))
                break
            except LockHeld:
                if not wait:
                    raise
                stack.close()
                time.sleep(_SECONDS_BETWEEN_TRIES)
        yield


def is_held(path: Path) -> bool:
    lease = _lease_of(path.absolute())
    try:
        with _system_lock(path), _lease(lease) if lease.exists() else contextlib.nullcontext():
            return False
    except (LockHeld, OSError):
        return True


def require_still_held() -> None:
    """Before a write. A process that was suspended must not go on beside its successor."""
    with _own_leases_lock:
        for lease, token in _own_leases.items():
            if not (lease.exists() and token in lease.read_text()):
                raise LockLost(
                    f"Another process has taken over {lease.parent}, or it was moved. This one "
                    "writes no more there."
                )


def _lease_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


@contextlib.contextmanager
def _system_lock(path: Path) -> Iterator[None]:
    """Where it works, even a holder that is suspended keeps its place."""
    lock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise LockHeld(path) from error
    except (OSError, NotImplementedError):  # Each kind of disk says it with another errno.
        pass
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _lease(path: Path) -> Iterator[None]:
    lease = filelock.SoftFileLease(
        path, lease_duration=_LEASE_SECONDS, heartbeat_interval=_SECONDS_BETWEEN_TOUCHES
    )
    _take_unless_alive(lease, path)
    try:
        with _own_leases_lock:
            _own_leases[path] = str(lease.token)
        yield
    finally:
        with _own_leases_lock:
            _own_leases.pop(path, None)
        lease.release()


def _take_unless_alive(lease: filelock.SoftFileLease, path: Path) -> None:
    """By watching the file, since the clocks of two nodes may disagree."""
    touches: set[int] = set()

    def was_touched() -> bool:
        # Opened, since NFS answers `stat` alone from its cache.
        with contextlib.suppress(FileNotFoundError), path.open() as file:
            touches.add(os.fstat(file.fileno()).st_mtime_ns)
        return len(touches) > 1

    for seconds in (5 * _SECONDS_BETWEEN_TOUCHES, 2 * _LEASE_SECONDS):
        if touches:
            log.info("Waiting up to %g s to be sure that %s is free.", _LEASE_SECONDS, path.parent)
        with contextlib.suppress(filelock.Timeout):
            lease.acquire(seconds, _SECONDS_BETWEEN_TRIES, cancel_check=was_touched)
            return
        if was_touched():
            break
    raise LockHeld(path)
