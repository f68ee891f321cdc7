"""Random utterances, and batches of them."""

import numpy as np

from fl_jax.data_prep.transcripts.alphabets import ALPHABETS
from fl_jax.models.recognizer.architecture import Architecture
from fl_jax.models.recognizer.model import RecognizerModel
from fl_jax.speech.augment import SpecAugment
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.features.log_mel import LogMel
from fl_jax.speech.tokenizer import Characters
from tests.speech.rows import fill

TOKENIZER, FRONT_END = Characters(ALPHABETS["en"]), LogMel(stride=3)


def make_model(augment=None, **settings):
    architecture = Architecture(**{"width": 16, "blocks": 2} | settings)
    return RecognizerModel(architecture, augment or SpecAugment(), TOKENIZER)


def make_clips(*frames):
    rng = np.random.default_rng(0)
    return [
        (rng.normal(size=(count, 80)).astype("float16"), rng.integers(1, TOKENIZER.size, 3), number)
        for number, count in enumerate(frames)
    ]


def make_batch(rows, positions, slots=1, labels=3):
    batch = Batch.of_rows([], [], Shape(len(rows), positions, slots, labels), FRONT_END)
    for row, clips in enumerate(rows):
        fill(batch, row, clips, FRONT_END)
    return batch
