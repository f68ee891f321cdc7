"""Against PyTorch, on tiny random models of each variant."""

import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy

import fl_jax
from fl_jax.models.pretrained.families import in_language, model_of
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.reading import read_checkpoint
from fl_jax.models.selection import Selection
from fl_jax.speech.augment import SpecAugment
from fl_jax.speech.features.whisper_mel import WhisperMel
from fl_jax.trees.jaxprs import _equations
from tests.accelerator import as_on_a_gpu
from tests.federated.problem import flat
from tests.pretrained import tiny
from tests.pretrained.batches import batch_of, loss_and_gradient
from tests.pretrained.tiny import torch, transformers

LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
VARIANTS = {
    "base": {},
    "large, blank last, sharded": LARGE | {"tokens": tiny.BLANK_LAST, "shards": "10KB"},
    "mms": LARGE | {"adapter_attn_dim": 5},
    "group norm with biases, float16": {"conv_bias": True, "dtype": "float16"},
    "hubert, bfloat16": {
        "kind": "HubertForCTC",
        "feat_proj_layer_norm": False,
        "num_conv_pos_embeddings": 5,
        "dtype": "bfloat16",
    },
}


def assert_same_gradient(ours, oracle, fixed=()):
    """Returns the largest entry among the `fixed` layers, over the largest of all."""
    theirs = {}
    for name, weight in oracle.named_parameters():
        name = re.sub(r"^(wav2vec2|wav2vec2_bert|hubert|model)\.", "", name)
        name = name.replace("parametrizations.weight.original0", "weight_g")
        if weight.grad is not None:
            theirs[name.replace("parametrizations.weight.original1", "weight_v")] = weight.grad
    assert set(theirs) | set(fixed) == set(ours)
    largest = max(x.abs().max().item() for x in theirs.values())
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4 * largest, err_msg=name)
    return max(np.abs(ours[name]).max() for name in fixed) / largest


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_wav2vec2_in_a_padded_batch_has_pytorchs_loss_and_gradient_for_each_clip_alone(
    variant, tmp_path
):
    oracle, model = tiny.wav2vec2(tmp_path, **variant), model_of(read_checkpoint(tmp_path))
    clips, texts = tiny.noise(9000, 3333, 6401), ["it's all", "no", "see"]
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(tmp_path), 0
    for clip, text in zip(clips, texts, strict=True):
        labels = tokenizer(text if "tokens" in variant else text.upper(), return_tensors="pt")
        expected += oracle(tiny.heard_by(tmp_path, clip), labels=labels.input_ids).loss / 3
    expected.backward()
    batch = batch_of(model, clips, [*map(model.tokenizer.encode, texts)], 7, more_rows=1)
    loss, gradient = loss_and_gradient(model, batch)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    # What no run trains has no true gradient, and all else has one.
    assert assert_same_gradient(gradient, oracle, model.frozen) < 1e-5
    assert min(np.abs(x).max() for n, x in gradient.items() if n not in model.frozen) > 1e-3


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {
            "add_adapter": True,
            "num_adapter_layers": 2,
            "output_hidden_size": 12,
            "use_intermediate_ffn_before_adapter": True,
            "num_hidden_layers": 1,
        },
    ],
    ids=["plain", "with its adapter"],
)
def test_w2v_bert_in_a_padded_batch_has_pytorchs_loss_and_gradient_for_each_clip_alone(
    variant, tmp_path
):
    oracle, model = tiny.w2v_bert(tmp_path, **variant), model_of(read_checkpoint(tmp_path))
    # 71, 40 and 9 frames. An odd number leaves a last stack that is half empty.
    clips, texts = tiny.noise(11_600, 6640, 1700), ["it's al", "no", "a"]
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(tmp_path), 0
    for clip, text in zip(clips, texts, strict=True):
        labels = tokenizer(text.upper(), return_tensors="pt").input_ids
        expected += oracle(**tiny.inputs(tmp_path, clip), labels=labels).loss / 3
    expected.backward()
    batch = batch_of(model, clips, [*map(model.tokenizer.encode, texts)], 3, more_rows=1)
    loss, gradient = loss_and_gradient(model, batch)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert assert_same_gradient(gradient, oracle, model.frozen) < 1e-5
    assert min(np.abs(x).max() for n, x in gradient.items() if n not in model.frozen) > 1e-4


def test_both_spellings_of_the_positional_convolution_give_transformers_logits(tmp_path):
    oracle, (clip,) = tiny.wav2vec2(tmp_path), tiny.noise(5000)
    expected = oracle(tiny.heard_by(tmp_path, clip)).logits[0].detach()
    stored = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    conv = "wav2vec2.encoder.pos_conv_embed.conv."
    length, direction = (
        stored.pop(name) for name in sorted(stored) if conv in name and "bias" not in name
    )
    spellings = [("weight_g", "weight_v"), [f"parametrizations.weight.original{i}" for i in "01"]]
    for first, second in spellings:
        weights = stored | {conv + first: length, conv + second: direction}
        safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
        np.testing.assert_allclose(fl_jax.load_model(tmp_path).logits(clip), expected, atol=1e-4)


def test_wav2vec2_transcribes_as_transformers_and_hears_nothing_in_a_clip_with_no_frames(tmp_path):
    oracle, model = tiny.wav2vec2(tmp_path, tokens=tiny.BLANK_LAST), fl_jax.load_model(tmp_path)
    clips = tiny.noise(860, 4000, 4479, 859, 0)  # This model's first frame takes 860 samples.
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(tmp_path), []
    for clip in clips[:3]:
        best = oracle(tiny.heard_by(tmp_path, clip)).logits[0].argmax(-1)
        expected.append(" ".join(tokenizer.decode(best).replace("[UNK]", "").split()))
    assert model.transcribe(clips) == [*expected, "", ""]
    assert [len(model.logits(clip)) for clip in clips] == [1, 10, 12, 0, 0]


@pytest.mark.parametrize("variant", [{}, {"tie_word_embeddings": False}])
def test_whisper_has_pytorchs_loss_and_gradient_without_the_prompt(variant, tmp_path):
    oracle = tiny.whisper(tmp_path, **variant)
    model = model_of(in_language(read_checkpoint(tmp_path), "en-US"))
    clips, texts = tiny.noise(9000, 32_000), ["it's all", "no"]
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(tmp_path), 0
    prompt = tokenizer.convert_tokens_to_ids(tiny.PROMPT)
    for clip, text in zip(clips, texts, strict=True):
        words = tokenizer(f" {text}", add_special_tokens=False).input_ids
        labels = [-100] * 3 + words + [tokenizer.eos_token_id]
        given = {
            "decoder_input_ids": torch.tensor([prompt + words]),
            "labels": torch.tensor([labels]),
        }
        expected += oracle(tiny.heard_by(tmp_path, clip), **given).loss * (len(words) + 1) / 2
    expected.backward()
    batch = batch_of(model, clips, [*map(model.tokenizer.encode, texts)], more_rows=1)
    loss, gradient = loss_and_gradient(model, batch)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradient(gradient, oracle, model.frozen)
    assert ("proj_out.weight" in gradient) == bool(variant)


@pytest.mark.parametrize("files", ["tokenizer.json", "vocab.json and merges.txt"])
def test_whisper_decodes_as_transformers_and_cuts_long_audio_at_its_pause(files, tmp_path):
    oracle, clips = tiny.whisper(tmp_path), tiny.noise(500, 32_000, 40_000)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tiny.amend(tmp_path, "generation_config.json", max_new_tokens=20)  # Too few to count as a loop.
    clips[2][15_000:19_700] = 0

    def theirs(*pieces):
        tokens = [oracle.generate(tiny.heard_by(tmp_path, x), max_new_tokens=20) for x in pieces]
        return " ".join(tokenizer.decode(torch.cat(tokens, 1)[0], skip_special_tokens=True).split())

    expected = [theirs(clips[0]), theirs(clips[1]), theirs(*np.split(clips[2], [17_280]))]
    if files != "tokenizer.json":
        (tmp_path / "vocab.json").write_text(json.dumps(tokenizer.get_vocab()))
        (tmp_path / "merges.txt").write_text("#version: 0.2\n")
        (tmp_path / "tokenizer.json").unlink()
    assert fl_jax.load_model(tmp_path).transcribe(clips) == expected
    assert all(expected)


@pytest.mark.parametrize("bands", [80, 128])
def test_whispers_features_are_transformers(bands):
    (clip,), extractor = tiny.noise(20_001), transformers.WhisperFeatureExtractor(bands)
    expected = extractor(clip, sampling_rate=16_000).input_features[0].T
    np.testing.assert_allclose(WhisperMel(bands, 3000)(clip), expected, atol=1e-4)


@pytest.mark.parametrize("family", [tiny.wav2vec2, tiny.whisper, tiny.parakeet])
@pytest.mark.parametrize("draws", [{"dropout": 0.3}, {"augment": SpecAugment(time_share=0.3)}])
def test_draws_follow_the_key_and_neither_padding_nor_remat(family, draws, tmp_path):
    family(tmp_path)
    checkpoint, clips = in_language(read_checkpoint(tmp_path), "en"), tiny.noise(4000)

    def losses(remat, more_rows):
        model = model_of(checkpoint, Tuning(**draws, remat=remat))
        more_positions = more_rows * (family is not tiny.whisper)
        batch = batch_of(model, clips, [[5, 6]], more_positions, more_rows)
        loss = jax.jit(lambda key: model.loss(model.init(None), batch, key)[0])
        return [loss(jax.random.key(seed)).item() for seed in (0, 1)]

    first, second = losses(remat=False, more_rows=0)
    assert first != pytest.approx(second, rel=1e-3)
    assert losses(remat=True, more_rows=3) == pytest.approx([first, second], rel=1e-5)


@pytest.mark.parametrize("family", [tiny.wav2vec2, tiny.whisper, tiny.parakeet])
def test_bfloat16_stays_near_float32(family, tmp_path):
    family(tmp_path)
    checkpoint = in_language(read_checkpoint(tmp_path), "en")
    exact, rough = (model_of(checkpoint, Tuning(dtype=dtype)) for dtype in ("float32", "bfloat16"))
    batch = batch_of(exact, tiny.noise(4000), [[5, 6]])
    expected, found = (jax.jit(x.loss)(x.init(None), batch, None)[0].item() for x in (exact, rough))
    assert found == pytest.approx(expected, rel=0.05)
    assert found != expected


def _uses(program, *primitives):
    return [x for x in _equations(program.jaxpr) if x.primitive.name in primitives]


@pytest.mark.parametrize("family", [tiny.wav2vec2, tiny.parakeet])
def test_like_blocks_are_traced_once(family, tmp_path):
    family(tmp_path, num_hidden_layers=4)
    model = model_of(read_checkpoint(tmp_path), Tuning(Selection(["encoder.layers.*"])))
    program = jax.make_jaxpr(model.loss)(
        model.init(None), batch_of(model, tiny.noise(4000), [[5]]), None
    )
    blocks = [x.params["jaxpr"] for x in _uses(program, "jit") if x.params["name"] == "apply_block"]
    assert len(blocks) == 4
    assert len(set(map(id, blocks))) == 1


def test_no_gradient_is_computed_below_the_lowest_trained_layer(tmp_path):
    tiny.wav2vec2(tmp_path)

    def products(train):
        model = model_of(read_checkpoint(tmp_path), Tuning(Selection(train)))
        params, batch = model.init(None), batch_of(model, tiny.noise(4000), [[5]])
        trained = {name: x for name, x in params.items() if name not in model.frozen}

        def loss(own):
            return model.loss(params | own, batch, None)[0]

        programs = (jax.make_jaxpr(f)(trained) for f in (loss, jax.grad(loss)))
        forward, both = (len(_uses(x, "dot_general", "conv_general_dilated")) for x in programs)
        return both - forward

    # The head's input, and the two products of the last block's MLP.
    assert products(["lm_head.bias"]) == 0
    assert products(["encoder.layers.1.layer_norm.bias"]) == 3


@pytest.mark.parametrize(
    ("family", "train"),
    [
        (tiny.wav2vec2, ["encoder.layers.0.feed_forward.*", "encoder.layers.[12].*", "lm_head.*"]),
        (tiny.whisper, ["encoder.layers.[12].*", "decoder.layers.*.fc1.*", "decoder.layers.2.*"]),
        (tiny.w2v_bert, ["encoder.layers.[12].*"]),
        (tiny.parakeet, ["encoder.layers.[12].*"]),
    ],
)
@pytest.mark.parametrize("is_fused", [False, True])
def test_an_accelerators_loops_give_the_cpus_step(family, train, is_fused, tmp_path, monkeypatch):
    monkeypatch.setattr("fl_jax.models.fused_attention.require_usable", lambda *_: None)
    is_whisper = family is tiny.whisper
    depths = ["encoder_layers", "decoder_layers"] if is_whisper else ["num_hidden_layers"]
    family(tmp_path, **dict.fromkeys(depths, 3))
    tuning = Tuning(Selection(train), dropout=0.2, fused_attention=is_fused)
    if is_fused and family in (tiny.w2v_bert, tiny.parakeet):
        with pytest.raises(fl_jax.UsageError, match="cudnn cannot add its relative positions"):
            model_of(read_checkpoint(tmp_path), tuning)
        return
    model = model_of(in_language(read_checkpoint(tmp_path), "en"), tuning)
    params, batch = model.init(None), batch_of(model, tiny.noise(4000, 2500), [[5, 6], [7]], 0, 1)
    trained = {name: x for name, x in params.items() if name not in model.frozen}

    def traced():
        step = jax.value_and_grad(lambda own: model.loss(params | own, batch, jax.random.key(0))[0])
        return jax.jit(step).trace(trained)

    on_cpu = traced()
    with as_on_a_gpu() as kernel:
        looped = traced()
    assert (kernel.called, "length=2" in str(looped.jaxpr)) == (is_fused, True)
    expected, found = (flat(x.lower().compile()(trained)) for x in (on_cpu, looped))
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())
    assert "dot_general" in looped.lower(lowering_platforms=("tpu",)).as_text()
