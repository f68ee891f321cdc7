"""What sets one synthetic speaker, and their microphone, apart from the next."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, slots=True)
class Voice:
    pitch_hz: float
    formant_scale: float  # the inverse of the vocal tract's length, relative to a man's
    word_seconds: float
    breathiness: float  # noise in voiced sounds, as a share of their amplitude
    tilt_db_per_octave: float
    peak: float  # of the waveform, where full scale is 1
    noise_db: float  # the background's spectral level, relative to a vowel's strongest formant

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        # Short tracts tend to go with high voices.
        smallness = rng.uniform()
        return cls(
            pitch_hz=90 * 2 ** (1.2 * smallness + rng.uniform(-0.15, 0.25)),
            formant_scale=0.85 * 1.55**smallness * rng.uniform(0.95, 1.05),
            word_seconds=rng.uniform(0.27, 0.37),
            breathiness=rng.uniform(0.02, 0.25),
            tilt_db_per_octave=rng.uniform(-3, 3),
            peak=10 ** (rng.uniform(-24, -4) / 20),
            noise_db=rng.uniform(-56, -40),
        )
