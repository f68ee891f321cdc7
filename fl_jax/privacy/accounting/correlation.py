"""The matrix that correlates noise over rounds, as plain numbers.

With a lower-triangular Toeplitz matrix M, round t's sum gets row t of M⁻¹Z, where Z is independent
noise. The sums X then reveal no more than MX + Z does, which is a Gaussian mechanism.
"""

import dataclasses
import math

import numpy as np

from fl_jax.checks import require_choice, require_count

NOISES = ("independent", "blt", "banded", "skellam")
USUAL_BITS, _FEWEST_BITS, _MOST_BITS = 16, 4, 32
# Each is a copy of the trained weights.
MOST_BUFFERS = 255


@dataclasses.dataclass(frozen=True)
class Correlation:
    """The default is the identity.

    Attributes:
      decays, scales: Of a buffered linear Toeplitz matrix: θ and ω for each buffer.
      bands: Of a banded matrix: its first column down to the last band, at any scale.
      bits: Of the modular sum that Skellam noise goes into. Its matrix is the identity too.
    """

    kind: str = "independent"
    decays: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    bands: tuple[float, ...] = (1.0,)
    bits: int | None = None

    def __post_init__(self) -> None:
        require_choice("noise", self.kind, NOISES)
        if self.kind == "skellam":
            object.__setattr__(self, "bits", USUAL_BITS if self.bits is None else self.bits)
            require_count("bits", self.bits or 0, least=_FEWEST_BITS, most=_MOST_BITS)
        elif self.bits is not None:
            raise ValueError(f"bits are for skellam noise, and this is {self.kind}")
        for name in ("decays", "scales", "bands"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if len(self.decays) != len(self.scales):
            raise ValueError("a BLT needs one decay and one scale for each buffer")
        decays_fit = all(0 <= decay <= 1 for decay in self.decays)
        if not (decays_fit and all(x >= 0 for x in self.scales) and sum(self.scales) <= 1):
            raise ValueError(
                "a BLT's sensitivity is known only if its coefficients are non-negative and do not "
                "rise: give decays from 0 to 1, and non-negative scales whose sum is at most 1"
            )
        if not (self.bands and self.bands[0] > 0 and math.isfinite(math.hypot(*self.bands))):
            raise ValueError("banded noise needs finite coefficients, with the first above zero")
        if self.buffers > MOST_BUFFERS:
            raise ValueError(
                f"this noise would keep {self.buffers:,} copies of the weights, and the limit is "
                f"{MOST_BUFFERS}: choose fewer bands or buffers"
            )

    @property
    def record_v1(self) -> str:
        """The matrix, as keys and stored ids follow it. It stays if a field is renamed."""
        text = "Correlation(kind='{}', decays={}, scales={}, bands={})"
        return text.format(self.kind, self.decays, self.scales, self.bands)

    @property
    def buffers(self) -> int:
        return len(self.decays) + len(self.bands) - 1

    @property
    def least_sensitivity(self) -> float | None:
        """In the integers of a modular sum. Its noise is never scaled to a smaller one."""
        return None if self.bits is None else min(2 ** (self.bits / 2 - 2), 256.0)

    def column(self, rounds: int) -> np.ndarray:
        """M's first column. A banded one has unit norm, once it is whole."""
        column = np.zeros(rounds)
        unit = np.array(self.bands) / math.hypot(*self.bands)
        column[: len(unit)] = unit[:rounds]
        for decay, scale in zip(self.decays, self.scales, strict=True):
            column[1:] += scale * decay ** np.arange(rounds - 1)
        return column


INDEPENDENT = Correlation()
