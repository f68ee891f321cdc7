"""A run's logs, as JSON Lines files."""

from typing import Any

from fl_jax.data.waves.usage import Usage
from fl_jax.runs.files import RoundLog, read_lines
from fl_jax.runs.folder import RunFolder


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
    seconds, waiting = (sum(line[key] for line in lines) for key in keys[:2])
    usage = Usage.summed(lines)
    return {
        "seconds": seconds,
        "audio_seconds_per_second": usage.audio_seconds / seconds if seconds else 0.0,
        "waiting_share": waiting / seconds if seconds else 0.0,
        **usage.shares(),
    }
