import numpy as np
import pytest
import soundfile

from fl_jax.data.corpus import load_corpus
from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.readers import kaldi


def directory(folder, scp="u a.wav", text="u yes", utt2spk="u ann", segments=None):
    folder.mkdir(parents=True, exist_ok=True)
    files = {"wav.scp": scp, "text": text, "utt2spk": utt2spk, "segments": segments}
    for name, content in files.items():
        if content is not None:
            (folder / name).write_text(content, encoding="utf-8")
    return folder


def test_a_recipes_directories_are_its_splits(tmp_path, write_wav, prepared):
    write_wav(tmp_path / "wav/my take.wav")
    directory(
        tmp_path / "data/train_a",
        scp=f"u1 wav/my take.wav\r\n\r\nu2\t{tmp_path}/wav/my take.wav \nu3 x.wav\nu4 x.wav\n",
        text="\ufeffu2 [noise] GO <unk> on\nu1 Stop!\nu3 who\nu5 where\n",
        utt2spk="u1 007\nu2 7\nu4 7\nu5 7\n",
    )
    write_wav(directory(tmp_path / "data/eval.92") / "a.wav")
    rows, report, _ = prepared("kaldi", tmp_path / "data")
    assert rows == {"train_a": [("007", "stop"), ("7", "go on")], "eval.92": [("ann", "yes")]}
    assert report["skipped"] == [
        {"file": "u3", "reason": "not in utt2spk"},
        {"file": "u4", "reason": "not in text"},
        {"file": "u5", "reason": "u5 is not in wav.scp"},
    ]


@pytest.mark.parametrize(("name", "split"), [("mine", "train"), ("test", "test")])
def test_a_lone_directory(tmp_path, name, split):
    assert list(kaldi.read(source=directory(tmp_path / name)).splits) == [split]


def segmented(folder, file, spans):
    return directory(
        folder,
        scp=f"r {file}",
        text="".join(f"u{i} yes\n" for i in range(len(spans))),
        utt2spk="".join(f"u{i} ann\n" for i in range(len(spans))),
        segments="".join(f"u{i} r {span}\n" for i, span in enumerate(spans)),
    )


@pytest.mark.parametrize("file", ["r.wav", "r.flac", "r.ogg", "r.mp3"])
def test_segments_are_cut_without_decoding_the_rest(tmp_path, prepared, monkeypatch, file):
    seconds = np.arange(160_000) / 16000
    soundfile.write(tmp_path / file, 0.4 * np.sin(2 * np.pi * 100 * seconds**2), 16000)
    whole = soundfile.read(tmp_path / file)[0]
    spans = ["6.5 7", "0 0.25", "9.5 -1", "9.75 10.2", "3 2", "11 12", "9 15"]
    decoded, read = [], soundfile.SoundFile.read

    def counted(self, *args, **kwargs):
        frames = read(self, *args, **kwargs)
        decoded.append(len(frames))
        return frames

    monkeypatch.setattr(soundfile.SoundFile, "read", counted)
    _, report, out = prepared("kaldi", segmented(tmp_path / "data", file, spans))

    assert sum(decoded) < len(whole)
    expected = [whole[104_000:112_000], whole[:4000], whole[152_000:], whole[156_000:]]
    for utterance, audio in zip(load_corpus(out, "train"), expected, strict=True):
        np.testing.assert_allclose(utterance.audio, audio, atol=1e-4)
    assert [clip["file"] for clip in report["skipped"]] == [f"{file} (u{i})" for i in (4, 5, 6)]


def test_segment_times_hold_at_another_rate(tmp_path, prepared):
    soundfile.write(tmp_path / "r.wav", np.repeat([[0, 0], [0.5, 0], [0, 0]], 44100, 0), 44100)
    _, _, out = prepared("kaldi", segmented(tmp_path / "data", "r.wav", ["1 2"]))
    (utterance,) = load_corpus(out, "train")
    assert len(utterance.audio) == 16000
    np.testing.assert_allclose(utterance.audio[200:-200], 0.25, atol=1e-3)


def test_a_command_is_refused_and_never_run(tmp_path, prepared):
    directory(tmp_path, scp=f"u a.wav\nv touch {tmp_path}/ran | \n")
    with pytest.raises(CorpusError, match=r"wav\.scp, line 2: this is a command"):
        prepared("kaldi", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"utt2spk": None}, "Cannot read .*utt2spk"),
        ({"utt2spk": "u"}, "utt2spk, line 1: expected"),
        ({"text": "u yes\nu no"}, "text, line 2: u is also on line 1"),
        ({"segments": "u r 0,5 1,5"}, "segments, line 1: expected"),
        ({"segments": "u r 0 inf"}, "segments, line 1: expected"),
        ({"segments": "\nu"}, "segments, line 2: expected"),
    ],
)
def test_mistakes_name_the_file_and_line(tmp_path, files, message):
    with pytest.raises(CorpusError, match=message):
        kaldi.read(source=directory(tmp_path, **files))
