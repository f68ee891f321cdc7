"""What the code that reads, packs and decodes audio must know of a model's input."""

from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

SAMPLE_RATE = 16_000


class FrontEnd(Protocol):
    """Turns audio into frames of features. It is hashable, since caches go by it."""

    @property
    def channels(self) -> int:
        """The values in a frame."""

    @property
    def dtype(self) -> np.dtype:
        """Their type."""

    @property
    def stride(self) -> int:
        """The frames that the model turns into one position of its output."""

    @property
    def overhang(self) -> int:
        """The frames that follow an utterance's own, for its last windows. Less than `stride`."""

    @property
    def frames_per_second(self) -> float: ...

    @property
    def cacheable(self) -> bool:
        """Whether features are the same each time, and cost more to compute than to keep."""

    def frame_count(self, samples: Any) -> Any:
        """The length of the features, for one length of audio or an array of them."""

    def __call__(
        self, audio: Float[np.ndarray, " samples"]
    ) -> Float[np.ndarray, "frames channels"]:
        """The features of one utterance at 16 kHz."""


def position_count(frames: Any, stride: int) -> Any:
    """The length of the model's output."""
    return (frames + stride - 1) // stride
