import av
import numpy as np
import pytest
import soundfile

from fl_jax.data.corpus import load_corpus
from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.readers import kaldi
from tests.data_prep.recordings import chirp, pitch, tone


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
def test_segments_are_cut_in_one_pass(tmp_path, prepared, monkeypatch, file):
    soundfile.write(tmp_path / file, chirp(10), 16000)
    whole = soundfile.read(tmp_path / file)[0]
    spans = ["6.5 7", "0 0.25", "9.5 -1", "9.75 10.2", "3 2", "11 12", "9 15"]
    opened, open_file = [], av.open
    monkeypatch.setattr(av, "open", lambda x, **more: opened.append(x) or open_file(x, **more))
    _, report, out = prepared("kaldi", segmented(tmp_path / "data", file, spans))

    assert len(opened) == 1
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


@pytest.mark.parametrize(
    ("entry", "segment", "seconds", "hz"),
    [
        ("flac -c -d -s a.flac |", "0 -1 A", 2, 400),
        ("a.flac", "0.5 1 1", 0.5, 900),
        ("/kaldi/tools/sph2pipe -f wav -p -c 2 a.sph |", None, 2, 900),
        ("sph2pipe -f wav -c 1 -t 0.5:1.5 a.sph |", "0.5 -1", 0.5, 400),
        ("sox 'a.flac' -r 8000 -t wav - remix 2 trim 1 |", None, 1, 900),
        ("sph2pipe -f wav -c 1 a.sph | sox -t wav - -t wav - speed 1.25 |", None, 1.6, 500),
        ("sox a.flac -t wav - remix 1 speed 0.8 |", "1 2.5", 1.5, 320),
        ("ffmpeg -v 8 -i a.flac -ss 1 -t 0.5 -map_channel 0.0.1 -f wav - |", None, 0.5, 900),
    ],
)
def test_a_decoders_pipe_gives_what_it_would_have(tmp_path, prepared, entry, segment, seconds, hz):
    stereo = np.stack([tone(400, seconds=2), tone(900, seconds=2)], axis=1)
    soundfile.write(tmp_path / "a.flac", stereo, 16000)
    soundfile.write(tmp_path / "a.sph", stereo, 16000, format="NIST")
    directory(tmp_path / "data", scp=f"u {entry}", segments=segment and f"u u {segment}")
    (utterance,) = load_corpus(prepared("kaldi", tmp_path / "data")[2], "train")
    assert (len(utterance.audio), pitch(utterance.audio)) == (16000 * seconds, hz)


@pytest.mark.parametrize(
    "command",
    [
        "touch ran",
        "flac -cd a.flac; touch ran",
        "flac -cd $(touch ran)",
        "flac -cd a.flac > ran",
        "sox a.wav b.wav -t wav -",
        "sox a.wav -t wav - reverb",
        "ffmpeg -i a.wav -af atempo=2 -f wav -",
        "flac -cd a.flac | wav-reverberate - -",
    ],
)
def test_any_other_command_is_refused_and_never_run(tmp_path, prepared, monkeypatch, command):
    monkeypatch.chdir(directory(tmp_path, scp=f"u a.wav\nv {command} | \n"))
    with pytest.raises(CorpusError, match=r"wav\.scp, line 2: this is a command"):
        prepared("kaldi", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_ids_facts_and_copies(tmp_path, write_wav, prepared):
    names = {"u1": "ann", "u2": "bob", "u3": "echo7"}
    scp, text = ("".join(f"{name} {x}\n" for name in names) for x in ("a.wav", "yes"))
    write_wav(directory(tmp_path, scp, text, "\n".join(map(" ".join, names.items()))) / "a.wav")
    (tmp_path / "utt2uniq").write_text("u1 u1\nu2 u2\nu3 u1\n")
    (tmp_path / "spk2gender").write_text("ann f\n")
    train = load_corpus(prepared("kaldi", tmp_path)[2], tmp_path.name)
    assert [(x.id, x.speaker) for x in train] == [("u1", "ann"), ("u2", "bob"), ("u3", "ann")]
    assert train.facts == {"gender": ["f", None]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"text": None}, "Cannot read .*text"),
        ({"utt2spk": "u"}, "utt2spk, line 1: expected"),
        ({"text": "u yes\nu no"}, "text, line 2: u is also on line 1"),
        ({"segments": "u r 0 1,500"}, "segments, line 1: expected"),
        ({"segments": "u r 0 inf"}, "segments, line 1: expected"),
        ({"segments": "\nu"}, "segments, line 2: expected"),
    ],
)
def test_mistakes_name_the_file_and_line(tmp_path, files, message):
    with pytest.raises(CorpusError, match=message):
        kaldi.read(source=directory(tmp_path, **files))


def test_one_file_at_two_speeds_is_one_person_under_any_names(tmp_path, write_wav, prepared):
    scp = "u a.wav\nv sox a.wav -t wav - speed 0.9 |"
    write_wav(directory(tmp_path / "Train", scp, "u yes\nv yes", "u ann\nv slowly") / "a.wav")
    assert prepared("kaldi", tmp_path / "Train")[0] == {"train": [("ann", "yes")] * 2}
