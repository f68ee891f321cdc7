"""What a run leaves out is counted, and a source's own splits are used."""

import json

import numpy as np
import pytest

import fl_jax
from fl_jax.runs import resuming as run_settings
from fl_jax.runs.folder import RunFolder
from fl_jax.training.experiment import Experiment
from tests.small_runs import small


@pytest.fixture(scope="module")
def mixed(make_corpus):
    """Six speakers have three long clips and a short one. Two have nothing that can be learnt."""
    rows = [("train", f"s{n}", "yes", x) for n in "abcdef" for x in (2, 2, 0.5, 2)]
    rows += [("train", "long", "yes", 2), ("train", "fast", "yes " * 20, 0.5)]
    return make_corpus([*rows, ("validation", "v", "no", 0.5), ("eval", "e", "no", 0.5)])


def experiment(corpus, out, *overrides):
    config = run_settings.load_experiment("lamb_perlayer", small(corpus, out, *overrides))
    return Experiment.of(run_settings.continued(RunFolder(out), config), RunFolder(out))


def test_a_run_says_how_much_it_leaves_out_and_why(mixed, tmp_path, caplog):
    summary = fl_jax.run("lamb_perlayer", small(mixed, tmp_path, "limits.seconds=1", "rounds=1"))
    assert summary["left_out"] == {
        "utterances": 20,
        "share_of_speech": pytest.approx(38.5 / 41.5),
        "speakers": 2,
    }
    assert "92.8% of the speech, and all that of 2 of 8 speakers" in caplog.text
    assert "19 utterances longer than limits.seconds=1" in caplog.text
    assert "; 1 utterances with a text" in caplog.text
    assert (summary["dev"]["split"], summary["test"]["split"]) == ("validation", "eval")
    assert len(json.loads((tmp_path / "ledger.json").read_text())["speakers"]) == 8


def test_limits_apply_before_the_choice_among_a_speakers_clips(mixed, tmp_path):
    train = experiment(
        mixed, tmp_path, "limits.seconds=1", "partition.most_utterances=1"
    ).speech.train
    seconds = dict(
        zip(np.array(train.speakers)[train.speaker_index], train.samples / 16000, strict=True)
    )
    assert seconds == {"long": 2, "fast": 0.5} | {f"s{n}": 0.5 for n in "abcdef"}


def test_a_run_that_could_learn_nothing_is_refused(mixed, tmp_path):
    with pytest.raises(fl_jax.UsageError, match=r"100\.0% of the speech.*limits\.tokens=2"):
        experiment(mixed, tmp_path, "limits.tokens=2")
