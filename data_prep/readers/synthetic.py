"""The synthetic corpus: who the speakers are, and what each of them says."""

import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np

from ..audio.stored import Waveform
from ..errors import CorpusError
from ..records import Clip, Listing
from ..synthetic.lexicon import PRONUNCIATIONS
from ..synthetic.synthesiser import Take, Voice, speak

HELD_OUT_SPEAKERS = 350  # in each of dev and test: about 2,000 words
MAX_TRAINING_SPEAKERS = 20_000 - 2 * HELD_OUT_SPEAKERS

_VOCABULARY = tuple(PRONUNCIATIONS)
_MAX_WORDS = 3
# A speaker has n utterances with a probability that falls as a power of n. The mean is 3.
_UTTERANCE_COUNTS = np.arange(1, 31)
_COUNT_WEIGHTS = _UTTERANCE_COUNTS**-1.77
_HABIT_CONCENTRATION = 0.7  # Dirichlet; below 1, a speaker favours a few words
_TAKES_PER_BATCH = 16  # as many as one encoding thread takes on at a time


def read(*, speakers: int = 10_000, seed: int = 0) -> Listing:
    """Lists `speakers` training speakers, and unseen ones for dev and test.

    Each split has a random stream of its own, so dev and test do not change with `speakers`.
    """
    if not isinstance(speakers, int | np.integer) or not 1 <= speakers <= MAX_TRAINING_SPEAKERS:
        raise CorpusError(
            f"speakers is {speakers!r}. Give a whole number from 1 to {MAX_TRAINING_SPEAKERS:,}."
        )
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise CorpusError(f"seed is {seed!r}. Give a whole number that is 0 or more.")
    sizes = {"train": speakers, "dev": HELD_OUT_SPEAKERS, "test": HELD_OUT_SPEAKERS}
    streams = np.random.SeedSequence(seed).spawn(len(sizes))
    splits = {
        split: list(_clips(split, size, stream))
        for (split, size), stream in zip(sizes.items(), streams, strict=True)
    }
    return Listing(splits, language="en")


def _clips(split: str, speakers: int, stream: np.random.SeedSequence) -> Iterator[Clip]:
    rng = np.random.default_rng(stream)
    script = [
        (f"{split}-{number:05d}", take) for number in range(speakers) for take in _draw_speaker(rng)
    ]
    for start in range(0, len(script), _TAKES_PER_BATCH):
        lines = script[start : start + _TAKES_PER_BATCH]
        # A stream per batch, so that the order in which threads get to it cannot matter.
        waveform = _batch([take for _, take in lines], *stream.spawn(1))
        for i, (speaker, take) in enumerate(lines):
            name = f"{split}/{start + i}"
            yield Clip(name, speaker, " ".join(take.words), functools.partial(waveform, i), name)


def _draw_speaker(rng: np.random.Generator) -> list[Take]:
    voice = Voice.draw(rng)
    habits = rng.dirichlet(np.full(len(_VOCABULARY), _HABIT_CONCENTRATION))
    count = rng.choice(_UTTERANCE_COUNTS, p=_COUNT_WEIGHTS / _COUNT_WEIGHTS.sum())
    lengths = rng.integers(1, _MAX_WORDS, size=count, endpoint=True)
    choices = rng.choice(len(_VOCABULARY), size=(count, _MAX_WORDS), p=habits)
    return [
        Take([_VOCABULARY[word] for word in choice[:length]], voice)
        for length, choice in zip(lengths, choices, strict=True)
    ]


def _batch(takes: list[Take], stream: np.random.SeedSequence) -> Callable[[int], Waveform]:
    """Takes that are synthesised together when one is asked for, and kept until each is fetched."""
    waiting, lock = dict[int, Waveform](), threading.Lock()

    def waveform(i: int) -> Waveform:
        with lock:
            if i not in waiting:
                waiting.update(enumerate(speak(takes, np.random.default_rng(stream))))
            return waiting.pop(i)

    return waveform
