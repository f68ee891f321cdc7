import runpy
import shutil
import sys
from pathlib import Path

import dp_accounting
import jax
import jiwer
import numpy as np
import optax
import pytest

import fl_jax

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_a_flax_model_learns_the_rings():
    assert runpy.run_path(str(EXAMPLES / "own_model.py"))["accuracy"] > 0.95


def test_a_cnn_learns_the_stripes_and_states_the_epsilon_of_its_scan(capsys):
    found = runpy.run_path(str(EXAMPLES / "private_cnn.py"))
    assert found["scores"].mean["accuracy"] > 0.9
    noise = dp_accounting.GaussianDpEvent(found["NOISE_MULTIPLIER"])
    draw = dp_accounting.PoissonSampledDpEvent(found["COHORT_SIZE"] / found["USERS"], noise)
    oracle = dp_accounting.pld.PLDAccountant().compose(draw, found["ROUNDS"])
    assert found["guarantee"].epsilon == pytest.approx(oracle.get_epsilon(1e-5), rel=0.01)
    assert f"ε = {found['guarantee'].epsilon} " in capsys.readouterr().out


def test_personal_norms_beat_a_shared_one_and_a_checkpoint_resumes_exactly(tmp_path, monkeypatch):
    def trained():
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "20"])
        return runpy.run_path(str(EXAMPLES / "personal_batch_norm.py"))

    whole = trained()
    assert whole["own"] > 0.9 > 0.6 > whole["shared"]
    shutil.rmtree(tmp_path / "round-000020")
    for x, y in zip(*(jax.tree.leaves(run["state"]) for run in (whole, trained())), strict=True):
        np.testing.assert_array_equal(x, y)


def test_sign_clipping_finds_the_median():
    state = runpy.run_path(str(EXAMPLES / "own_clipping.py"))["state"]
    assert state.params.tolist() == pytest.approx([1, 1, 1], abs=0.15)


def test_a_speech_model_of_ones_own_needs_only_public_names(corpus, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(corpus), "12"])
    found = runpy.run_path(str(EXAMPLES / "own_speech_model.py"))
    references = [utterance.text for utterance in fl_jax.load_corpus(corpus, "test")]
    words = [text.replace("-", " ") for text in found["hypotheses"]]  # "well-known" is two.
    assert found["scores"]["wer"] == pytest.approx(100 * jiwer.wer(references, words))

    batch = jax.tree.map(np.asarray, found["train"][0])
    logits = np.random.default_rng(0).normal(
        size=(len(batch["frames"]), 150, found["train"].tokens)
    )
    padding = np.arange(150)[None] >= batch["frames"][:, None]
    with jax.numpy_rank_promotion("allow"):
        expected = optax.ctc_loss(logits, padding, batch["labels"].clip(0), batch["labels"] <= 0)
    ours = fl_jax.ctc_loss(logits, batch["frames"], batch["labels"])
    np.testing.assert_allclose(ours, expected, rtol=1e-4)


def test_utterances_that_are_too_long_count_as_missed(corpus):
    clients, split = (
        fl_jax.SpeechClients(corpus, "test", seconds=0.8),
        fl_jax.load_corpus(corpus, "test"),
    )
    heard = []
    for client in clients:
        spaced = np.repeat(client["labels"].clip(0), 2, axis=1) * np.tile([[1, 0]], 26)
        heard += clients.decode(np.eye(clients.tokens)[spaced], [52] * len(spaced))
    missed = sum(len(x.text.split()) for x in split if len(x.audio) > 12_800)
    assert clients.score(heard)["word_errors"] == missed > 0
