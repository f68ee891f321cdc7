import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fl_jax.data.corpus import load_corpus, read_report
from fl_jax.data_prep.errors import CorpusError

SPEAKERS = ["7", "007", "zoë", "7", "b", "007", "7", "b"]
TEXTS = ["null", "süß", "ja", "größer als", "a", "öl", "nein", "so-so"]
WAVEFORMS = [np.arange(i, 50 * i + 1, dtype=np.float32) / 2**15 for i in range(8)]


@pytest.fixture
def folder(store_rows):
    rows = list(zip(SPEAKERS, TEXTS, WAVEFORMS, strict=True))
    return store_rows({"train": rows, "dev-clean": rows[:1]}, language="de")


def test_utterances_come_back_as_stored(folder):
    utterances = list(load_corpus(str(folder), "train"))
    assert [utterance.speaker for utterance in utterances] == SPEAKERS
    assert [utterance.text for utterance in utterances] == TEXTS
    for utterance, waveform in zip(utterances, WAVEFORMS, strict=True):
        np.testing.assert_array_equal(utterance.audio, waveform, strict=True)


def test_a_split_indexes_like_a_list(folder):
    split = load_corpus(folder, "train")
    for i in (-1, -8, np.int32(3)):
        assert split[i].text == split.text(i) == TEXTS[i]
        np.testing.assert_array_equal(split.audio([i])[0], WAVEFORMS[i])
    assert [utterance.text for utterance in split[6:1:-2]] == TEXTS[6:1:-2]
    assert split.audio([]) == []
    for i in (8, -9):
        with pytest.raises(IndexError):
            split.audio([i])


def test_the_index_needs_no_shard_and_audio_only_its_own(folder):
    for shard in folder.rglob("*-train.array_record-0000[02]-*"):
        shard.unlink()
    split = load_corpus(folder, "train")
    assert split.speakers == ["007", "7", "b", "zoë"]
    np.testing.assert_array_equal(
        split.speaker_index, np.int32([1, 0, 3, 1, 2, 0, 1, 2]), strict=True
    )
    assert split.samples.tolist() == [len(waveform) for waveform in WAVEFORMS]
    assert split.text_lengths.tolist() == [len(text) for text in TEXTS]
    assert [split.text(i) for i in range(8)] == TEXTS
    assert len(split.audio([3, 4, 5])) == 3
    with pytest.raises(CorpusError, match="missing or damaged"):
        split.audio([0])


def test_threads_share_a_split(folder):
    split = load_corpus(folder, "train")
    requests = np.random.default_rng(0).integers(8, size=(16, 20))
    with ThreadPoolExecutor(8) as pool:
        for indices, waveforms in zip(requests, pool.map(split.audio, requests), strict=True):
            for i, waveform in zip(indices, waveforms, strict=True):
                np.testing.assert_array_equal(waveform, WAVEFORMS[i])


def test_the_folder_can_move_and_so_can_the_working_directory(folder, tmp_path, monkeypatch):
    folder.rename(tmp_path / "moved [é]@2")
    monkeypatch.chdir(tmp_path)
    split = load_corpus("moved [é]@2", "dev-clean")
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(split[0].audio, WAVEFORMS[0])


@pytest.mark.parametrize("pattern", ["train.npz", "*-train.array_record-00000-*"])
@pytest.mark.parametrize("size", [0, 100])
def test_a_truncated_file_is_named(folder, pattern, size):
    (path,) = folder.rglob(pattern)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(CorpusError, match=f"{path.name} is missing or damaged"):
        load_corpus(folder, "train")[0]


def test_an_unknown_split_names_the_existing_ones(folder):
    with pytest.raises(CorpusError, match="train, dev-clean"):
        load_corpus(folder, "test")


def test_a_missing_folder_says_how_to_make_it(tmp_path):
    with pytest.raises(CorpusError, match="fl-jax prepare"):
        read_report(tmp_path / "nowhere")


@pytest.mark.parametrize("report", [None, "{", "[]", "{}"])
def test_an_unprepared_folder_is_refused(tmp_path, report):
    if report is not None:
        (tmp_path / "report.json").write_text(report)
    with pytest.raises(CorpusError, match="not a prepared corpus"):
        read_report(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps({"format_version": 4}))
    with pytest.raises(CorpusError, match="Upgrade"):
        read_report(tmp_path)
