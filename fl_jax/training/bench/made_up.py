"""Splits that have a real corpus's spread of lengths and speakers, but noise for audio."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fl_jax.data.corpus import Split
from fl_jax.data_prep.audio.stored import Waveform
from fl_jax.data_prep.storage import layout
from fl_jax.data_prep.storage.layout import Index
from fl_jax.data_prep.transcripts.alphabets import ALPHABETS
from fl_jax.speech.features.front_end import SAMPLE_RATE

_TEXT = "the quick brown fox jumps over a lazy dog " * 12
# So that a product which should be whole is not cut to one less.
_ROUNDING = 1e-6

Draw = Callable[[np.random.Generator, int], np.ndarray]


class Spread(NamedTuple):
    """Draws the seconds of speakers and of utterances."""

    speakers: Draw
    utterances: Draw
    characters_per_second: float

    def seconds(self, speakers: int, seed: int = 0) -> list[np.ndarray]:
        """Those of each speaker's utterances."""
        rng, own = np.random.default_rng(seed), []
        for total in self.speakers(rng, speakers):
            drawn = self.utterances(rng, int(total) + 1)
            own.append(drawn[: max(np.searchsorted(drawn.cumsum(), total), 1)])
        return own


def _librispeech_speakers(rng: np.random.Generator, count: int) -> np.ndarray:
    """Half are capped at 25 minutes and half at 30. Those who read less bring the mean to 24.7."""
    caps = 60 * rng.choice([25, 30], count)
    return caps * np.where(rng.random(count) < 0.3, rng.uniform(0.33, 1, count), 1)


def _librispeech_utterances(rng: np.random.Generator, count: int) -> np.ndarray:
    """Most were cut near 15 s, and the rest are sentences' ends. The mean is 12.3 s."""
    cut = np.minimum(rng.normal(14.6, 1.35, count), 17.3)
    return np.where(rng.random(count) < 0.3, rng.uniform(1.5, 12.5, count), cut)


def _common_voice_speakers(rng: np.random.Generator, count: int) -> np.ndarray:
    """Log-normal, with a mean of 165 s: most read a few sentences, and a few for many hours."""
    return np.minimum(rng.lognormal(np.log(165) - 1.7**2 / 2, 1.7, count), 84 * 3600)


LIBRISPEECH = Spread(_librispeech_speakers, _librispeech_utterances, 14.5)
COMMON_VOICE = Spread(
    _common_voice_speakers, lambda rng, count: rng.normal(5.7, 1.6, count).clip(1.5, 10.5), 10.5
)


class NoisySplit(Split):
    def _waveform(self, i: int) -> Waveform:
        pcm = np.random.default_rng(i).integers(-3000, 3000, self.samples[i], np.int16)
        return (pcm / np.float32(2**15)).astype("float32")


def index_of(own: Sequence[np.ndarray], characters_per_second: float) -> Index:
    """`own` holds the seconds of each speaker's utterances."""
    seconds, speakers = np.concatenate(own), len(own)
    lengths = (characters_per_second * seconds + _ROUNDING).astype("int64")
    return Index(
        speakers=[f"{number:07}" for number in range(speakers)],
        speaker_index=np.repeat(np.arange(speakers, dtype="int32"), list(map(len, own))),
        samples=(seconds * SAMPLE_RATE + _ROUNDING).astype("int64"),
        text_lengths=lengths,
        texts="".join(_TEXT[: length - 1] + "a" for length in lengths),
        shard_lengths=np.array([len(seconds)]),
    )


def write_index_only(folder: Path, spread: Spread, speakers: Mapping[str, int]) -> Path:
    """A prepared folder with that many speakers in each split, and no audio, for a dry run."""
    for seed, (split, count) in enumerate(speakers.items()):
        index = index_of(spread.seconds(count, seed), spread.characters_per_second)
        index.speakers[:] = [f"{split}/{speaker}" for speaker in index.speakers]
        index.save(layout.index_path(folder, split))
    report = {
        "format_version": layout.FORMAT_VERSION,
        "kind": "synthetic",
        "language": "en",
        "alphabet": ALPHABETS["en"],
        "synthetic": True,
        "fingerprint": "made up",
        "splits": {split: {} for split in speakers},
    }
    layout.report_path(folder).write_text(json.dumps(report))
    return folder
