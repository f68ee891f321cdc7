"""Several processes on this host, each with its own share of the cores and the GPUs."""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import jax

from fl_jax.cores import core_count
from fl_jax.data_prep.errors import CorpusError
from fl_jax.errors import UsageError
from fl_jax.execution import processes
from fl_jax.signals import Interrupted, stop_signals

T = TypeVar("T")

# Before any import, since a thread keeps the cores that it started with.
_JOB = """
import os, sys
if cores := sys.argv[3:]:
    os.sched_setaffinity(0, map(int, cores))
from fl_jax.studies.jobs import serve
serve(*sys.argv[1:3])
"""
_DEVICES = "import jax; print(jax.default_backend(), jax.local_device_count())"
_SECONDS_BETWEEN_LOOKS = 0.1
_WARNING = "WARNING "

log = logging.getLogger(__name__)


class Share(NamedTuple):
    """One job's. With no `cores`, it may use any."""

    cores: list[int]
    devices: int
    environment: dict[str, str]


def shares(jobs: int) -> list[Share]:
    """All are equal, so that a run takes the same sums whichever job resumes it."""
    platform, count = _devices()
    if platform == "tpu":
        raise UsageError("--jobs cannot divide TPUs. Leave it out, or give each host a --cell.")
    if jobs > count:
        kind = "cores" if platform == "cpu" else "GPUs"
        raise UsageError(f"--jobs {jobs} needs as many {kind}, and there are {count}. Lower it.")
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")

    def part(items: list[T], job: int) -> list[T]:
        size = len(items) // jobs
        return items[job * size : (job + 1) * size]

    def environment(job: int) -> dict[str, str]:
        if platform != "cpu":
            return {"CUDA_VISIBLE_DEVICES": ",".join(part(gpus[:count], job))}
        return {} if cores else {"JAX_NUM_CPU_DEVICES": str(count // jobs)}

    return [Share(part(cores, job), count // jobs, environment(job)) for job in range(jobs)]


def _devices() -> tuple[str, int]:
    """Asked in another process, since this one would keep the GPUs' memory from the jobs."""
    if jax.config.values["jax_platforms"] == "cpu":
        return "cpu", core_count()
    frugal = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    asked = subprocess.run([sys.executable, "-c", _DEVICES], env=frugal, capture_output=True)
    if asked.returncode:
        raise UsageError("JAX cannot list this host's devices. Run `fl-jax doctor`.")
    platform, count = asked.stdout.decode().split()[-2:]
    return platform, core_count() if platform == "cpu" else int(count)


def in_each_job(work: Callable[[Path], T], each: list[Share]) -> list[T | None]:
    """What each job's call of `work` returns, or None if it died. A signal stops them all.

    `work` is pickled, and gets a scratch folder that the jobs share.
    """
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(stop_signals(deferred=True))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        readers = stack.enter_context(ThreadPoolExecutor(len(each)))
        (scratch / "work").write_bytes(pickle.dumps(work))
        results = [scratch / f"result-{number}" for number in range(len(each))]
        jobs = []
        for number, (share, result) in enumerate(zip(each, results, strict=True), 1):
            jobs.append(job := stack.enter_context(_started(share, scratch, result)))
            assert job.stdout
            readers.submit(_relay, number, job.stdout)
        while any(job.poll() is None for job in jobs) and not signals:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        for job in jobs:
            job.send_signal(signal.SIGTERM)
        for job in jobs:
            job.wait()
        found = [pickle.loads(x.read_bytes()) if x.exists() else None for x in results]
    for ended in (x for x in found if isinstance(x, _Ended)):
        raise Interrupted(ended.signal) if ended.signal else UsageError(ended.message)
    return found


@contextlib.contextmanager
def _started(share: Share, scratch: Path, result: Path) -> Iterator[subprocess.Popen[str]]:
    job = subprocess.Popen(
        [sys.executable, "-c", _JOB, scratch, result, *map(str, share.cores)],
        env=os.environ | share.environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    try:
        yield job
    finally:
        job.kill()
        job.wait()


def _relay(number: int, lines: IO[str]) -> None:
    with lines:
        for line in filter(None, map(str.rstrip, lines)):
            level = logging.WARNING if line.startswith(_WARNING) else logging.INFO
            log.log(level, "job %d: %s", number, line.removeprefix(_WARNING).removeprefix("INFO "))


class _Ended(NamedTuple):
    signal: int
    message: str


def serve(scratch: str, result: str) -> None:
    """A job's whole life."""
    own_log, handler = logging.getLogger("fl_jax"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    own_log.handlers, own_log.propagate = [handler], False
    own_log.setLevel(logging.INFO)
    processes.stay_alone()
    try:
        with stop_signals():
            found = pickle.loads(Path(scratch, "work").read_bytes())(Path(scratch))
    except (UsageError, CorpusError, OSError, Interrupted) as error:
        found = _Ended(getattr(error, "signal_number", 0), str(error))
    Path(f"{result}.part").write_bytes(pickle.dumps(found))
    Path(f"{result}.part").rename(result)
