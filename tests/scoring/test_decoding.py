from types import SimpleNamespace

import jax
import numpy as np

from fl_jax.data_prep.transcripts.text import ALPHABETS
from fl_jax.execution.placement import Placement
from fl_jax.scoring.batching import RowMapper
from fl_jax.scoring.decoding import Decoder
from fl_jax.speech.ctc import collapse
from fl_jax.speech.tokenizer import Characters
from tests.models.clips import make_batch, make_clips, make_model


def test_every_utterance_is_transcribed_as_it_would_be_alone():
    model, tokenizer = make_model(blocks=1), Characters(ALPHABETS["en"])
    params, frames = model.init(jax.random.key(0)), [100, 1, 6600, 31, 200]
    features = [clip[0] for clip in make_clips(*frames)]

    def alone(piece):
        batch = make_batch([[(piece, [], 0)]], positions=-(-len(piece) // 3))
        return jax.jit(model.best_tokens)(params, batch)[0]

    pieces = [np.split(x, 2) if len(x) > 6144 else [x] for x in features]
    expected = [tokenizer.decode(collapse(np.concatenate([*map(alone, p)]), 0)) for p in pieces]
    decoder = Decoder(model, Placement.on_first(4))
    assert decoder(params, frames, lambda indices: {i: features[i] for i in indices}) == expected
    assert len(expected[2]) > 500


def test_a_recording_of_many_batches_is_read_once():
    lengths = SimpleNamespace(shortest=4, longest=4, at_once_on_cpu=8)
    model = make_model(blocks=1)
    model.row_lengths = lengths
    mapper, asked = RowMapper(print, model, Placement.on_first(1)), []
    mapper._function = lambda params, batch: batch.features
    features = [clip[0] for clip in make_clips(600, 12, 240)]

    def read(indices):
        asked.extend(indices)
        return {index: features[index] for index in indices}

    for index, rows in mapper(None, dict(enumerate(map(len, features))), read):
        joined = np.concatenate([row.output for row in rows])
        np.testing.assert_array_equal(joined, features[index])
    assert asked == [0, 1, 2]
