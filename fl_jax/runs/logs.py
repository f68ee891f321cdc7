"""A run's logs, as JSON Lines files."""

import os
from pathlib import Path
from typing import Any

from fl_jax.data.waves.usage import Usage
from fl_jax.errors import writing
from fl_jax.runs.files import read_lines, to_json, write_whole
from fl_jax.runs.folder import RunFolder

Line = dict[str, Any]


class Logs:
    """Each has a line for a round. Opening them drops the rounds that a resumed run takes again."""

    def __init__(self, folder: RunFolder, resumed_round: int) -> None:
        self._folder = folder
        for path in (folder.metrics, folder.speed, folder.diagnostics):
            kept = [line for line in read_lines(path, "round") if line["round"] <= resumed_round]
            write_whole(path, "".join(to_json(line) + "\n" for line in kept))

    def append(self, metrics: Line, speed: Line, layers: Line, *, durable: bool) -> None:
        _append(self._folder.metrics, metrics, durable)
        _append(self._folder.speed, speed, durable=False)
        if layers:
            line = {"round": metrics["round"], "layers": layers}
            _append(self._folder.diagnostics, line, durable)


def _append(path: Path, line: Line, durable: bool) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(to_json(line) + "\n")
        if durable:
            file.flush()
            os.fsync(file.fileno())


def speed_summary(folder: RunFolder) -> dict[str, float | None]:
    keys = ("seconds", "waiting_seconds", "audio_seconds", "computed_seconds")
    # Formats 1 and 2 did not measure how busy the devices were, nor format 3 the operations.
    lines = [dict.fromkeys(Usage._fields, 0) | line for line in read_lines(folder.speed, *keys)]
    seconds, waiting = (sum(line[key] for line in lines) for key in ("seconds", "waiting_seconds"))
    usage = Usage.summed(lines)
    return {
        "seconds": seconds,
        "audio_seconds_per_second": usage.audio_seconds / seconds if seconds else 0.0,
        "waiting_share": waiting / seconds if seconds else 0.0,
        **usage.shares(),
    }
