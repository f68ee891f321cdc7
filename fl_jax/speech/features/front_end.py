"""What the code that reads, packs and decodes audio must know of a model's input."""

import abc
import dataclasses
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

SAMPLE_RATE = 16_000

_VARIANCE_FLOOR = 1e-7


class FrontEnd(abc.ABC):
    """Turns audio into frames of features. It is hashable, since caches go by it.

    Attributes:
      channels, dtype: The values in a frame, and their type.
      stride: The frames that the model turns into one position of its output.
      overhang: The frames that follow an utterance's own, for its last windows. Less than `stride`.
      cacheable: Whether features are the same each time, and cost more to compute than to keep.
    """

    channels: int
    stride: int
    frames_per_second: float
    dtype: ClassVar[np.dtype] = np.dtype("float32")
    overhang = 0
    cacheable = True

    @abc.abstractmethod
    def frame_count(self, samples: Any) -> Any:
        """The length of the features, for one length of audio or an array of them."""

    @abc.abstractmethod
    def __call__(self, audio: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames values"]:
        """The features of one utterance at 16 kHz."""


@dataclasses.dataclass(frozen=True)
class Waveform(FrontEnd):
    """Raw audio, for models that learn their own features. Its frames are the samples.

    Attributes:
      normalised: Each clip gets zero mean and unit variance, here where no padding can reach them.
    """

    stride: int
    normalised: bool
    channels = 1
    frames_per_second = SAMPLE_RATE
    cacheable = False

    def frame_count(self, samples: np.ndarray | int) -> np.ndarray:
        return np.maximum(samples, 1)

    def __call__(self, audio: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames 1"]:
        audio = np.asarray(audio, self.dtype) if len(audio) else np.zeros(1, self.dtype)
        if self.normalised:
            audio = (audio - audio.mean()) / np.sqrt(audio.var() + _VARIANCE_FLOOR)
        return audio[:, None]


def position_count(frames: Any, stride: int) -> Any:
    """The length of the model's output."""
    return (frames + stride - 1) // stride
