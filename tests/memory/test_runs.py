"""Clients with a memory in a run."""

import itertools
import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fl_jax
from fl_jax.cli.main import main
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.execution.client_store import read_store
from fl_jax.runs.checkpoints import clients_path
from fl_jax.runs.stored_run import TrainedRun
from tests.federated.problem import flat
from tests.small_runs import lines, small, unsealed, weights, with_secret

TOP_K = ["aggregator.kind=fl_jax:TopK", "aggregator.options.share=0.1"]
# Deep enough for stacked blocks, of which only one has local layers.
DEEP = ["model.blocks=5", "local=[blocks.1.*norm*,head.bias]"]
PRIVATE = [*DEEP, *TOP_K, "drop_out=0.2", "cohort_size=20"]


def memories(out, number=4):
    return read_store(clients_path(out / "checkpoints", number))


@pytest.fixture(scope="module")
def personal(corpus, tmp_path_factory):
    out = with_secret(tmp_path_factory.mktemp("personal"))
    return out, fl_jax.run("lamb_perlayer", small(corpus, out, *PRIVATE, "splits.dev=train"))


def test_a_run_goes_on_from_before_damaged_memories_to_the_same_end(personal, corpus, tmp_path):
    out = shutil.copytree(personal[0], tmp_path / "run")
    path = clients_path(out / "checkpoints", 4)
    path.write_bytes(path.read_bytes()[:-100])
    summary = fl_jax.run("lamb_perlayer", small(corpus, out, *PRIVATE, "splits.dev=train"))
    assert (out / "checkpoints" / "4.damaged").exists()
    assert_array_equal(weights(out), weights(personal[0]))
    assert_array_equal(flat(memories(out)), flat(memories(personal[0])))
    assert summary["privacy"] == personal[1]["privacy"]


def test_bytes_are_logged_and_local_layers_are_not_among_them(personal):
    local = sum(x.size for name, x in memories(personal[0]).like.items() if "local." in name)
    each = 8 * round(0.1 * (personal[1]["parameters"] - local))
    rows = lines(personal[0] / "metrics.jsonl")
    assert local == 4 * 16 + 30
    assert [row["bytes_sent"] for row in rows] == [each * row["clients"] for row in rows]


def test_other_memories_make_another_model_of_the_same_weights(personal, tmp_path):
    out = shutil.copytree(personal[0], tmp_path / "run")
    assert TrainedRun(out).fingerprint == TrainedRun(personal[0]).fingerprint
    shutil.copy(*(clients_path(out / "checkpoints", number) for number in (2, 4)))
    assert TrainedRun(out).fingerprint != TrainedRun(personal[0]).fingerprint


def test_a_speaker_who_trained_is_heard_with_their_own_layers_and_no_export_has_them(
    personal, corpus, tmp_path
):
    out = shutil.copytree(personal[0], tmp_path / "run")
    by_the_run = lines(out / "hypotheses" / "train.jsonl")
    fl_jax.evaluate(unsealed(out), split="train")
    assert lines(out / "hypotheses" / "train.jsonl") == by_the_run
    again = fl_jax.evaluate(out, split="train", personalize=1, personal_rate=0)
    later = [
        row for last, row in itertools.pairwise(by_the_run) if row["speaker"] == last["speaker"]
    ]
    assert again["cer"] == pytest.approx(Transcripts(later).scores()["cer"])

    assert main(["export", str(out), "--out", str(tmp_path / "export")]) == 0
    corpus = fl_jax.load_corpus(corpus, "train")
    shared = fl_jax.load_model(tmp_path / "export").transcribe(x.audio for x in corpus)
    trained = {corpus.speakers[client] for client in memories(out)}
    pairs = zip(by_the_run, shared, strict=True)
    differing = {row["speaker"] for row, text in pairs if row["raw_hypothesis"] != text}
    assert set() < differing <= trained < set(corpus.speakers)


def test_scaffold_resumes_on_other_devices_and_reports_twice_the_bytes(corpus, tmp_path, finished):
    plain = ["privacy.noise_multiplier=0", "client.correction=SCAFFOLD"]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    summary = fl_jax.run("lamb_perlayer", small(corpus, whole, *plain))
    shutil.copytree(whole, parts)
    shutil.rmtree(parts / "checkpoints" / "4")
    fl_jax.run("lamb_perlayer", small(corpus, parts, *plain, "devices=1"))
    assert_allclose(weights(parts), weights(whole), atol=1e-3)
    assert lines(whole / "metrics.jsonl")[0]["bytes_sent"] == 6 * 8 * summary["parameters"]

    figures = fl_jax.report([whole, finished[0]], tmp_path / "report").parent / "figures"
    points = (figures / "wer_against_bytes.csv").read_text()
    assert f"{4 * 6 * 8 * summary['parameters']:.1f}" in points


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["client.correction=scaffold"], "second sum"),
        (["client.correction=fedprox", "privacy.noise_multiplier=0"], "must be scaffold"),
        (["local=head.bias", "sampling=fixed"], "sampling=separated"),
        (["local=heads.*"], "local: 'heads"),
        (["privacy.noise=skellam", "privacy.bits=6"], "Raise `bits`"),
        (["privacy.noise=skellam", "sampling=poisson", "drop_out=0.1"], "sampling=separated"),
        (["privacy.bits=12"], "skellam"),
    ],
)
def test_a_refusal_comes_before_any_file(overrides, message, corpus, tmp_path):
    with pytest.raises(fl_jax.UsageError, match=message):
        fl_jax.run("lamb_perlayer", small(corpus, tmp_path / "run", *overrides))
    assert not (tmp_path / "run").exists()


def test_personalising_scores_the_later_utterances_before_and_after(finished, corpus, capsys):
    run = str(finished[0])
    rows = lines(finished[0] / "hypotheses" / "test.jsonl")
    speakers = np.array([row["speaker"] for row in rows])
    later = [row for n, row in enumerate(rows) if np.sum(speakers[:n] == row["speaker"]) >= 2]

    unchanged = fl_jax.evaluate(run, personalize=2, personal_rate=0)
    assert unchanged["utterances"] == len(later)
    assert unchanged["words"] == sum(len(row["reference"].split()) for row in later)
    assert (unchanged["wer"], unchanged["gain_interval"]) == (unchanged["wer_before"], [0, 0])

    options = ["--personalize", "2", "--personal-layers", "*", "--personal-rate", "0.01"]
    options += ["--personal-epochs", "10"]
    assert main(["evaluate", run, *options, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["wer_before"], found["cer"] < unchanged["cer"]) == (unchanged["wer"], True)
    assert found["gain"] == pytest.approx(found["wer_before"] - found["wer"])
    assert all(x["gain"] == x["wer_before"] - x["wer"] for x in found["speakers"].values())
    with pytest.raises(ValueError, match="No speaker has more"):
        fl_jax.evaluate(run, personalize=1000)
