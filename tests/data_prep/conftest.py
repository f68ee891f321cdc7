from pathlib import Path

import numpy as np
import pytest
import soundfile

from fl_jax.data.corpus import load_corpus
from fl_jax.data_prep import downloads
from fl_jax.data_prep.prepare import prepare
from fl_jax.data_prep.records import Clip, Listing, Part
from fl_jax.data_prep.storage import store


@pytest.fixture(autouse=True)
def _no_real_downloads(monkeypatch):
    monkeypatch.setattr(downloads, "published", lambda dataset: pytest.fail("a real download"))


@pytest.fixture
def prepared(tmp_path_factory):
    """Prepares a corpus, and returns {split: [(speaker, text)]}, the report and the folder."""

    def run(kind, source=None, **options):
        folder = tmp_path_factory.mktemp("prepared")
        report = prepare(kind, folder, source=source, **options)
        rows = {
            name: [(utterance.speaker, utterance.text) for utterance in load_corpus(folder, name)]
            for name in report["splits"]
        }
        return rows, report, folder

    return run


@pytest.fixture
def write_librispeech(write_wav):
    """Writes a split of one clip, in which speaker 19 says the split's name."""

    def write(root, split):
        chapter = root / "LibriSpeech" / split / "19" / "198"
        audio = write_wav(chapter / "19-198-0000.flac")
        (chapter / "19-198.trans.txt").write_text(f"19-198-0000 {split.upper()}\n")
        return audio

    return write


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
        if waveform is None:
            return Clip(f"{number}.wav", speaker, text, Part(Path(f"no/{number}.wav")))
        return Clip(f"{number}.wav", speaker, text, np.asarray(waveform, np.float32).copy)

    def write(splits, language="en", progress=None):
        clips = {
            name: [clip(number, *row) for number, row in enumerate(rows)]
            for name, rows in splits.items()
        }
        folder = tmp_path_factory.mktemp("corpus")
        store.write_store(folder, "rows", Listing(clips, language), progress)
        return folder

    return write
