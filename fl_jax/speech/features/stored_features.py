"""Features that a model has computed beforehand, with a file for each utterance."""

import dataclasses
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fl_jax.caches import OR_ANOTHER_CACHE
from fl_jax.errors import UsageError, writing
from fl_jax.speech.features.front_end import FrontEnd, position_count

_CHECKSUM_BYTES = 4


@dataclasses.dataclass(frozen=True)
class StoredFeatures(FrontEnd):
    """It has a frame for each position of the one `before` it."""

    before: FrontEnd
    channels: int
    folder: Path
    stride = 1

    @property
    def frames_per_second(self) -> float:  # type: ignore[override]
        return self.before.frames_per_second / self.before.stride

    def frame_count(self, samples: Any) -> Any:
        return position_count(self.before.frame_count(samples), self.before.stride)

    def byte_count(self, samples: Any) -> Any:
        values = self.frame_count(samples).astype("int64") * self.channels
        return values * self.dtype.itemsize + _CHECKSUM_BYTES

    def path(self, utterance: str) -> Path:
        """The file holds the bare values, and then their checksum."""
        return self.folder / f"{utterance}.f32"

    def write(self, utterance: str, features: np.ndarray) -> None:
        path, values = self.path(utterance), features.tobytes()
        scratch = path.with_suffix(f".{os.uname().nodename}-{os.getpid()}")
        with writing(f"the cache {self.folder}", OR_ANOTHER_CACHE):
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.write_bytes(values + _checksum(utterance, values))
            scratch.replace(path)

    def is_sound(self, utterance: str) -> bool:
        return self._values(utterance) is not None

    def read(self, utterance: str) -> np.ndarray:
        if (values := self._values(utterance)) is None:
            raise UsageError(
                f"{self.path(utterance)} in the cache was lost or damaged during the run. "
                "The same command computes it again, and resumes."
            )
        return np.frombuffer(values, self.dtype).reshape(-1, self.channels)

    def _values(self, utterance: str) -> bytes | None:
        try:
            content = self.path(utterance).read_bytes()
        except OSError:
            return None
        values, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        return values if checksum == _checksum(utterance, values) else None

    def __call__(self, audio: np.ndarray) -> np.ndarray:
        raise TypeError("stored features are read by their utterance, not computed from audio")


def _checksum(utterance: str, values: bytes) -> bytes:
    """Of the name too, so that one utterance's file cannot pass for another's."""
    return zlib.crc32(values, zlib.crc32(os.fsencode(utterance))).to_bytes(_CHECKSUM_BYTES)
