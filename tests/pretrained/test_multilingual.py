"""MMS's languages, and runs from MMS and from w2v-BERT, against transformers."""

import json

import numpy as np
import pytest
import safetensors.numpy

import fl_jax
from fl_jax.cli.main import main
from tests.pretrained import tiny
from tests.pretrained.runs import tune
from tests.pretrained.tiny import transformers
from tests.small_runs import KNOWN_SEED, weights

FRENCH = ["|", *"abcdefghijklmnopqrstuvwxyzé'", "<unk>", "<pad>"]


@pytest.fixture
def mms(tmp_path):
    """With English in its model.safetensors, and French in a file of its own."""
    folder = tmp_path / "mms"
    oracle = tiny.wav2vec2(folder, do_stable_layer_norm=True, adapter_attn_dim=5)
    save_french(folder, oracle, seed=0)
    tokens = {
        "eng": tiny.CAPITALS,
        "fra": FRENCH,
        "srp-script_latin": FRENCH,
        "srp-script_cyrillic": FRENCH,
    }
    ids = {code: {token: n for n, token in enumerate(own)} for code, own in tokens.items()}
    (folder / "vocab.json").write_text(json.dumps(ids))
    tiny.amend(folder, "tokenizer_config.json", target_lang="eng")
    return folder, oracle


def save_french(folder, oracle, seed):
    shapes = {name: x.shape for name, x in oracle._get_adapters().items()}
    shapes |= {"lm_head.weight": (len(FRENCH), 16), "lm_head.bias": (len(FRENCH),)}
    rng = np.random.default_rng(seed)
    tensors = {name: rng.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter.fra.safetensors", {"format": "pt"})


def assert_transformers_loads_the_export(run, clip):
    export = run.with_name("export")
    assert main(["export", str(run), "--out", str(export), "--allow-worse"]) == 0
    oracle, info = transformers.AutoModelForCTC.from_pretrained(export, output_loading_info=True)
    assert not any(info.values())
    processor, ours = transformers.AutoProcessor.from_pretrained(export), fl_jax.load_model(run)
    logits = oracle(**tiny.inputs(export, clip)).logits[0].detach()
    np.testing.assert_allclose(ours.logits(clip), logits, atol=1e-4)
    text = processor.decode(logits.argmax(-1), skip_special_tokens=True)
    assert ours.transcribe([clip]) == [" ".join(text.split())]


def test_a_runs_hypotheses_serve_it_and_its_start_but_no_other_language(
    mms, corpus, tmp_path, capsys
):
    (folder, _), run = mms, tmp_path / "run"
    tune(corpus, folder, run, "train=lm_head.*", "rounds=1")

    def decodes(*command):
        capsys.readouterr()
        assert main(list(map(str, command))) == 0
        return " on test  " in capsys.readouterr().err

    assert not decodes("compare", folder, run)
    french = ("evaluate", run, "--language", "fr")
    assert (decodes(*french), decodes(*french)) == (True, False)


def test_a_language_brings_its_adapters_its_head_and_its_vocabulary(mms):
    (folder, oracle), (clip,) = mms, tiny.noise(7000)
    given = tiny.heard_by(folder, clip)
    np.testing.assert_allclose(
        fl_jax.load_model(folder).logits(clip), oracle(given).logits[0].detach(), atol=1e-4
    )
    oracle = transformers.AutoModelForCTC.from_pretrained(folder)
    oracle.load_adapter("fra")
    ours, expected = fl_jax.load_model(folder, language="French"), oracle(given).logits[0].detach()
    np.testing.assert_allclose(ours.logits(clip), expected, atol=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, target_lang="fra")
    text = tokenizer.decode(expected.argmax(-1)).replace("<unk>", "")
    assert ours.transcribe([clip]) == [" ".join(text.split())]
    for language, message in (("sr", "any of srp-"), ("srp-script_latin", "no adapter.srp-")):
        with pytest.raises(fl_jax.UsageError, match=message):
            fl_jax.load_model(folder, language=language)


def test_an_adapter_goes_on_the_layers_of_the_language_that_it_names(mms, tmp_path):
    peft = pytest.importorskip("peft", reason=tiny.REASON)
    (folder, _), (clip,) = mms, tiny.noise(7000)
    base = transformers.AutoModelForCTC.from_pretrained(folder)
    base.load_adapter("fra")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    oracle = peft.get_peft_model(base, config).eval()
    oracle.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, target_lang="fra")
    tokenizer.save_pretrained(tmp_path / "adapter")
    expected = oracle(tiny.heard_by(folder, clip)).logits[0].detach()
    ours = fl_jax.load_model(tmp_path / "adapter")
    np.testing.assert_allclose(ours.logits(clip), expected, atol=1e-4)


def test_a_run_from_mms_keeps_its_language_and_shares_no_noise_with_another_file(
    mms, corpus, tmp_path
):
    (folder, oracle), (clip,) = mms, tiny.noise(7000)
    settings = ["pretrained.language=fr", "train=*.1.adapter_layer.*,lm_head.*"]
    settings += ["lora.rank=2", "lora.layers=*.1.attention.q_proj"]
    tune(corpus, folder, tmp_path / "run", *settings)
    save_french(folder, oracle, seed=1)
    tune(corpus, folder, tmp_path / "other", *settings)
    sources = [
        json.loads((tmp_path / x / "run.json").read_text())["sources"] for x in ("run", "other")
    ]
    assert sources[0]["pretrained.language"] != sources[1]["pretrained.language"]
    (folder / "adapter.fra.safetensors").unlink()
    assert_transformers_loads_the_export(tmp_path / "run", clip)


def test_w2v_bert_without_a_head_trains_alike_with_and_without_the_cache(corpus, tmp_path):
    tiny.w2v_bert(tmp_path / "public", "Wav2Vec2BertModel", vocab_size=None, add_adapter=True)
    settings = [
        "train=lm_head.*,adapter.*.bias",
        "lora.rank=2",
        "lora.layers=encoder.*.1.*.linear_v",
        KNOWN_SEED,
    ]
    tune(corpus, tmp_path / "public", tmp_path / "run", *settings)
    tune(corpus, tmp_path / "public", tmp_path / "whole", *settings, "speed.disk_cache_gb=0")
    np.testing.assert_allclose(weights(tmp_path / "run"), weights(tmp_path / "whole"), atol=1e-4)
    assert_transformers_loads_the_export(tmp_path / "run", *tiny.noise(6640))
