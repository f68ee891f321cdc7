import jax
import numpy as np

from fl_jax.data_prep.text import ALPHABETS
from fl_jax.speech.ctc import collapse
from fl_jax.speech.tokenizer import Characters
from fl_jax.training.assembly import build_mesh
from fl_jax.training.decoding import Decoder
from tests.models.clips import make_batch, make_clips, make_task


def test_every_utterance_is_transcribed_as_it_would_be_alone():
    task, tokenizer = make_task(blocks=1), Characters(ALPHABETS["en"])
    params, frames = task.init(jax.random.key(0)), [100, 1, 6600, 31, 200]
    features = [clip[0] for clip in make_clips(*frames)]

    def alone(piece):
        batch = make_batch([[(piece, [], 0)]], positions=-(-len(piece) // 3))
        return jax.jit(task.best_tokens)(params, batch)[0]

    pieces = [np.split(x, 2) if len(x) > 6144 else [x] for x in features]
    expected = [tokenizer.decode(collapse(np.concatenate([*map(alone, p)]))) for p in pieces]
    decoder = Decoder(task, tokenizer, build_mesh(4))
    assert decoder(params, frames, lambda indices: {i: features[i] for i in indices}) == expected
    assert len(expected[2]) > 500
