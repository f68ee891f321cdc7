"""Random utterances, and batches of them."""

import functools

import numpy as np

from fl_jax.models.ctc_model import SpeechTask
from fl_jax.models.recognizer.architecture import Architecture
from fl_jax.models.recognizer.network import Recognizer
from fl_jax.speech.augment import SpecAugment
from fl_jax.speech.batch import Batch, Shape

TOKENS = 30


def make_task(augment=None, **settings):
    architecture = Architecture(**{"width": 16, "blocks": 2} | settings)
    return SpeechTask(functools.partial(Recognizer, architecture, augment or SpecAugment(), TOKENS))


def make_clips(*frames):
    rng = np.random.default_rng(0)
    return [
        (rng.normal(size=(count, 80)).astype("float16"), rng.integers(1, TOKENS, 3), number)
        for number, count in enumerate(frames)
    ]


def make_batch(rows, positions, slots=1, labels=3):
    batch = Batch.empty((), Shape(len(rows), positions, slots, labels))
    for row, clips in enumerate(rows):
        batch.fill((row,), clips)
    return batch
