"""A run's logs, as JSON Lines files."""

import os
from pathlib import Path
from typing import Any

from fl_jax.data.waves.usage import Usage
from fl_jax.errors import writing
from fl_jax.runs.files import read_lines, to_json, write_whole
from fl_jax.runs.folder import RunFolder


class _RoundLog:
    """A JSON line for each round. Opening it drops the rounds that a resumed run takes again."""

    def __init__(self, path: Path, resumed_round: int) -> None:
        self._path = path
        kept = [line for line in read_lines(path, "round") if line["round"] <= resumed_round]
        write_whole(path, "".join(to_json(line) + "\n" for line in kept))

    def append(self, line: dict[str, Any], *, durable: bool = False) -> None:
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(to_json(line) + "\n")
            if durable:
                file.flush()
                os.fsync(file.fileno())


class Logs:
    """Opening them drops the rounds that a resumed run takes again."""

    def __init__(self, folder: RunFolder, resumed_round: int) -> None:
        self._metrics = _RoundLog(folder.metrics, resumed_round)
        self._speed = _RoundLog(folder.speed, resumed_round)
        self._diagnostics = _RoundLog(folder.diagnostics, resumed_round)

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
    lines = folder.read_speed()
    seconds, waiting = (sum(line[key] for line in lines) for key in ("seconds", "waiting_seconds"))
    usage = Usage.summed(lines)
    return {
        "seconds": seconds,
        "audio_seconds_per_second": usage.audio_seconds / seconds if seconds else 0.0,
        "waiting_share": waiting / seconds if seconds else 0.0,
        **usage.shares(),
    }
