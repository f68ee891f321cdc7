"""A run beside the model that it began from, and the blank's offset that dev chooses."""

import json
import shutil

import jiwer
import numpy as np
import pytest
import safetensors.numpy

import fl_jax
from fl_jax.cli.main import main
from fl_jax.data.utterances import Utterances
from fl_jax.evaluation.decoding.decoder import Decoder
from fl_jax.models.pretrained.families import model_of
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.reading import read_checkpoint
from tests.pretrained import tiny
from tests.pretrained.batches import batch_of
from tests.pretrained.runs import tune
from tests.pretrained.tiny import torch, transformers
from tests.small_runs import lines, unsealed

BIASES = ["train=encoder.layers.1.final_layer_norm.bias", "server.learning_rate=0.001"]
# They make the blank certain, leave the model alone, and make the blank impossible.
OFFSETS = "pretrained.blank_offsets=[-200,0,200]"


def with_head(folder, **biases):
    """A model that writes the token with the highest of these biases, whatever it hears."""
    tiny.wav2vec2(folder)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    for token, bias in biases.items():
        weights["lm_head.bias"][tiny.CAPITALS.index({"blank": "<pad>"}.get(token, token))] = bias
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def all_say_a(make_corpus, dev):
    speakers = {"train": [f"s{n}" for n in range(8)], "dev": dev, "test": ["t0", "t1"]}
    clips = [(x, name, "a", 0.5) for x, own in speakers.items() for name in own]
    return make_corpus(3 * clips)  # With one each, they would not look like people.


@pytest.fixture(scope="module")
def says_a(make_corpus):
    return all_say_a(make_corpus, ["d0", "d1", "d2"])


def heard_by_transformers(folder, corpus, split):
    oracle = transformers.AutoModelForCTC.from_pretrained(folder)
    tokenizer, speech = (
        transformers.AutoTokenizer.from_pretrained(folder),
        Utterances.open(corpus, [split]),
    )
    clips = (tiny.heard_by(folder, speech.audio(i)) for i in range(len(speech)))
    return [tokenizer.decode(oracle(clip).logits[0].argmax(-1)).lower() for clip in clips]


def test_a_run_that_ruins_its_model_says_so_and_is_not_exported(says_a, tmp_path, capsys, caplog):
    public, run = with_head(tmp_path / "public", A=50), tmp_path / "run"
    ruinous = ["new_head=true", "train=lm_head.*", "server.learning_rate=0"]
    summary = tune(says_a, public, run, *ruinous)
    for split in ("dev", "test"):
        heard = heard_by_transformers(public, says_a, split)
        assert summary["start"][split]["wer"] == 100 * jiwer.wer(["a"] * len(heard), heard) == 0
        assert summary["start"][split]["change"]["difference"] == summary[split]["wer"] >= 100
    assert "made the model worse: dev WER went from 0.0%" in caplog.text
    assert "against the starting model" in fl_jax.report(run).read_text()
    assert main(["run", str(run / "config.yaml")]) == 0
    assert "WER on test went from 0.0% to" in capsys.readouterr().out

    export = ["export", str(run), "--out", str(tmp_path / "export")]
    assert main(export) == 2
    (run / "summary.json").unlink()  # As in a run that was stopped.
    assert main(export) == 2
    assert capsys.readouterr().err.count("is worse than the model that it began from") == 2
    assert not (tmp_path / "export").exists()
    assert main([*export, "--allow-worse"]) == 0


def test_dev_chooses_the_offset_and_every_reader_of_the_model_gets_it(says_a, tmp_path):
    public, run = with_head(tmp_path / "public", blank=100, A=50), tmp_path / "run"
    summary = tune(says_a, public, run, *BIASES, OFFSETS)
    assert (summary["blank_offset"], summary["start"]["test"]["wer"]) == (200, 100)
    assert summary["test"]["wer"] == fl_jax.evaluate(unsealed(run))["wer"] == 0
    assert main(["export", str(run), "--out", str(tmp_path / "export")]) == 0
    assert heard_by_transformers(tmp_path / "export", says_a, "test") == 6 * ["a"]

    (run / "decoding.json").unlink()
    with pytest.raises(fl_jax.UsageError, match=r"decoding\.json is missing"):
        fl_jax.load_model(run)

    # A run that goes on trains without it, and takes it once.
    assert tune(says_a, public, run, *BIASES, OFFSETS, "rounds=3")["blank_offset"] == 200
    (clip,) = tiny.noise(7000)
    lowered = fl_jax.load_model(public).logits(clip) - fl_jax.load_model(run).logits(clip)
    np.testing.assert_allclose(lowered[:, 0], 200, atol=0.1)
    assert lines(run / "metrics.jsonl")[-1]["loss"] > 20


def test_training_speakers_in_dev_have_no_say_in_the_offset(make_corpus, tmp_path, caplog):
    public = with_head(tmp_path / "public", blank=100, A=50)
    summary = tune(all_say_a(make_corpus, ["s0", "s1"]), public, tmp_path / "run", *BIASES, OFFSETS)
    assert summary["blank_offset"] == -200
    assert "offset stays at -200" in caplog.text


def test_the_speakers_who_chose_the_offset_count_as_public_ever_after(says_a, tmp_path):
    public, first = with_head(tmp_path / "public", blank=100, A=50), tmp_path / "first"
    privacy = tune(says_a, public, first, *BIASES, OFFSETS)["privacy"]
    assert "taken as public, for the blank's offset" in privacy["scope"][-1]
    assert tune(says_a, first, tmp_path / "same", *BIASES)["privacy"]["epsilon"]
    with_dev = [*BIASES, "splits.train=[train,dev]", "splits.dev=null"]
    privacy = tune(says_a, first, tmp_path / "with_dev", *with_dev)["privacy"]
    assert (privacy["epsilon"], "used 3 of these speakers without" in privacy["reason"]) == (
        None,
        True,
    )


def test_an_exports_unnamed_speakers_may_be_in_dev_so_it_has_no_say(says_a, tmp_path):
    public, first = with_head(tmp_path / "public", blank=100, A=50), tmp_path / "first"
    tune(says_a, public, first, *BIASES, "splits.train=[train,dev]", "splits.dev=null")
    assert main(["export", str(first), "--out", str(tmp_path / "export")]) == 0
    for start in ("first", "export"):
        summary = tune(says_a, tmp_path / start, tmp_path / f"after_{start}", *BIASES, OFFSETS)
        assert summary["blank_offset"] == -200


def test_protected_speakers_are_known_in_dev_by_their_recordings(make_corpus, tmp_path):
    """The nth clips of two corpora are the same noise."""
    public, first = with_head(tmp_path / "public", blank=100, A=50), tmp_path / "first"
    earlier = [("train", f"s{n // 3}", "a", 0.5) for n in range(24)]
    tune(
        make_corpus([*earlier, ("test", "t", "a", 0.5)]), public, first, *BIASES, "splits.dev=null"
    )
    renamed = [("dev", f"other {name}", *rest) for _, name, *rest in earlier]
    others = [("train", f"new {n // 3}", "a", 0.6) for n in range(24)]
    later = make_corpus([*renamed, *others, ("test", "t", "a", 0.6)])
    summary = tune(later, first, tmp_path / "second", *BIASES, OFFSETS)
    assert (summary["blank_offset"], bool(summary["privacy"]["epsilon"])) == (-200, True)


def test_runs_share_a_public_models_transcripts_only_while_it_is_the_same(
    says_a, tmp_path, monkeypatch
):
    public = with_head(tmp_path / "public", A=60)
    tune(says_a, public, tmp_path / "first", *BIASES)
    passes, decode = [], Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda *x: (passes.append(1), decode(*x))[1])
    assert tune(says_a, public, tmp_path / "second", *BIASES)["start"]["dev"]["wer"] == 0
    own_passes = len(passes)
    shutil.rmtree(public)
    summary = tune(says_a, with_head(public, B=60), tmp_path / "third", *BIASES)
    assert (summary["start"]["dev"]["wer"], len(passes)) == (100, 2 * own_passes + 2)


def test_the_cohort_follows_the_population_unless_a_size_is_asked_for(corpus, tmp_path, capsys):
    tiny.wav2vec2(tmp_path / "public")
    command = ["run", "wav2vec2_private", f"data={corpus}", f"init_from={tmp_path / 'public'}"]
    command += [f"out={tmp_path / 'run'}", "rounds=4", "privacy.noise_multiplier=2", "devices=2"]
    for given, cohort in ([], 12), (["max_cohort_share=0.1"], 4), (["cohort_size=20"], 20):
        assert main([*command, "speed.shapes=1", *given, "--dry-run", "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        noise = 2 * np.random.default_rng(0).normal(size=(4000, 4, 32))
        ratios = found["noise_against_signal"]
        assert found["privacy"]["sigma"] == pytest.approx(2 / cohort)
        for key, rounds in (("in_a_round", 1), ("in_the_run", 4)):
            norm = np.linalg.norm(noise[:, :rounds].sum(axis=1), axis=-1).mean()
            assert ratios[key] == pytest.approx(norm / (cohort * rounds), rel=0.02)
    for _ in range(2):  # The second time, it resumes.
        assert main([*command, "speed.shapes=1"]) == 0
        assert "32 trained weights need roughly 190 speakers" in capsys.readouterr().err


def test_the_loss_with_a_bonus_and_a_temperature_is_pytorchs_on_such_logits(tmp_path):
    oracle, (clip,) = tiny.wav2vec2(tmp_path), tiny.noise(7000)
    model = model_of(read_checkpoint(tmp_path), Tuning(blank_bonus=1.5, temperature=3))
    targets = model.tokenizer.encode("it's so")
    ours, _ = model.loss(model.init(None), batch_of(model, [clip], [targets]), None)
    oracle.lm_head.bias.data[oracle.config.pad_token_id] += 1.5
    logits = oracle(tiny.heard_by(tmp_path, clip)).logits[0].detach() / 3
    expected = torch.nn.functional.ctc_loss(
        logits.log_softmax(-1),
        torch.tensor(targets),
        (len(logits),),
        (len(targets),),
        reduction="sum",
    )
    assert float(ours) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize(("dev", "status"), [(["s0", "s1"], 0), (["s0", "d0", "d1"], 2)])
def test_no_client_has_a_say_in_an_exports_refusal(make_corpus, tmp_path, dev, status):
    public, run = with_head(tmp_path / "public", A=60), tmp_path / "run"
    summary = tune(
        all_say_a(make_corpus, dev), public, run, *BIASES, "pretrained.blank_offsets=-200"
    )
    assert (summary["start"]["dev"]["wer"], summary["dev"]["wer"]) == (0, 100)
    assert main(["export", str(run), "--out", str(tmp_path / "export")]) == status
