"""A run's logs: two JSON Lines files and TensorBoard's events."""

from typing import Any, Self

import tensorboardX

from fl_jax.training.run_folder import RoundLog, RunFolder, read_lines


class Logs:
    """Opening them drops the rounds that a resumed run takes again."""

    def __init__(self, folder: RunFolder, resumed_round: int) -> None:
        self._metrics = RoundLog(folder.metrics, resumed_round)
        self._speed = RoundLog(folder.speed, resumed_round)
        # Written anew from the other two: events that a killed run had buffered are lost.
        for stale in folder.tensorboard.glob("events.out.tfevents.*"):
            stale.unlink()
        self._board = tensorboardX.FileWriter(str(folder.tensorboard), flush_secs=20)
        for group, path in (("train", folder.metrics), ("speed", folder.speed)):
            for line in read_lines(path):
                self._plot(group, line)

    def append(self, metrics: dict[str, Any], speed: dict[str, Any], *, durable: bool) -> None:
        self._metrics.append(metrics, durable=durable)
        self._speed.append(speed)
        self._plot("train", metrics)
        self._plot("speed", speed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._board.close()

    def _plot(self, group: str, line: dict[str, Any]) -> None:
        summary = tensorboardX.summary.Summary()
        for key, value in line.items():
            if key != "round" and value is not None:
                summary.value.add(tag=f"{group}/{key}", simple_value=value)
        self._board.add_summary(summary, line["round"])


def speed_summary(folder: RunFolder) -> dict[str, float]:
    lines = read_lines(folder.speed)
    seconds, waiting, audio, computed = (
        sum(line[key] for line in lines)
        for key in ("seconds", "waiting_seconds", "audio_seconds", "computed_seconds")
    )
    return {
        "seconds": seconds,
        "audio_seconds_per_second": audio / seconds if seconds else 0.0,
        "waiting_share": waiting / seconds if seconds else 0.0,
        "padding_share": 1 - audio / computed if computed else 0.0,
    }
