"""Made-up speakers, whom a run plants among its clients so that an attack can look for them."""

import dataclasses
import functools
import hashlib
from typing import Self

import numpy as np
from jaxtyping import Int, Int16, Shaped
from scipy import signal

from fl_jax.data.corpus import Split
from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.audio.stored import FULL_SCALE, SAMPLE_RATE, Waveform, to_pcm
from fl_jax.data_prep.storage.layout import Index
from fl_jax.data_prep.synthetic.lexicon import PRONUNCIATIONS
from fl_jax.data_prep.synthetic.synthesiser import Take, Voice, speak

# With fewer pairs, an AUC is uncertain by 0.2 either way.
FEWEST_CANARIES = 20
TOO_FEW = (
    f"Under {FEWEST_CANARIES} canaries are too few for an attack to say anything. "
    "Train with canaries.speakers=100."
)

# One second fits every model and costs a round little. Speech at four times its speed is noise to
# a model that has not heard it (Wang, Thakkar and Mathews, arXiv:2310.11739).
_SAMPLES, _SPEED, _SPOKEN_WORDS = SAMPLE_RATE, 4, 30
# Random letters, so that no model can write them but from memory.
_WORDS, _LETTERS = 3, 4
_POSITIONS_FOR_WORD = 6  # Its letters, its boundary, and a blank between two that are alike.


@dataclasses.dataclass(frozen=True)
class CanaryPairs:
    """Canaries 2i and 2i + 1 are a pair, and a fair coin has chosen one of the two to join.

    So the coins are independent, as the bound on ε needs, and yet the population's size is fixed.
    """

    audio: Int16[np.ndarray, "canaries samples"]
    texts: Shaped[np.ndarray, " canaries"]
    coins: Int[np.ndarray, " pairs"]

    @classmethod
    def draw(cls, pairs: int, alphabet: str, secret: bytes, positions: float = np.inf) -> Self:
        """A model with few `positions` in a second gets fewer words."""
        words = int(np.clip(positions / _POSITIONS_FOR_WORD, 1, _WORDS))
        rng = np.random.default_rng(list(secret))
        audio = np.stack([_babble(rng) for _ in range(2 * pairs)])
        letters = (rng.choice(list(alphabet), (words, _LETTERS)) for _ in range(2 * pairs))
        texts = np.array([" ".join(map("".join, own)) for own in letters])
        return cls(audio, texts, rng.integers(2, size=pairs))

    @property
    def everyone(self) -> Int[np.ndarray, " canaries"]:
        return np.arange(len(self.texts))

    @property
    def joined(self) -> Int[np.ndarray, " pairs"]:
        return 2 * np.arange(len(self.coins)) + self.coins

    @property
    def kept_out(self) -> Int[np.ndarray, " pairs"]:
        return 2 * np.arange(len(self.coins)) + 1 - self.coins

    @functools.cached_property
    def digest(self) -> str:
        content = self.audio.tobytes() + repr((self.texts.tolist(), self.coins.tolist())).encode()
        return hashlib.sha256(content).hexdigest()[:32]

    def utterances(self, canaries: np.ndarray) -> Utterances:
        """One for each of these numbers, which may repeat."""
        # The name tells these recordings from any others in a cache.
        return Utterances({f"canaries-{self.digest}": _CanarySplit(self)}).subset(canaries)


class _CanarySplit(Split):
    """Its audio is in memory, and each utterance has a speaker of its own."""

    def __init__(self, canaries: CanaryPairs) -> None:
        self._pcm, (count, samples) = canaries.audio, canaries.audio.shape
        names = [f"canary-{number:05d}" for number in range(count)]
        index = Index(
            speakers=names,
            speaker_index=np.arange(count, dtype=np.int32),
            samples=np.full(count, samples),
            text_lengths=np.char.str_len(canaries.texts),
            texts="".join(canaries.texts),
            shard_lengths=np.array([count]),
            ids=names,
        )
        super().__init__(index, shards=())

    def _waveform(self, i: int) -> Waveform:
        return self._pcm[i].astype(np.float32) / FULL_SCALE


def _babble(rng: np.random.Generator) -> np.ndarray:
    words = rng.choice(list(PRONUNCIATIONS), _SPOKEN_WORDS).tolist()
    (speech,) = speak([Take(words, Voice.draw(rng))], rng)
    return to_pcm(signal.resample_poly(speech, 1, _SPEED)[:_SAMPLES])
