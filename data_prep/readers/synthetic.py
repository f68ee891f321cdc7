"""The synthetic corpus: who the speakers are, and what each of them says."""

import functools
from collections.abc import Iterator

import numpy as np

from ..audio import Waveform
from ..errors import CorpusError
from ..records import Clip, Listing
from ..synthetic.lexicon import PRONUNCIATIONS
from ..synthetic.synthesiser import speak
from ..synthetic.voice import Voice

HELD_OUT_SPEAKERS = 350  # in each of dev and test: about 2,000 words
MAX_TRAINING_SPEAKERS = 20_000 - 2 * HELD_OUT_SPEAKERS

_VOCABULARY = tuple(PRONUNCIATIONS)
_MAX_WORDS = 3
# A speaker has n utterances with a probability that falls as a power of n. The mean is 3.
_UTTERANCE_COUNTS = np.arange(1, 31)
_COUNT_WEIGHTS = _UTTERANCE_COUNTS**-1.77
_HABIT_CONCENTRATION = 0.7  # Dirichlet; below 1, a speaker favours a few words


def read(*, speakers: int = 10_000, seed: int = 0) -> Listing:
    """Lists `speakers` training speakers, and unseen ones for dev and test.

    A speaker depends on the seed, the split and their number alone. So dev and test never change
    with `speakers`, and a smaller training split is the beginning of a larger one.
    """
    if not isinstance(speakers, int | np.integer) or not 1 <= speakers <= MAX_TRAINING_SPEAKERS:
        raise CorpusError(
            f"speakers is {speakers!r}. Give a whole number from 1 to {MAX_TRAINING_SPEAKERS:,}."
        )
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise CorpusError(f"seed is {seed!r}. Give a whole number that is 0 or more.")
    sizes = {"train": speakers, "dev": HELD_OUT_SPEAKERS, "test": HELD_OUT_SPEAKERS}
    splits = {
        split: [
            clip
            for number in range(size)
            for clip in _speaker_clips(f"{split}-{number:05d}", seed, (split_number, number))
        ]
        for split_number, (split, size) in enumerate(sizes.items())
    }
    return Listing(splits, language="en", synthetic=True)


def _speaker_clips(speaker: str, seed: int, key: tuple[int, ...]) -> Iterator[Clip]:
    rng = _generator(seed, key)
    voice = Voice.draw(rng)
    habits = rng.dirichlet(np.full(len(_VOCABULARY), _HABIT_CONCENTRATION))
    count = rng.choice(_UTTERANCE_COUNTS, p=_COUNT_WEIGHTS / _COUNT_WEIGHTS.sum())
    lengths = rng.integers(1, _MAX_WORDS, size=count, endpoint=True)
    choices = rng.choice(len(_VOCABULARY), size=(count, _MAX_WORDS), p=habits)
    for take, (length, choice) in enumerate(zip(lengths, choices, strict=True)):
        text = " ".join(_VOCABULARY[word] for word in choice[:length])
        load = functools.partial(_record, text, voice, seed, (*key, take))
        yield Clip(f"{speaker}/{take}", speaker, text, load)


def _record(text: str, voice: Voice, seed: int, key: tuple[int, ...]) -> Waveform:
    # A generator per take, so that the order in which threads get to it cannot matter.
    return speak(text.split(), voice, _generator(seed, key))


def _generator(seed: int, key: tuple[int, ...]) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
