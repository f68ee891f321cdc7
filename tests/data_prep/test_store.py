import io
import tracemalloc

import numpy as np
import pytest
import soundfile
import tensorflow_datasets as tfds

from fl_jax.data.corpus import load_corpus, read_report
from fl_jax.data_prep.audio import encoding
from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.records import Clip, Listing
from fl_jax.data_prep.storage.store import write_store

HUM = np.full(1600, 0.25)


@pytest.mark.parametrize("split", ["train", "dev-clean", "my_split"])
def test_tensorflow_datasets_opens_the_moved_store(store_rows, tmp_path, split):
    rows = [(f"speaker {i}", "Yes!", HUM[: i + 1]) for i in range(5)]
    moved = store_rows({split: rows}).rename(tmp_path / "moved")
    source = tfds.builder_from_directory(moved / "utterances" / "1.0.0").as_data_source(split)
    assert len(source) == 5
    assert (source[4]["speaker"], source[4]["text"]) == (b"speaker 4", b"yes")
    audio, rate = soundfile.read(io.BytesIO(source[4]["audio"]))
    assert (audio.tolist(), rate) == ([0.25] * 5, 16000)


def test_bad_clips_are_listed_even_if_they_fill_a_shard_or_a_split(store_rows):
    good, bad = ("a", "yes", HUM), ("b", "no", None)
    calls = []
    folder = store_rows(
        {"train": [good, ("c", "?", HUM), *[bad] * 4, ("d", "up", HUM / 2)], "dev": [bad]},
        progress=lambda *call: calls.append(call),
    )
    report = read_report(folder)
    assert report["splits"] == {
        "train": {"utterances": 2, "speakers": 2, "hours": pytest.approx(0.2 / 3600)}
    }
    assert report["skipped"] == [
        {"file": "1.wav", "reason": "no words in the transcript"},
        *[{"file": f"{number}.wav", "reason": "no such file"} for number in (2, 3, 4, 5, 0)],
    ]
    assert [utterance.audio[0] for utterance in load_corpus(folder, "train")] == [0.25, 0.125]
    assert calls == [(done, 7) for done in range(1, 8)]


def test_a_corpus_with_no_usable_clip_is_refused(store_rows):
    with pytest.raises(CorpusError, match=r"0\.wav: no such file"):
        store_rows({"train": [("a", "yes", None)]})


def test_the_fingerprint_follows_the_content(store_rows):
    corpora = [
        {"train": [("a", "yes", HUM)]},
        {"train": [("b", "yes", HUM)]},
        {"train": [("a", "no", HUM)]},
        {"train": [("a", "yes", -HUM)]},
        {"train": [("ay", "es", HUM)]},
        {"test": [("a", "yes", HUM)]},
    ]
    fingerprints = [read_report(store_rows(corpus))["fingerprint"] for corpus in corpora]
    assert len(set(fingerprints)) == len(corpora)
    same = {"train": [("z", "no", None), ("a", "YES.", HUM)]}
    assert read_report(store_rows(same))["fingerprint"] == fingerprints[0]


def noise_listing(clips):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 16000).astype(np.float32)
    return Listing({"train": [Clip(f"{i}", "a", "yes", noise.copy) for i in range(clips)]}, "en")


def test_memory_does_not_grow_with_the_audio(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_usable_cores", lambda: 1)
    tracemalloc.start()
    try:
        write_store(tmp_path, "noise", noise_listing(600), None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 600 * 32000 / 3


def test_the_folder_is_little_larger_than_the_flac(tmp_path):
    listing = noise_listing(150)
    write_store(tmp_path, "noise", listing, None)
    flac = io.BytesIO()
    soundfile.write(flac, listing.splits["train"][0].audio(), 16000, format="FLAC")
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert size < 1.1 * 150 * len(flac.getvalue())
