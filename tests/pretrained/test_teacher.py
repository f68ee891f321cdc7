"""Clients without transcripts."""

import shutil

import numpy as np
import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.config.files import load_config
from fl_jax.config.parts import feeding
from fl_jax.privacy.accounting.caveats import Scope
from fl_jax.runs.folder import RunFolder
from fl_jax.training.experiment import Experiment
from tests.pretrained import tiny
from tests.small_runs import KNOWN_SEED, lines, small, weights

QUICK = ["rounds=2", "devices=2", "speed.shapes=1", "partition.most_utterances=2", KNOWN_SEED]
SECONDS = (0.9, 1.1, 1.3)


@pytest.fixture(scope="module")
def speech(make_corpus):
    """Corpora of the same audio, given the clients' texts."""

    def with_texts(*texts, speakers=6):
        clients = [
            ("train", f"s{n}", text, seconds)
            for n in range(speakers)
            for text, seconds in zip(texts, SECONDS, strict=True)
        ]
        scored = [(split, f"{split}{n}", "yes", 1) for split in ("dev", "test") for n in range(2)]
        return make_corpus(scored + clients)

    return with_texts


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    tiny.parakeet(folder)
    return folder


def unlabelled(data, public, out, *more):
    own = [f"data={data}", f"init_from={public}", f"out={out}", "train=*.norm_out.bias"]
    return [*own, *QUICK, "model.dtype=float32", *more]


def set_up(data, public, out, *more):
    config = load_config("parakeet_unlabelled", unlabelled(data, public, out, *more))
    return Experiment.of(config, RunFolder(out))


def test_the_weights_do_not_follow_the_clients_transcripts(speech, public, tmp_path):
    corpora = {"none": ("", "", ""), "some": ("yes", "far too much to say " * 9, "")}
    for name, texts in corpora.items():
        fl_jax.run("parakeet_unlabelled", unlabelled(speech(*texts), public, tmp_path / name))
    np.testing.assert_array_equal(weights(tmp_path / "none"), weights(tmp_path / "some"))
    assert all(line["loss"] > 0 for line in lines(tmp_path / "none" / "metrics.jsonl"))
    assert fl_jax.attack(tmp_path / "none")["members"] == 6


def test_sentences_that_share_a_cpus_lanes_train_as_they_do_alone(
    make_corpus, public, tmp_path, monkeypatch
):
    clients = [("train", f"s{n}", "", 2.1 + n / 4) for n in range(12)]
    data = make_corpus([*clients, ("dev", "d", "yes", 1), ("test", "t", "yes", 1)])
    exact = ["rounds=1", "devices=1", "privacy.epsilon=null", "privacy.noise_multiplier=0"]
    fl_jax.run("parakeet_unlabelled", unlabelled(data, public, tmp_path / "alone", *exact))
    monkeypatch.setattr(feeding, "CPU_CACHE_BYTES", 1000)  # So that this model counts as large.
    buckets = set_up(data, public, tmp_path / "shared", *exact).cohorts.buckets
    assert any(bucket.kind.lanes for bucket in buckets.values())
    fl_jax.run("parakeet_unlabelled", unlabelled(data, public, tmp_path / "shared", *exact))
    np.testing.assert_allclose(weights(tmp_path / "shared"), weights(tmp_path / "alone"), atol=1e-4)


def test_a_label_is_what_the_teacher_hears_in_that_clip_alone(speech, public, tmp_path):
    train = set_up(speech("", "", ""), public, tmp_path).corpus.train
    teacher = fl_jax.load_model(public)
    heard = [teacher.transcribe([train.audio(index)])[0] for index in range(len(train))]
    assert train.transcripts() == heard
    assert len(set(heard)) > len(heard) / 2


def test_a_public_model_teaches_the_papers_recogniser_and_must_stay_the_same(speech, tmp_path):
    tiny.parakeet(teacher := tmp_path / "teacher")
    given = small(speech("", "", ""), tmp_path / "run", f"teacher={teacher}", "privacy.delta=1e-3")
    fl_jax.run("lamb_perlayer", [*given, "rounds=1"])
    assert lines(tmp_path / "run" / "metrics.jsonl")[0]["loss"] > 0
    fl_jax.export(tmp_path / "run", tmp_path / "export", allow_worse=True)
    assert "public teacher had heard: a saved" in (tmp_path / "export" / "README.md").read_text()
    for start in ("run", "export"):
        own = [f"init_from={tmp_path / start}", "teacher=start", f"out={tmp_path / 'next'}"]
        config = load_config("lamb_perlayer", [*given, *own])
        setup = Experiment.of(config, RunFolder(config.out), is_trial=True)
        assert Scope.FINE_TUNING in setup.ledger.scope
    shutil.rmtree(teacher)
    tiny.parakeet(teacher, num_hidden_layers=1)
    with pytest.raises(fl_jax.UsageError, match="has changed since this run began"):
        fl_jax.run("lamb_perlayer", given)


def test_a_teacher_that_has_heard_speakers_is_refused(speech, public, finished, tmp_path):
    fl_jax.export(finished[0], tmp_path / "export", allow_worse=True)
    for teacher in (finished[0], tmp_path / "export"):
        with pytest.raises(fl_jax.UsageError, match="would not count whom it has heard"):
            set_up(speech("", "", ""), public, tmp_path / "run", f"teacher={teacher}")


def test_without_a_teacher_the_error_names_one(speech, public, tmp_path):
    given = unlabelled(speech("", "", ""), public, tmp_path / "run")
    with pytest.raises(fl_jax.UsageError, match=r"18 utterances with no transcript.*`teacher`"):
        fl_jax.run("parakeet_private", given)


def test_a_dry_run_labels_nobody(speech, public, tmp_path, monkeypatch):
    monkeypatch.delattr("fl_jax.evaluation.teacher.Teacher.__call__")
    given = unlabelled(speech("", "", ""), public, tmp_path / "run")
    assert main(["run", "parakeet_unlabelled", *given, "--dry-run"]) == 0


def test_only_what_has_a_transcript_is_scored(speech, public):
    scores = fl_jax.evaluate(public, data=speech("yes no", "", ""), split="train")
    assert (scores["utterances"], scores["words"]) == (6, 12)
    with pytest.raises(fl_jax.UsageError, match="No utterance of train has a transcript"):
        fl_jax.evaluate(public, data=speech("", "", ""), split="train")
