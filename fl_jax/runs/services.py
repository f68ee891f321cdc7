"""The services that can track a run. A run that resumes goes on in the same place in each."""

import secrets
import time
from collections.abc import Callable
from typing import Protocol

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter

from fl_jax.runs.files import write_whole
from fl_jax.runs.folder import RunFolder


class Service(Protocol):
    def log(self, number: int, figures: dict[str, float]) -> None: ...

    def close(self) -> None: ...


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

    def close(self) -> None:
        self._file.close()

    def _emit(self, event: Event) -> None:
        event.wall_time = time.time()
        self._file.write(event.SerializeToString())
        self._file.flush()


class WeightsAndBiases:
    def __init__(self, folder: RunFolder, resumed: int) -> None:
        import wandb

        # Else it would upload the terminal's text, the command line and the code's changes.
        settings = wandb.Settings(
            console="off", disable_git=True, save_code=False, x_disable_meta=True, silent=True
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

    def close(self) -> None:
        self._run.finish()


class MLflow:
    def __init__(self, folder: RunFolder, resumed: int) -> None:
        import mlflow

        def create() -> str:
            with mlflow.start_run(run_name=folder.path.resolve().name) as run:
                return run.info.run_id

        self._mlflow = mlflow
        mlflow.start_run(_run_id(folder, "mlflow", create))

    def log(self, number: int, figures: dict[str, float]) -> None:
        self._mlflow.log_metrics(figures, step=number)

    def close(self) -> None:
        self._mlflow.end_run()


# Each is made from the run's folder, and the round after which it resumes.
SERVICES: dict[str, Callable[[RunFolder, int], Service]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


def _run_id(folder: RunFolder, service: str, create: Callable[[], str]) -> str:
    path = folder.trackers / f"{service}.id"
    if not path.exists():
        write_whole(path, create())
    return path.read_text().strip()
