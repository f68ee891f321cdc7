"""How much of the devices' work and time a round's speech uses."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self


class Usage(NamedTuple):
    """Totals, by their names in a run's speed log. `WaveCounts` says what they count."""

    audio_seconds: float
    computed_seconds: float
    useful_operations: float
    operations: float
    device_work: float
    device_time: float

    @classmethod
    def summed(cls, lines: Sequence[Mapping[str, float]]) -> Self:
        return cls(*(sum(line[key] for line in lines) for key in cls._fields))

    def shares(self) -> dict[str, float | None]:
        audio, computed, useful, operations, work, time = self
        return {
            "padding_share": 1 - audio / computed if computed else 0.0,
            "wasted_share": 1 - useful / operations if operations else None,
            "device_busy": work / time if time else None,
        }
