"""A stored result serves only for the inputs that gave it. The oracle is a run without seals."""

import json
import shutil

import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.evaluation.leakage.attack import SpeakerLosses
from fl_jax.evaluation.loaded_model import OnDevices
from tests.small_runs import lines, small, unsealed

ROWS = [
    (split, f"{split}{speaker}", "one two", 0.5 + 0.05 * speaker)
    for split in ("train", "test")
    for speaker in range(3)
]


@pytest.fixture
def run(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("fl_jax.evaluation.reports.page._plots", lambda groups: ())
    return shutil.copytree(finished[0], tmp_path / "run")


@pytest.fixture
def passes(monkeypatch):
    """Grows whenever a model is run over some speech."""
    calls = []

    def counted(function):
        return lambda *args, **kwargs: calls.append(function) or function(*args, **kwargs)

    monkeypatch.setattr(OnDevices, "hypotheses", counted(OnDevices.hypotheses))
    monkeypatch.setattr(SpeakerLosses, "__call__", counted(SpeakerLosses.__call__))
    return calls


def edit(path, change):
    path.write_text(change(path.read_text()))


def test_scores_of_a_finished_run_need_no_decoding(run, finished, passes):
    def scores():
        return (
            fl_jax.compare(run, finished[0], by="speech"),
            fl_jax.evaluate(run, split="dev"),
            fl_jax.evaluate(run, normalizer="whisper"),
        )

    kept = scores()
    assert passes == []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fl_jax.evaluation.evaluate.kept_hypotheses", lambda *_: None)
        assert (scores(), len(passes)) == (kept, 4)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("test.jsonl", lambda text: text.replace('"raw_hypothesis": "', '"raw_hypothesis": "x', 1)),
        ("test.jsonl", lambda text: text[:-20]),
        ("test.jsonl", lambda text: "".join(reversed(text.splitlines(keepends=True)))),
        (".test.jsonl.seal", lambda text: text[:-20]),
        (".test.jsonl.seal", lambda text: json.dumps(json.loads(text) | {"format_version": 99})),
    ],
)
def test_damage_costs_one_decoding(name, change, run, finished, passes):
    edit(run / "hypotheses" / name, change)
    assert fl_jax.evaluate(run) == fl_jax.evaluate(run)
    assert len(passes) == 1
    assert lines(run / "hypotheses/test.jsonl") == lines(finished[0] / "hypotheses/test.jsonl")


def test_an_older_run_and_other_code_are_decoded(run, passes, monkeypatch):
    kept = fl_jax.evaluate(run)
    assert (fl_jax.evaluate(unsealed(run)), len(passes)) == (kept, 1)
    monkeypatch.setattr("fl_jax.runs.seals.own_code", lambda: "edited")
    assert (fl_jax.evaluate(run), len(passes)) == (kept, 2)


def test_another_tokenizer_is_another_model(run, passes):
    edit(run / "tokenizer.json", lambda text: text.replace("abc", "cba"))
    fl_jax.evaluate(run)
    assert len(passes) == 1


def test_each_search_and_each_language_model_has_its_own_hypotheses(run, passes, make_corpus):
    lm, data = run / "words.arpa", make_corpus(ROWS)
    words = "".join(f"-1\t{word}\n" for word in ("<unk>", "<s>", "</s>", "one"))
    sections = [
        "\\data\\\nngram 1=4\nngram 2=1\n",
        f"\\1-grams:\n{words}",
        "\\2-grams:\n-1\t<s> one\n",
    ]
    lm.write_text("\n".join([*sections, "\\end\\\n"]))
    searches = [{}, {"beam": 2}, {"beam": 3}, {"lm": lm}, {"lm": lm, "lm_weight": 0.1}]
    for count, search in enumerate(searches, start=1):
        assert fl_jax.evaluate(run, data, **search) == fl_jax.evaluate(run, data, **search)
        assert len(passes) == count
    edit(lm, lambda text: text.replace("one", "two"))
    fl_jax.evaluate(run, data, **searches[-1])
    assert len(passes) == len(searches) + 1


def test_other_recordings_are_decoded_though_the_corpus_claims_to_be_the_same(
    run, passes, make_corpus
):
    data, other = make_corpus(ROWS), make_corpus(ROWS[::-1])
    fl_jax.evaluate(run, data)
    for shard in data.rglob("*test.array_record*"):
        shutil.copy(other / shard.relative_to(data), shard)
    found = fl_jax.evaluate(run, data)
    assert len(passes) == 2
    assert found == fl_jax.evaluate(unsealed(run), data)


def test_a_later_round_outdates_what_an_earlier_one_stored(run, corpus, finished, passes):
    before = fl_jax.attack(run)
    fl_jax.run("lamb_perlayer", small(corpus, run, "diagnostics.every=2", "rounds=6"))
    passes.clear()
    later = fl_jax.evaluate(run)
    assert passes == []
    # As a run leaves them that was extended, and stopped before its end.
    shutil.copytree(finished[0] / "hypotheses", run / "hypotheses", dirs_exist_ok=True)
    assert (fl_jax.evaluate(run), len(passes)) == (later, 1)
    assert (before["round"], fl_jax.attack(run)["round"], len(passes)) == (4, 6, 5)


def test_an_attack_is_computed_once(run, passes):
    first = fl_jax.attack(run)
    (run / "report.html").unlink()
    assert (fl_jax.attack(run), len(passes)) == (first, 4)
    assert f"AUC of {first['auc']:.3f}" in (run / "report.html").read_text()
    edit(run / "attack.json", lambda text: json.dumps(json.loads(text) | {"auc": 0.0}))
    assert (fl_jax.attack(run), len(passes)) == (first, 8)


def test_a_run_knows_the_hypotheses_of_the_export_that_it_began_from(
    run, corpus, tmp_path, passes, capsys
):
    export, later = tmp_path / "export", tmp_path / "later"
    assert main(["export", str(run), "--out", str(export)]) == 0
    given = [f"init_from={export}", "privacy.new_speakers=true", "rounds=1"]
    fl_jax.run("lamb_perlayer", small(corpus, later, *given))
    passes.clear()
    kept = fl_jax.compare(export, later)
    assert passes == []
    capsys.readouterr()
    assert (fl_jax.compare(export, unsealed(later)), len(passes)) == (kept, 2)
    count = len(fl_jax.load_corpus(corpus, "test"))
    assert f"{export} on test  {count}/{count}" in capsys.readouterr().err
