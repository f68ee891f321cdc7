"""Features that a model has computed beforehand, with a file for each utterance."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from fl_jax.speech.front_end import FrontEnd, position_count


@dataclasses.dataclass(frozen=True)
class StoredFeatures:
    """A `FrontEnd` with a frame for each position of the one `before` it."""

    before: FrontEnd
    channels: int
    folder: Path
    stride = 1
    dtype = np.dtype("float32")
    overhang = 0
    cacheable = True

    @property
    def frames_per_second(self) -> float:
        return self.before.frames_per_second / self.before.stride

    def frame_count(self, samples: Any) -> Any:
        return position_count(self.before.frame_count(samples), self.before.stride)

    def byte_count(self, samples: Any) -> Any:
        return self.frame_count(samples).astype("int64") * self.channels * self.dtype.itemsize

    def path(self, utterance: str) -> Path:
        """The file holds the bare values, so its size tells whether it is whole."""
        return self.folder / f"{utterance}.f32"

    def read(self, utterance: str) -> np.ndarray:
        return np.fromfile(self.path(utterance), self.dtype).reshape(-1, self.channels)

    def __call__(self, audio: np.ndarray) -> np.ndarray:
        raise TypeError("stored features are read by their utterance, not computed from audio")
