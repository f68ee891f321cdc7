"""Canaries in a public model's fine-tuning, and their losses against transformers'."""

import numpy as np
import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.config.settings import Limits
from fl_jax.evaluation.leakage.attack import SpeakerLosses
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.runs.start_files import load_canaries
from tests.pretrained import tiny
from tests.pretrained.runs import tune
from tests.pretrained.tiny import torch, transformers

CANARIES = ["canaries.speakers=3", "canaries.repeats=2"]


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr("fl_jax.evaluation.leakage.attack.report", lambda out: out)


def test_wav2vec2s_canaries_have_the_losses_that_transformers_gives_them(corpus, tmp_path):
    tiny.wav2vec2(tmp_path / "base")
    tune(corpus, tmp_path / "base", run := tmp_path / "run", *CANARIES, "train=lm_head.*")
    assert main(["export", str(run), "--out", str(tmp_path / "tuned"), "--allow-worse"]) == 0
    canaries = load_canaries(RunFolder(run))
    speech = canaries.utterances(canaries.everyone)

    def losses_by_transformers(folder):
        model = transformers.AutoModelForCTC.from_pretrained(folder, ctc_loss_reduction="mean")
        processor = transformers.AutoProcessor.from_pretrained(folder)
        for index in canaries.everyone:
            text = speech.text(index).upper()
            heard = processor(speech.audio(index), text=text, sampling_rate=16000)
            inputs = torch.tensor(np.array(heard.input_values)), torch.tensor([heard.labels])
            yield model.eval()(inputs[0], labels=inputs[1]).loss.item()

    before, after = (np.array([*losses_by_transformers(tmp_path / x)]) for x in ("base", "tuned"))
    content = StoredModel(run).content()
    ours = SpeakerLosses(content, Limits())(content, speech)
    np.testing.assert_allclose(ours, after, rtol=1e-4)
    drops = before - after
    wins = drops[canaries.joined, None] > drops[canaries.kept_out]
    assert fl_jax.attack(run, export=tmp_path / "tuned")["auc"] == pytest.approx(wins.mean())


def test_whispers_adapter_is_attacked_as_its_run_is(corpus, tmp_path):
    tiny.whisper(tmp_path / "base")
    adapter = ["lora.rank=2", "lora.layers=*decoder*.v_proj", "splits.dev=null"]
    tune(corpus, tmp_path / "base", run := tmp_path / "run", *CANARIES, *adapter)
    assert main(["export", str(run), "--out", str(tmp_path / "tuned"), "--adapter"]) == 0
    found = fl_jax.attack(run)
    assert len(found["roc"]["fpr"]) == 7  # Each canary has a score of its own.
    assert fl_jax.attack(run, export=tmp_path / "tuned") == found
