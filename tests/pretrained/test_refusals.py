import json

import pytest

import fl_jax
from fl_jax.cli.main import main
from tests.pretrained import tiny
from tests.pretrained.runs import tune


@pytest.fixture
def public(tmp_path):
    tiny.wav2vec2(tmp_path / "public")
    return tmp_path / "public"


def edit(**changes):
    def apply(folder):
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(
            json.dumps({k: v for k, v in config.items() if v != "-"})
        )

    return apply


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-20])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (edit(model_type="wavlm"), "type 'wavlm'"),
        (edit(auto_map={"AutoModel": "evil.Model"}), "remote code"),
        (edit(quantization_config={"bits": 8}), "quantized"),
        (edit(add_adapter=True), "`add_adapter`"),
        (edit(hidden_act="mish"), "activation 'mish'"),
        (edit(hidden_size="-"), "lack 'hidden_size'"),
        (edit(num_hidden_layers=3), "encoder.layers.2.* is missing"),
        (edit(num_hidden_layers=10**9), "blocks"),
        (edit(fl_jax_export=99), "Upgrade fl-jax"),
        (cut("model.safetensors"), "model.safetensors is missing, cut short"),
        (cut("config.json"), "config.json is cut short"),
        (lambda x: (x / "model.safetensors").rename(x / "pytorch_model.bin"), "Pickled"),
        (lambda x: (x / "vocab.json").unlink(), "no vocab.json"),
        (lambda x: (x / "config.json").unlink(), "neither run.json nor config.json"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_the_cause(spoil, message, public):
    spoil(public)
    with pytest.raises(fl_jax.UsageError, match=message):
        fl_jax.load_model(public).transcribe(tiny.noise(900))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train=blocks.*"], "train: 'blocks.\\*' matches no"),
        (["train=*.k_proj.bias"], "nothing to train"),
        (["train=lm_head.*", "freeze=lm_head.*"], "nothing to train"),
        (["lora.layers=*.q_proj"], "needs lora.rank"),
        (["lora.rank=2"], "needs lora.layers"),
        (["lora.rank=2", "lora.layers=*.layer_norm"], "lora.layers: .* matches no"),
        (["lora.rank=17", "lora.layers=*.q_proj"], "lora.rank=17 exceeds"),
        (["pretrained.blocks=3"], "has only 2"),
        (["tokenizer.kind=sentencepiece"], "its own network and tokenizer"),
        (["init_from=null", "pretrained.blocks=1"], "need such a model"),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused(overrides, message, public, corpus):
    with pytest.raises(fl_jax.UsageError, match=message):
        tune(corpus, public, public.with_name("run"), *overrides)
    assert [x.name for x in public.with_name("run").glob("[!.]*")] == ["secret"]  # tune's own


@pytest.mark.parametrize(
    "clips", [tiny.noise(900)[0], [[1, 2, 3]], [[[0.1, 0.2]]], [[float("nan")]]]
)
def test_what_is_no_list_of_clips_is_refused(clips, public):
    with pytest.raises(ValueError, match="A clip"):
        fl_jax.load_model(public).transcribe(clips)


def test_a_model_that_is_no_run_is_scored_on_a_corpus_that_is_named(public, corpus, capsys):
    assert main(["evaluate", str(public)]) == 2
    assert "--data" in capsys.readouterr().err
    before = sorted(public.iterdir())
    scores = fl_jax.evaluate(public, corpus)
    assert scores["utterances"] == len(fl_jax.load_corpus(corpus, "test"))
    assert (scores["hypotheses"], sorted(public.iterdir())) == (None, before)
