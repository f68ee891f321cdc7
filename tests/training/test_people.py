"""What ε says when a corpus's speakers are not its people."""

import json
from pathlib import Path

import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.data_prep.prepare import prepare
from fl_jax.privacy.mechanism import Mechanism
from fl_jax.privacy.statement import LOOKS_SPLIT
from fl_jax.runs.lineage import Lineage, SpeakerUse
from tests.small_runs import lines, small

pytestmark = pytest.mark.usefixtures("rounds_reused")

SHORT = ("rounds=2", "splits.dev=null", "privacy.noise_multiplier=1")


def test_a_corpus_that_looks_split_says_so_wherever_epsilon_stands(make_corpus, tmp_path, capsys):
    rows = [("train", f"{k // 3}-{k}", "yes", 0.4) for k in range(12)] * 2
    corpus = make_corpus([*rows, ("test", "cy", "no", 0.4)])
    assert main(["run", "lamb_perlayer", *small(corpus, tmp_path, *SHORT)]) == 0
    assert "one person is split" in capsys.readouterr().out
    assert main(["privacy", "--run", str(tmp_path)]) == 0
    assert "one person is split" in capsys.readouterr().out
    for name in ("summary.json", "metrics.jsonl"):
        assert "one person is split" in (tmp_path / name).read_text()
    assert "one person is split" in fl_jax.report(tmp_path).read_text()
    (heard,) = lines(Path(fl_jax.evaluate(tmp_path, split="test")["hypotheses"]))
    assert (heard["id"], heard["speaker"]) == ("24", "cy")


def test_a_corpus_without_speakers_has_no_epsilon(make_corpus, tmp_path):
    made = make_corpus([("train", "x", "yes", 0.4)] * 12 + [("test", "y", "no", 0.4)])
    manifest = made.with_name("rows.csv")
    manifest.write_text(manifest.read_text().replace("speaker", "room"))
    prepare("manifest", tmp_path / "corpus", source=manifest)
    summary = fl_jax.run("lamb_perlayer", small(tmp_path / "corpus", tmp_path / "run", *SHORT))
    assert summary["privacy"]["epsilon"] is None
    assert "names no speakers" in json.dumps(summary["privacy"])


def test_a_starting_model_is_matched_under_a_persons_other_names():
    private = Mechanism(population=2, cohort_size=1, noise_multiplier=1, rounds=1)
    aliases = {"19-1": "ann", "19-2": "ann"}

    def after(*speakers):
        return Lineage(["ann"], [SpeakerUse("seed", list(speakers), private)], aliases=aliases)

    assert not after("26-1", "26-2").overlapping()
    assert after("19-1", "26-1").overlapping()
    assert after("19-1", "26-1").reason_for_no_epsilon("poisson") is None
    assert "several people" in after("19-1", "19-2").reason_for_no_epsilon("poisson")


def test_names_alone_show_that_an_older_run_was_split():
    def scope(*speakers):
        return Lineage.from_json({"speakers": speakers, "earlier": []}).scope()

    assert (scope("ann", "sp0.9-ann", "bob"), scope("ann", "bob")) == ((LOOKS_SPLIT,), ())


def test_a_split_starting_model_is_known_after_its_corpus_is_put_right():
    private = Mechanism(population=3, cohort_size=1, noise_multiplier=1, rounds=1)
    split = SpeakerUse("seed", ["19-1", "19-2", "26-1"], private, looks_split=True)
    assert "several people" in Lineage(["19", "26"], [split]).reason_for_no_epsilon("poisson")
    assert Lineage(["ann", "bob"], [split]).scope() == (LOOKS_SPLIT,)
