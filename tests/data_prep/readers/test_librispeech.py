import io
import shutil

import numpy as np
import pytest
import soundfile
import tensorflow_datasets as tfds

from fl_jax.data.corpus import load_corpus
from fl_jax.data_prep.errors import CorpusError


@pytest.mark.parametrize("within", [".", "LibriSpeech", "LibriSpeech/dev-clean"])
def test_any_level_of_the_layout_will_do(tmp_path, write_librispeech, prepared, within):
    audio = write_librispeech(tmp_path, "dev-clean")
    rows, _, folder = prepared("librispeech", tmp_path / within)
    assert rows == {"dev-clean": [("19", "dev-clean")]}
    np.testing.assert_array_equal(load_corpus(folder, "dev-clean")[0].audio, audio)


def test_a_folder_of_archives_and_unpacked_splits(tmp_path, write_librispeech, prepared):
    source = tmp_path / "source"
    write_librispeech(source, "dev-clean")
    for split in ("dev-clean", "test-clean", "dev-other"):
        write_librispeech(tmp_path / split, split)
        shutil.make_archive(source / split, "gztar", tmp_path / split)
    assert set(prepared("librispeech", source)[0]) == {"dev-clean", "test-clean", "dev-other"}

    (source / "dev-other.tar.gz").write_text("unwanted, so never opened")
    rows, _, _ = prepared("librispeech", source, splits="test-clean, dev-clean")
    assert set(rows) == {"dev-clean", "test-clean"}
    with pytest.raises(CorpusError, match=r"no split 'dev'.*dev-clean, dev-other, test-clean"):
        prepared("librispeech", source, splits=["dev"])


def test_bad_clips_are_listed(tmp_path, write_librispeech, write_wav, prepared):
    write_librispeech(tmp_path, "dev-clean")
    chapter = tmp_path / "LibriSpeech/dev-clean/19/198"
    with (chapter / "19-198.trans.txt").open("a") as file:
        file.write("missing A\ncut B\ncorrupt C\nendless D\n")
    write_wav(chapter / "unlisted.flac", 16000)
    flac = (chapter / "unlisted.flac").read_bytes()
    (chapter / "cut.flac").write_bytes(flac[:20000])
    (chapter / "corrupt.flac").write_bytes(flac[:20000] + bytes(50) + flac[20050:])
    (chapter / "endless.flac").write_bytes(flac[:22] + bytes(4) + flac[26:])  # no sample count
    rows, report, _ = prepared("librispeech", tmp_path)
    assert len(rows["dev-clean"]) == 2
    assert {clip["file"] for clip in report["skipped"]} == {
        f"dev-clean/19/198/{name}.flac" for name in ("missing", "cut", "corrupt", "unlisted")
    }


def test_a_ready_flac_is_stored_as_it_is_but_for_its_tags(tmp_path, write_librispeech, prepared):
    write_librispeech(tmp_path, "dev-clean")
    (path,) = tmp_path.rglob("*.flac")
    pcm = np.random.default_rng(0).integers(-99, 99, 9000).cumsum().astype(np.int16)
    with soundfile.SoundFile(path, "w", 16000, 1, compression_level=0) as file:
        file.artist = "Ann Smith"
        file.write(pcm)
    _, _, folder = prepared("librispeech", tmp_path)
    builder = tfds.builder_from_directory(folder / "utterances" / "1.0.0")
    stored = builder.as_data_source("dev-clean")[0]["audio"]
    assert b"Ann Smith" not in stored
    assert path.read_bytes().endswith(stored[42:])
    np.testing.assert_array_equal(soundfile.read(io.BytesIO(stored), dtype="int16")[0], pcm)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 2), (48000, 6)])
def test_any_other_flac_is_converted(tmp_path, write_librispeech, prepared, rate, channels):
    write_librispeech(tmp_path, "dev-clean")
    soundfile.write(*tmp_path.rglob("*.flac"), np.full((rate, channels), 0.25), rate)
    (utterance,) = load_corpus(prepared("librispeech", tmp_path)[2], "dev-clean")
    assert utterance.audio.shape == (16000,)
    np.testing.assert_allclose(utterance.audio[400:-400], 0.25, atol=1e-3)


def test_speakers_txt_gives_genders(tmp_path, write_librispeech, prepared):
    write_librispeech(tmp_path, "dev-clean")
    table = ";ID |SEX| SUBSET |MINUTES| NAME\n;19 | M\n19   | F | dev-clean | 25.1 | |CBW|Ann\n"
    (tmp_path / "LibriSpeech/SPEAKERS.TXT").write_text(table)
    split = load_corpus(prepared("librispeech", tmp_path)[2], "dev-clean")
    assert (split.facts, split[0].id) == ({"gender": ["F"]}, "19-198-0000")
