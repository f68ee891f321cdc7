import jax
import numpy as np
import pytest

from fl_jax.data_prep.transcripts.alphabets import ALPHABETS
from fl_jax.evaluation.decoding.batching import RowMapper
from fl_jax.evaluation.decoding.decoder import Decoder
from fl_jax.execution.placement import Placement
from fl_jax.models.speech_model import RowLengths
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

    def heard(x):
        """Past 6,144 frames, in two pieces that share 384."""
        if len(x) <= 6144:
            return alone(x)
        return np.concatenate([alone(x[:3684])[:1100], alone(x[-3684:])[-1100:]])

    expected = [tokenizer.decode(collapse(np.asarray(heard(x)), 0)) for x in features]
    decoder = Decoder(model, Placement.on_first(4))
    assert decoder(params, frames, lambda indices: {i: features[i] for i in indices}) == expected
    assert len(expected[2]) > 500


@pytest.mark.parametrize("overlap", [1, 3])
def test_a_long_recording_is_read_once_and_each_position_is_heard_once_among_its_neighbours(
    overlap,
):
    model = make_model(blocks=1)
    model.row_lengths = RowLengths(shortest=4, longest=9, at_once_on_cpu=18, overlap=overlap)
    mapper, asked = RowMapper(print, model, Placement.on_first(1)), []

    def with_neighbours(params, batch):
        firsts = np.asarray(batch.features)[:, ::3, 0]
        padded = np.pad(firsts, [(0, 0), (overlap, overlap)])
        return np.stack([padded[:, : -2 * overlap], firsts, padded[:, 2 * overlap :]], axis=-1)

    mapper._outputs = with_neighbours
    features = [clip[0] for clip in make_clips(600, 12, 241, 28, 27)]

    def read(indices):
        asked.extend(indices)
        return {index: features[index] for index in indices}

    for index, heard in mapper(None, dict(enumerate(map(len, features))), read):
        firsts = features[index][::3, 0]
        np.testing.assert_array_equal(heard[:, 1], firsts)
        np.testing.assert_array_equal(heard[overlap:, 0], firsts[:-overlap])
        np.testing.assert_array_equal(heard[:-overlap, 2], firsts[overlap:])
    assert sorted(asked) == [0, 1, 2, 3, 4]
