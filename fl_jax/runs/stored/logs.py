"""A run's logs, as JSON Lines files."""

from typing import Any

from fl_jax.runs.files import RoundLog, read_lines
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.upgrade import documents


class Logs:
    """Opening them drops the rounds that a resumed run takes again."""

    def __init__(self, folder: RunFolder, resumed_round: int) -> None:
        self._metrics = RoundLog(folder.metrics, resumed_round)
        self._speed = RoundLog(folder.speed, resumed_round)
        self._diagnostics = RoundLog(folder.diagnostics, resumed_round)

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
