"""Adapters, against PEFT."""

import shutil

import numpy as np
import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.runs.sources.stored_model import StoredModel
from tests.pretrained import tiny
from tests.pretrained.batches import batch_of
from tests.pretrained.runs import tune
from tests.pretrained.tiny import torch, transformers

peft = pytest.importorskip("peft", reason=tiny.REASON)
PART = ["lora.rank=2", "lora.layers=encoder.layers.1.*.q_proj", "train=lm_head.*"]


def adapted(family, folder, **settings):
    """PEFT's model with random factors, which it saves in folder/adapter."""
    family(folder / "base")
    is_whisper = family is tiny.whisper
    loader = transformers.AutoModelForSpeechSeq2Seq if is_whisper else transformers.AutoModelForCTC
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": ["v_proj"]} | settings)
    oracle = peft.get_peft_model(loader.from_pretrained(folder / "base"), config).eval()
    for weight in oracle.parameters():
        weight.data += 0.2 * weight.requires_grad * torch.randn_like(weight)
    oracle.save_pretrained(folder / "adapter")
    return oracle


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {
            "use_rslora": True,
            "rank_pattern": {"1.self_attn.v_proj": 3},
            "alpha_pattern": {"v_proj": 7},
        },
        {"use_dora": True, "bias": "all", "modules_to_save": ["proj_out"]},
        {"target_modules": ["embed_tokens", "fc1"], "bias": "lora_only"},
        {"target_modules": ["q_proj"], "lora_bias": True},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_an_adapted_whisper_has_pefts_logits(settings, tmp_path):
    oracle, (clip,) = adapted(tiny.whisper, tmp_path, **settings), tiny.noise(7000)
    content = StoredModel(tmp_path / "adapter").content().in_language("en", is_asked=True)
    model = content.for_inference()
    ours = model.logits(model.init(None), batch_of(model, [clip], [[5, 6]]))[0, :2]
    tokens = torch.tensor([[*model.rules.prompt, 5]])
    expected = oracle(
        input_features=tiny.heard_by(tmp_path / "base", clip), decoder_input_ids=tokens
    )
    np.testing.assert_allclose(ours, expected.logits[0, 3:].detach(), atol=2e-4)


def test_an_adapted_convolution_has_pefts_logits(tmp_path):
    oracle = adapted(tiny.wav2vec2, tmp_path, target_modules=["conv_layers.1.conv"])
    (clip,) = tiny.noise(7000)
    expected = oracle(tiny.heard_by(tmp_path / "base", clip)).logits[0].detach()
    ours = fl_jax.load_model(tmp_path / "adapter").logits(clip)
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "`peft_type` is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "`init_lora_weights` is 'pissa'"),
        ({"layer_replication": [[0, 1]]}, "`layer_replication`"),
        ({"a_later_variant": True}, "`a_later_variant`"),
        ({"base_model_name_or_path": "/nowhere"}, "'/nowhere', which is not there"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(change, message, tmp_path):
    adapted(tiny.whisper, tmp_path)
    tiny.amend(tmp_path / "adapter", "adapter_config.json", **change)
    with pytest.raises(fl_jax.UsageError, match=message):
        fl_jax.load_model(tmp_path / "adapter")


@pytest.fixture(scope="module")
def exported(corpus, tmp_path_factory):
    """The folder with a public model, a run from it, and that run's adapter."""
    folder = tmp_path_factory.mktemp("exported")
    tiny.wav2vec2(folder / "public")
    tune(corpus, folder / "public", folder / "run", *PART, "pretrained.blank_offsets=3")
    command = ["export", str(folder / "run"), "--out", str(folder / "adapter"), "--allow-worse"]
    assert main([*command, "--adapter"]) == 0
    return folder


@pytest.mark.filterwarnings("error::UserWarning:peft")
def test_peft_loads_our_adapter_and_gives_the_runs_logits(exported):
    base, (clip,) = (
        transformers.AutoModelForCTC.from_pretrained(exported / "public"),
        tiny.noise(7000),
    )
    given = tiny.heard_by(exported / "adapter", clip)
    before = base(given).logits[0].detach()
    expected = peft.PeftModel.from_pretrained(base, exported / "adapter")(given).logits[0].detach()
    for name in ("run", "adapter"):
        np.testing.assert_allclose(
            fl_jax.load_model(exported / name).logits(clip), expected, atol=1e-4
        )
    assert (expected - before).abs().max() > 1


def test_a_run_from_our_adapter_counts_its_epsilon_or_has_none(exported, corpus, tmp_path):
    both = fl_jax.privacy_guarantee(
        population=40, cohort_size=6, rounds=4, noise_multiplier=1, delta=1e-3
    )
    privacy = tune(corpus, exported / "adapter", tmp_path / "next", *PART)["privacy"]
    assert privacy["epsilon"] == pytest.approx(both.epsilon, rel=1e-3)
    assert main(["export", str(tmp_path / "next"), "--out", str(tmp_path / "x"), "--adapter"]) == 2

    bare = shutil.copytree(exported / "adapter", tmp_path / "bare")
    (bare / "privacy.json").unlink()
    assert tune(corpus, bare, tmp_path / "after_bare", *PART)["privacy"]["epsilon"] is None

    base = transformers.AutoModelForCTC.from_pretrained(exported / "public")
    peft.PeftModel.from_pretrained(base, exported / "adapter").save_pretrained(tmp_path / "again")
    assert tune(corpus, tmp_path / "again", tmp_path / "after", *PART)["privacy"]["epsilon"] is None

    tiny.wav2vec2(tmp_path / "other", conv_bias=True)
    tiny.amend(bare, "adapter_config.json", base_model_name_or_path="../other")
    with pytest.raises(fl_jax.UsageError, match="trained on another model"):
        fl_jax.load_model(bare)
