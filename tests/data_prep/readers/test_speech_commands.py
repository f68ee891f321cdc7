import tarfile
from pathlib import Path

import numpy as np
import pytest

from fl_jax.data.corpus import load_corpus
from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.prepare import prepare
from fl_jax.data_prep.readers import speech_commands

EXCERPT = Path(__file__).parents[4] / "shared" / "corpora" / "speech_commands.tar.xz"


def test_the_full_release_follows_its_lists(tmp_path, write_wav):
    source = tmp_path / "source"
    clips = {
        "train": ("ann", "yes", write_wav(source / "yes/ann_nohash_0.wav")),
        "dev": ("bob", "no", write_wav(source / "no/bob_nohash_3.wav")),
        "test": ("cy", "yes", write_wav(source / "yes/cy_nohash_0.wav")),
    }
    (source / "validation_list.txt").write_text("no/bob_nohash_3.wav\r\n")
    (source / "testing_list.txt").write_text("yes/cy_nohash_0.wav\nno/cy_nohash_0.wav\n")
    write_wav(source / "_background_noise_/hiss.wav")
    write_wav(source / "yes/unnamed.wav")
    (source / "yes/._ann_nohash_0.wav").touch()
    (source / "no/ann_nohash_0.wav").touch()

    report = prepare("speech_commands", tmp_path / "out", source=source)

    for split, (speaker, text, audio) in clips.items():
        (utterance,) = load_corpus(tmp_path / "out", split)
        assert (utterance.speaker, utterance.text) == (speaker, text)
        np.testing.assert_array_equal(utterance.audio, audio)
    skipped = {clip["file"] for clip in report["skipped"]}
    assert skipped == {"yes/unnamed.wav", "no/cy_nohash_0.wav", "no/ann_nohash_0.wav"}


def test_one_list_without_the_other_is_refused(tmp_path, write_wav):
    write_wav(tmp_path / "yes/ann_nohash_0.wav")
    (tmp_path / "validation_list.txt").touch()
    with pytest.raises(CorpusError, match=r"lacks testing_list\.txt"):
        speech_commands.read(source=tmp_path)


def listed_speakers(folder, files):
    """Each split's speaker per clip. Listing reads no audio, so empty files will do."""
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).touch()
    splits = speech_commands.read(source=folder).splits
    return [[clip.speaker for clip in splits[name]] for name in ("train", "dev", "test")]


def test_without_lists_a_tenth_of_the_speakers_go_to_dev_and_to_test(tmp_path):
    files = [f"{word}/{n:08x}_nohash_0.wav" for word in ("up", "go") for n in range(500)]
    counts = [len(set(speakers)) for speakers in listed_speakers(tmp_path, files)]
    assert sum(counts) == 500
    np.testing.assert_allclose(counts, [400, 50, 50], atol=20)


@pytest.mark.skipif(not EXCERPT.exists(), reason="the Speech Commands excerpt is not at hand")
def test_the_mini_excerpt_splits_as_published(tmp_path):
    with tarfile.open(EXCERPT) as archive:
        paths = [Path(name) for name in archive.getnames() if "_nohash_" in name]
    splits = listed_speakers(tmp_path, [f"{path.parent.name}/{path.stem}" for path in paths])
    assert [len(speakers) for speakers in splits] == [6289, 863, 845]
    assert [len(set(speakers)) for speakers in splits] == [1398, 177, 174]
