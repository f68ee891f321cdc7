import json
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy

import fl_jax
from fl_jax.cli.main import main
from fl_jax.runs.checkpoints import read_newest
from fl_jax.runs.sources.stored_model import StoredModel
from tests.small_runs import lines, small

CLIP = np.random.default_rng(0).normal(0, 0.1, 9000)
NOISE = ["privacy.noise_multiplier=1", "rounds=2"]


def exported(run, out):
    assert main(["export", str(run), "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="module")
def export(finished, tmp_path_factory):
    return exported(finished[0], tmp_path_factory.mktemp("export") / "model")


def test_an_export_of_our_recogniser_loads_again_and_scores_as_its_run(export, finished, corpus):
    run, summary = finished
    ours, theirs = (fl_jax.load_model(model).logits(CLIP) for model in (export, run))
    np.testing.assert_array_equal(ours, theirs)
    assert ours.shape == (18, 30)
    assert fl_jax.evaluate(export, corpus)["cer"] == summary["test"]["cer"]


def test_an_export_states_the_runs_epsilon_under_an_adjacency_that_allows_for_its_population(
    export, finished
):
    privacy, card = (
        json.loads((export / "privacy.json").read_text()),
        (export / "README.md").read_text(),
    )
    own = finished[1]["privacy"]
    assert (privacy["epsilon"], privacy["delta"]) == (own["epsilon"], own["delta"])
    assert 0 <= float(re.search(r"ε = ([\d.]+)", card)[1]) - own["epsilon"] < 0.01
    assert (privacy["secret_seed"], privacy["adjacency"]) == (True, "zero-out")
    for text in (card, json.dumps(privacy)):
        assert all(words in text for words in ("zero-out", "one speaker", "choice of settings"))


def test_an_export_holds_no_speaker_transcript_path_or_optimizer(export, finished, corpus):
    assert {path.name for path in export.iterdir()} == {
        "README.md",
        "config.json",
        "model.safetensors",
        "privacy.json",
    }
    everything = b"".join(path.read_bytes() for path in export.iterdir())
    train = fl_jax.load_corpus(corpus, "train")
    sentences = [text for i in range(len(train)) if " " in (text := train.text(i))]
    for private in (*train.speakers, *sentences, str(corpus.parents[1])):
        assert private.encode() not in everything
    assert (export / "model.safetensors").stat().st_size < 4.1 * finished[1]["parameters"]


def test_an_export_from_an_older_checkpoint_counts_every_round_written(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "4")
    privacy = json.loads((exported(run, tmp_path / "export") / "privacy.json").read_text())
    assert privacy["epsilon"] == finished[1]["privacy"]["epsilon"]
    assert privacy["trainings"][0]["mechanism"]["rounds"] == 4


def test_an_export_never_replaces_files(finished, tmp_path, capsys):
    (tmp_path / "mine").write_text("kept")
    assert main(["export", str(finished[0]), "--out", str(tmp_path)]) == 2
    assert "not an empty folder" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_run_from_an_export_spends_what_a_run_from_its_run_spends(
    export, finished, corpus, tmp_path
):
    def privacy(start, name, *more):
        overrides = small(corpus, tmp_path / name, f"init_from={start}", *NOISE, *more)
        return fl_jax.run("lamb_perlayer", overrides)["privacy"]

    after_run, after_export = privacy(finished[0], "a"), privacy(export, "b")
    assert after_export["epsilon"] == after_run["epsilon"] > finished[1]["privacy"]["epsilon"]
    again = json.loads((exported(tmp_path / "b", tmp_path / "again") / "privacy.json").read_text())
    assert [each["mechanism"]["rounds"] for each in again["trainings"]] == [4, 2]

    bare = shutil.copytree(export, tmp_path / "bare", ignore=shutil.ignore_patterns("privacy.*"))
    assert "may have used these speakers without a guarantee" in privacy(bare, "c")["reason"]
    card = (exported(tmp_path / "c", tmp_path / "void") / "README.md").read_text()
    assert "has no ε" in card
    assert str(tmp_path) not in card
    vouched = privacy(bare, "d", "privacy.new_speakers=true")
    assert vouched["epsilon"] < after_run["epsilon"]
    assert "never used these speakers" in vouched["scope"][0]
    card = (exported(tmp_path / "d", tmp_path / "vouched") / "README.md").read_text()
    assert "other speakers, who were used for the starting model **without any" in card
    assert privacy(export, "e", "privacy.new_speakers=true")["epsilon"] == after_run["epsilon"]


def test_a_record_does_not_hold_for_weights_that_have_changed_since(export, tmp_path):
    changed = shutil.copytree(export, tmp_path / "changed")
    weights = safetensors.numpy.load_file(changed / "model.safetensors")
    weights["head.bias"] += 1e-3
    safetensors.numpy.save_file(weights, changed / "model.safetensors")
    assert [use.mechanism.rounds for use in StoredModel(export).speaker_uses()] == [4]
    assert [use.mechanism for use in StoredModel(changed).speaker_uses()] == [None]


def test_a_new_head_that_adapters_would_leave_random_is_refused(export, corpus, tmp_path):
    given = [f"init_from={export}", "new_head=true", "lora.rank=2", "lora.layers=*.qkv", *NOISE]
    with pytest.raises(fl_jax.UsageError, match="head would stay random"):
        fl_jax.run("lamb_perlayer", small(corpus, tmp_path, *given))


def test_adapters_on_our_recogniser_are_trained_alone_and_merged(finished, corpus, tmp_path):
    adapters = [
        "lora.rank=2",
        "lora.layers=blocks.0.qkv",
        "train=head.bias",
        "server.optimizer=adam",
    ]
    run = tmp_path / "run"
    overrides = small(corpus, run, f"init_from={finished[0]}", *NOISE, *adapters)
    summary = fl_jax.run("lamb_perlayer", overrides)
    assert summary["trained_parameters"] == 2 * 48 + 30
    (_, (before,)), (_, (after,)) = (
        read_newest(x / "checkpoints", "weights") for x in (finished[0], run)
    )
    assert [name for name in before if (before[name] != after[name]).any()] == ["head.bias"]
    assert after["blocks.0.qkv.lora_b"].all()
    heard = [line["raw_hypothesis"] for line in lines(run / "hypotheses" / "test.jsonl")]
    clips = [utterance.audio for utterance in fl_jax.load_corpus(corpus, "test")]
    assert fl_jax.load_model(exported(run, tmp_path / "export")).transcribe(clips) == heard
