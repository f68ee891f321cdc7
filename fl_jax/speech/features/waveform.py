"""Raw audio, for models that learn their own features."""

import dataclasses

import numpy as np
from jaxtyping import Float

from fl_jax.speech.features.front_end import SAMPLE_RATE

_VARIANCE_FLOOR = 1e-7


@dataclasses.dataclass(frozen=True)
class Waveform:
    """A `FrontEnd` whose frames are the samples.

    Attributes:
      normalised: Each clip gets zero mean and unit variance, here where no padding can reach them.
    """

    stride: int
    normalised: bool
    channels = 1
    dtype = np.dtype("float32")
    overhang = 0
    frames_per_second = SAMPLE_RATE
    cacheable = False

    def frame_count(self, samples: np.ndarray | int) -> np.ndarray:
        return np.maximum(samples, 1)

    def __call__(self, audio: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames 1"]:
        audio = np.asarray(audio, self.dtype) if len(audio) else np.zeros(1, self.dtype)
        if self.normalised:
            audio = (audio - audio.mean()) / np.sqrt(audio.var() + _VARIANCE_FLOOR)
        return audio[:, None]
