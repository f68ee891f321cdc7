import json
import shutil
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile

import fl_jax
from fl_jax.cli.main import main
from tests.small_runs import lines, small, unsealed


def test_evaluate_repeats_the_runs_score_and_splits_it_by_speaker(finished, tmp_path, capsys):
    out = unsealed(shutil.copytree(finished[0], tmp_path / "moved"))
    assert main(["evaluate", str(out), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["wer"] == finished[1]["test"]["wer"]
    heard = lines(Path(result["hypotheses"]))
    own = [line for line in heard if line["speaker"] == heard[0]["speaker"]]
    cer = jiwer.cer(*([line[key] for line in own] for key in ("reference", "hypothesis")))
    assert result["speakers"][heard[0]["speaker"]]["cer"] == pytest.approx(100 * cer)


def test_long_and_odd_utterances_of_another_corpus_are_all_scored(finished, make_corpus):
    rows = [("odd", "a", "long " * 120, 35), ("odd", "b", "far too many words", 0.01)]
    result = fl_jax.evaluate(finished[0], data=make_corpus(rows), split="odd")
    assert (result["utterances"], result["words"]) == (2, 124)


def test_transcribe_hears_in_files_what_evaluation_heard(finished, corpus, tmp_path, capsys):
    test = fl_jax.load_corpus(corpus, "test")
    soundfile.write(tmp_path / "a.flac", test[0].audio, 16000)
    soundfile.write(tmp_path / "b.wav", np.stack([test[1].audio] * 2, axis=1), 16000)
    assert main(["transcribe", str(finished[0]), *map(str, sorted(tmp_path.iterdir()))]) == 0
    expected = [line["hypothesis"] for line in lines(finished[0] / "hypotheses/test.jsonl")[:2]]
    assert capsys.readouterr().out.splitlines() == expected
    assert main(["transcribe", str(finished[0]), "missing.wav"]) == 2
    assert "missing.wav" in capsys.readouterr().err


def test_transcribe_prints_as_it_goes_and_outlives_a_bad_file(
    finished, tmp_path, monkeypatch, capsys
):
    printed, files = [], [str(tmp_path / f"{number}.wav") for number in range(6)]
    for file, seconds in zip(files, (3, 0, 1, 2, 5, 0), strict=True):
        soundfile.write(file, np.full(16000 * seconds, 0.1), 16000)

    def hear(model, decoder, clips):
        printed.append(capsys.readouterr().out)
        return [f"{len(clip) // 16000}\ns" for clip in clips]

    monkeypatch.setattr("fl_jax.evaluation.loaded_model._SAMPLES_AT_ONCE", 4 * 16000)
    monkeypatch.setattr("fl_jax.evaluation.loaded_model.LoadedModel._decode", hear)
    assert main(["transcribe", str(finished[0]), *files]) == 2
    assert printed == ["", "3\\ns\n\n1\\ns\n"]
    out, err = capsys.readouterr()
    assert (out, "5.wav" in err) == ("2\\ns\n5\\ns\n\n", True)
    with pytest.raises(ValueError, match=r"1\.wav.*\n.*5\.wav") as refusal:
        fl_jax.transcribe(finished[0], files)
    assert refusal.value.transcripts == ["3\ns", None, "1\ns", "2\ns", "5\ns", None]


def test_subwords_travel_with_the_model(corpus, tmp_path):
    subwords = small(corpus, tmp_path / "a", "partition.public_share=0.25", "rounds=1")
    first = fl_jax.run("subwords", subwords)
    assert fl_jax.evaluate(unsealed(tmp_path / "a"))["cer"] == first["test"]["cer"]
    second = fl_jax.run(
        "lamb_perlayer", small(corpus, tmp_path / "b", f"init_from={tmp_path / 'a'}", "rounds=1")
    )
    assert (tmp_path / "b/tokenizer.model").read_bytes() == (
        tmp_path / "a/tokenizer.model"
    ).read_bytes()
    # The vocabulary came from speakers who are now clients.
    assert first["privacy"]["epsilon"] > 0
    assert second["privacy"]["epsilon"] is None
