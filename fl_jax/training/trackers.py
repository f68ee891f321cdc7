"""Sends each round's figures to TensorBoard, Weights & Biases, MLflow or a user's function."""

import contextlib
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Protocol, Self

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter

from fl_jax.runs.files import write_whole
from fl_jax.runs.folder import RunFolder

log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 60

OnRound = Callable[[dict[str, Any]], object]
# In MLflow's words.
Outcome = Literal["FINISHED", "KILLED", "FAILED"]


class Service(Protocol):
    """A run that resumes goes on in the same place in it."""

    def log(self, number: int, figures: dict[str, float]) -> None: ...

    def close(self, outcome: Outcome) -> None: ...


class Trackers:
    """None of them can stop a run. Each service has a thread, so a slow one does not hold it up."""

    def __init__(
        self, names: Sequence[str], folder: RunFolder, resumed: int, on_round: OnRound | None
    ) -> None:
        self._on_round, self._failed = on_round, set[str]()
        self._outcome: Outcome = "FINISHED"
        self._queues = {name: queue.SimpleQueue[Any]() for name in names}
        self._threads = {
            name: threading.Thread(target=self._serve, args=(name, folder, resumed), daemon=True)
            for name in self._queues
        }
        for thread in self._threads.values():
            thread.start()

    def log(self, metrics: dict[str, Any], speed: dict[str, Any]) -> None:
        """A service gets numbers alone, so no name or transcript can reach it."""
        figures = {
            f"{group}/{key}": float(value)
            for group, line in (("train", metrics), ("speed", speed))
            for key, value in line.items()
            if key != "round" and not isinstance(value, str | None)
        }
        for name, waiting in self._queues.items():
            if self._threads[name].is_alive():
                waiting.put((metrics["round"], figures))
        if self._on_round:
            with self._surviving("on_round"):
                self._on_round(dict(metrics))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._outcome = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for waiting in self._queues.values():
            waiting.put(None)
        for name, thread in self._threads.items():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                log.warning("%s has not taken every round. metrics.jsonl has them all.", name)

    def _serve(self, name: str, folder: RunFolder, resumed: int) -> None:
        with self._surviving(name):
            service = SERVICES[name](folder, resumed)
            for number, figures in iter(self._queues[name].get, None):
                with self._surviving(name):
                    service.log(number, dict(figures))
            service.close(self._outcome)

    @contextlib.contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                self._failed.add(name)
                log.warning("%s failed, and the run goes on: %.200r", name, error)


class TensorBoard:
    def __init__(self, folder: RunFolder, resumed: int) -> None:
        folder.tensorboard.mkdir(exist_ok=True)
        # Not SummaryWriter, whose thread would lose its buffer in a kill and hang on a full disk.
        self._file = RecordWriter(str(folder.tensorboard / f"events.out.tfevents.{time.time()}"))
        self._emit(Event(file_version="brain.Event:2"))
        # This tells TensorBoard to forget what earlier files hold from that step on.
        self._emit(Event(step=resumed + 1, session_log=SessionLog(status=SessionLog.START)))

    def log(self, number: int, figures: dict[str, float]) -> None:
        event = Event(step=number)
        for tag, value in figures.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._emit(event)

    def close(self, outcome: Outcome) -> None:
        self._file.close()

    def _emit(self, event: Event) -> None:
        event.wall_time = time.time()
        self._file.write(event.SerializeToString())
        self._file.flush()


class WeightsAndBiases:
    def __init__(self, folder: RunFolder, resumed: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Its telemetry.
        import wandb

        # Else it would upload the terminal's text, the command line, the code and the host's name.
        settings = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            host="fl-jax",
            reinit="create_new",
            silent=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        own = _run_id(folder, "wandb", lambda: secrets.token_hex(8))
        name = folder.path.resolve().name
        self._run = wandb.init(
            id=own, name=name, dir=folder.trackers, resume="allow", settings=settings
        )
        # Its own steps cannot go back, as a run that was killed does.
        self._run.define_metric("*", step_metric="round")

    def log(self, number: int, figures: dict[str, float]) -> None:
        self._run.log(figures | {"round": number})

    def close(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=int(outcome != "FINISHED"))


class MLflow:
    def __init__(self, folder: RunFolder, resumed: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        # Not `mlflow.start_run`, which would send the user's name and the script's path.
        self._client = client = mlflow.MlflowClient()

        def create() -> str:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "fl-jax")
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
            return client.create_run(experiment, run_name=folder.path.resolve().name).info.run_id

        self._id, self._metric = _run_id(folder, "mlflow", create), mlflow.entities.Metric
        with contextlib.suppress(Exception):  # The figures are wanted even if this fails.
            client.update_run(self._id, "RUNNING")  # An earlier sitting has ended it.

    def log(self, number: int, figures: dict[str, float]) -> None:
        now = round(1000 * time.time())
        metrics = [self._metric(key, value, now, number) for key, value in figures.items()]
        self._client.log_batch(self._id, metrics)

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, outcome)


# Each is made from the run's folder, and the round after which it resumes.
SERVICES: dict[str, Callable[[RunFolder, int], Service]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


def _run_id(folder: RunFolder, service: str, create: Callable[[], str]) -> str:
    """A copy gets a new one. A folder that has kept its path or its inode is no copy."""
    path, owner = (folder.trackers / f"{service}.{kind}" for kind in ("id", "owner"))
    here = [str(folder.path.stat().st_ino).encode(), bytes(folder.path.resolve())]
    is_copy = owner.exists() and set(here).isdisjoint(owner.read_bytes().split(b" ", 1))
    if is_copy or not path.exists():
        write_whole(path, create())
    write_whole(owner, b" ".join(here))
    return path.read_text().strip()
