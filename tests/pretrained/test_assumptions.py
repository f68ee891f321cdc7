"""A run asks a public model what its files may have wrong."""

import shutil

import numpy as np
import pytest

import fl_jax
from fl_jax.models.pretrained.listening import with_emitted_blank
from fl_jax.models.pretrained.reading import read_checkpoint
from tests.pretrained import tiny
from tests.pretrained.runs import tune
from tests.pretrained.tiny import torch
from tests.small_runs import KNOWN_SEED, lines


def favouring_blank(folder, tokens=tiny.CAPITALS, bias=20):
    model = tiny.wav2vec2(folder, tokens=tokens)
    with torch.no_grad():
        model.lm_head.bias[model.config.pad_token_id] = bias
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("tokens", "wrong"), [(tiny.CAPITALS, 1), (tiny.BLANK_LAST, 29)])
def test_a_wrong_pad_token_changes_no_loss(tokens, wrong, corpus, tmp_path, caplog):
    right = favouring_blank(tmp_path / "right", tokens)
    tiny.amend(shutil.copytree(right, tmp_path / "wrong"), "config.json", pad_token_id=wrong)
    losses = []
    for name in ("right", "wrong"):
        run = tmp_path / f"from_{name}"
        tune(corpus, tmp_path / name, run, "train=lm_head.*", "rounds=1", KNOWN_SEED)
        losses.append(lines(run / "metrics.jsonl")[0]["loss"])
        assert ("as its blank" in caplog.text) == (name == "wrong")
    assert losses[0] == losses[1]


def test_files_that_agree_on_a_blank_are_not_believed(tmp_path):
    favouring_blank(tmp_path, ["<s>", "<pad>", *tiny.CAPITALS[2:]])
    vocabulary = {token: number for number, token in enumerate(tiny.CAPITALS)}
    tiny.amend(tmp_path, "vocab.json", **vocabulary)
    tiny.amend(tmp_path, "config.json", pad_token_id=0)
    assert with_emitted_blank(read_checkpoint(str(tmp_path)), []).config["pad_token_id"] == 1


def test_a_clip_may_refuse_a_private_model_but_never_shape_it(tmp_path):
    """This model writes its blank only where it hears the clip, which is silence."""
    model, silence = tiny.wav2vec2(tmp_path, feat_extract_norm="layer"), np.zeros(80_000, "f")
    with torch.no_grad():
        hidden = model.wav2vec2(tiny.heard_by(tmp_path, silence)).last_hidden_state[0, 100]
        model.lm_head.weight[0] = 100 * hidden / hidden.dot(hidden)
        model.lm_head.bias[0] = -88
    model.save_pretrained(tmp_path)
    tiny.amend(tmp_path, "config.json", pad_token_id=1)
    checkpoint = read_checkpoint(str(tmp_path))
    assert with_emitted_blank(checkpoint, [silence]).config["pad_token_id"] == 0
    with pytest.raises(
        fl_jax.UsageError, match="token 0 as its blank, where its pad_token_id is 1"
    ):
        with_emitted_blank(checkpoint, [silence], is_private=True)


def test_a_model_of_another_script_is_refused(make_corpus, tmp_path):
    rows = [
        (split, f"{split}{n}", "你好", 1) for split in ("train", "dev", "test") for n in range(6)
    ]
    corpus = make_corpus(rows, language="zh", alphabet="你好")
    tiny.wav2vec2(tmp_path / "public")
    with pytest.raises(fl_jax.UsageError, match="cannot write most of this corpus's letters"):
        tune(corpus, tmp_path / "public", tmp_path / "run", "train=lm_head.*")


def test_whisper_says_when_it_hears_another_language(make_corpus, tmp_path, caplog):
    model = tiny.whisper(tmp_path / "public")
    french = model.generation_config.lang_to_id["<|fr|>"]
    with torch.no_grad():
        model.model.decoder.layer_norm.bias += 20 * model.proj_out.weight[french]
    model.save_pretrained(tmp_path / "public")
    (clip,) = tiny.noise(16_000)
    assert model.detect_language(tiny.heard_by(tmp_path / "public", clip)) == french
    rows = [(split, f"{split}{n}", "oui", 1) for split in ("train", "test") for n in range(6)]
    settings = ["train=decoder.layer_norm.*", "rounds=1", "splits.dev=null"]
    tune(make_corpus(rows), tmp_path / "public", tmp_path / "run", *settings)
    assert "told that the language is en, and it hears fr" in caplog.text
