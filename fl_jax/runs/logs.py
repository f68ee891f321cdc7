"""A run's logs: JSON Lines files and TensorBoard's events."""

import time
from typing import Any, Self

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter

from fl_jax.runs.files import RoundLog, read_lines
from fl_jax.runs.folder import RunFolder
from fl_jax.upgrade import documents

_SECONDS_BETWEEN_FLUSHES = 10


class Logs:
    """Opening them drops the rounds that a resumed run takes again."""

    def __init__(self, folder: RunFolder, resumed_round: int) -> None:
        self._metrics = RoundLog(folder.metrics, resumed_round)
        self._speed = RoundLog(folder.speed, resumed_round)
        self._diagnostics = RoundLog(folder.diagnostics, resumed_round)
        folder.tensorboard.mkdir(exist_ok=True)
        # Not SummaryWriter, whose thread would lose its buffer in a kill and hang on a full disk.
        self._board = RecordWriter(str(folder.tensorboard / f"events.out.tfevents.{time.time()}"))
        self._flushed = 0.0
        self._emit(Event(file_version="brain.Event:2"))
        # This tells TensorBoard to forget what earlier files hold from that step on.
        self._emit(Event(step=resumed_round + 1, session_log=SessionLog(status=SessionLog.START)))

    def append(
        self,
        metrics: dict[str, Any],
        speed: dict[str, Any],
        layers: dict[str, dict[str, float]],
        *,
        durable: bool,
    ) -> None:
        self._metrics.append(metrics, durable=durable)
        self._speed.append(speed)
        if layers:
            line = {"round": metrics["round"], "layers": layers}
            self._diagnostics.append(line, durable=durable)
        event = Event(step=metrics["round"])
        for group, line in (("train", metrics), ("speed", speed)):
            for key, value in line.items():
                if key != "round" and not isinstance(value, str | None):
                    event.summary.value.add(tag=f"{group}/{key}", simple_value=value)
        self._emit(event)
        if durable or time.time() - self._flushed > _SECONDS_BETWEEN_FLUSHES:
            self._board.flush()
            self._flushed = time.time()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._board.close()

    def _emit(self, event: Event) -> None:
        event.wall_time = time.time()
        self._board.write(event.SerializeToString())


def speed_summary(folder: RunFolder) -> dict[str, float | None]:
    keys = ("seconds", "waiting_seconds", "audio_seconds", "computed_seconds")
    lines = list(map(documents.speed_line, read_lines(folder.speed, *keys)))
    seconds, waiting, audio, computed = (sum(line[key] for line in lines) for key in keys)
    work, held = (sum(line[key] for line in lines) for key in ("device_work", "device_time"))
    useful, taken = (
        sum(line[key] for line in lines) for key in ("useful_operations", "operations")
    )
    return {
        "seconds": seconds,
        "audio_seconds_per_second": audio / seconds if seconds else 0.0,
        "waiting_share": waiting / seconds if seconds else 0.0,
        "padding_share": 1 - audio / computed if computed else 0.0,
        "wasted_share": 1 - useful / taken if taken else None,
        "device_busy": work / held if held else None,
    }
