import json

import pytest

import fl_jax
from fl_jax.cli.main import main

TEXTS = ["Pay 15.", "A well-known road", "Twenty colours"]
RIGHT = [{"id": str(number), "hypothesis": text} for number, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def data(make_corpus):
    return make_corpus([("test", f"s{n}", text, 0.1 + n) for n, text in enumerate(TEXTS)])


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_file_is_matched_by_id_however_it_was_saved(data, tmp_path):
    path = tmp_path / "theirs.txt.json"
    path.write_text(
        '\ufeff{"ID": 2, "Hypothesis": "20 colors"}\r\n\r\n{"id": "0", "hypothesis": "pay 50"}\r\n'
        '{"id": 1, "hypothesis": "A WELL KNOWN ROAD", "score": 0.3}'
    )
    standard, whisper = (fl_jax.evaluate(path, data, normalizer=x) for x in ("standard", "whisper"))
    assert (standard["normalizer"], standard["word_errors"], standard["words"]) == (
        "standard-2",
        3,
        8,
    )
    assert (whisper["normalizer"], whisper["word_errors"]) == ("whisper", 1)
    found = fl_jax.compare(path, saved(tmp_path / "right.jsonl", RIGHT), data)
    assert (found["wers"], found["normalizer"]) == ([37.5, 0], "standard-2")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (RIGHT[1:], "1 missing ('0')"),
        (RIGHT + RIGHT[2:], "1 repeated ('2')"),
        ([*RIGHT, {"id": "x\x1b", "hypothesis": ""}], "1 unknown ('x\\x1b')"),
        ([*RIGHT[1:], {"id": "0", "hypothesis": None}], "1 without text ('0')"),
        (
            [{"id": "0", "text": "pay"}],
            "line 1: it needs `id` and `hypothesis`, and has 'id', 'text'",
        ),
        ([], "3 missing"),
    ],
)
def test_ids_that_do_not_match_are_named(rows, message, data, tmp_path, capsys):
    assert main(["evaluate", str(saved(tmp_path / "x.jsonl", rows)), "--data", str(data)]) == 2
    assert message in capsys.readouterr().err


def test_a_runs_own_file_is_scored_by_its_raw_text(data, tmp_path):
    rows = [x | {"raw_hypothesis": x["hypothesis"], "normalizer": "whisper"} for x in RIGHT]
    rows[2]["hypothesis"] = "20 colors"
    assert fl_jax.evaluate(saved(tmp_path / "test.jsonl", rows), data)["wer"] == 0


def test_a_runs_own_file_scores_as_the_run_does(finished):
    run, summary = finished
    found = fl_jax.compare(run / "hypotheses" / "test.jsonl", run)
    assert found["wers"] == [summary["test"]["wer"]] * 2
    other = fl_jax.evaluate(run, normalizer="whisper")
    assert other["hypotheses"].endswith("test-whisper.jsonl")


def test_speech_clients_score_as_evaluate_does_in_order_or_by_id(data):
    clients = fl_jax.SpeechClients(data, "test", seconds=1.5)  # The last utterance is too long.
    assert clients.ids == ["0", "1"]
    for given in (["pay 50!", "A Well Known Road"], {"1": "a well-known road", "0": "Pay 50"}):
        assert clients.score(given)["word_errors"] == 1 + 2
    for wrong in ("ab", {"0": "pay 15"}, [None, "a"]):
        with pytest.raises(ValueError, match="hypotheses"):
            clients.score(wrong)
