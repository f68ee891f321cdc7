import numpy as np
import pytest
import soundfile

from fl_jax.data_prep import store
from fl_jax.data_prep.errors import AudioError
from fl_jax.data_prep.records import Clip, Listing


@pytest.fixture
def write_wav():
    """Writes seeded 16-bit noise, and returns it as the floats that reading should give."""
    rng = np.random.default_rng(0)

    def write(path, samples=800):
        pcm = rng.integers(-(2**15), 2**15, samples, dtype=np.int16)
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, pcm, 16000)
        return pcm / 2**15

    return write


@pytest.fixture
def store_rows(tmp_path_factory, monkeypatch):
    """Stores {split: [(speaker, text, waveform)]}, three to a shard. None is a bad waveform."""
    monkeypatch.setattr(store, "CLIPS_PER_SHARD", 3)

    def clip(number, speaker, text, waveform):
        def load():
            if waveform is None:
                raise AudioError(f"{number}.wav", "broken")
            return np.asarray(waveform, np.float32)

        return Clip(f"{number}.wav", speaker, text, load)

    def write(splits, language="en", progress=None):
        clips = {
            name: [clip(number, *row) for number, row in enumerate(rows)]
            for name, rows in splits.items()
        }
        folder = tmp_path_factory.mktemp("corpus")
        store.write_store(folder, "rows", Listing(clips, language), progress)
        return folder

    return write
