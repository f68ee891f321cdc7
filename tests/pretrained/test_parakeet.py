"""Against transformers, on tiny random models with each head."""

import numpy as np
import pytest

import fl_jax
from fl_jax.execution.placement import Placement
from fl_jax.models.pretrained.families import model_of
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.reading import read_checkpoint
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.resuming import load_experiment
from fl_jax.speech.batch import Shape
from fl_jax.speech.features.nemo_mel import NemoMel
from fl_jax.speech.tokenizer import Written
from fl_jax.training.experiment import Experiment
from tests.pretrained import tiny
from tests.pretrained.batches import batch_of, loss_and_gradient
from tests.pretrained.runs import tune
from tests.pretrained.test_networks import assert_same_gradient
from tests.pretrained.tiny import torch, transformers

LIKE_V3 = {
    "attention_bias": False,
    "convolution_bias": False,
    "scale_input": False,
    "num_mel_bins": 128,
}
VARIANTS = {"CTC": {}, "TDT": LIKE_V3, "RNNT": {"subsampling_factor": 4}}


def written_by(oracle, folder, clip):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    is_ctc = isinstance(oracle, transformers.ParakeetForCTC)
    options = {"return_dict_in_generate": True} | ({} if is_ctc else {"max_new_tokens": 1000})
    output = oracle.generate(**tiny.inputs(folder, clip), **options)
    text = processor.decode(output.sequences[0], skip_special_tokens=True, group_tokens=is_ctc)
    return " ".join(text.split())


def plain_rnnt_loss(logits, labels, blank):
    """transformers' own needs torchaudio."""
    chances, reached = logits.log_softmax(-1), {(0, 0): torch.zeros(())}
    for t, u in list(np.ndindex(*logits.shape[:2]))[1:]:
        ways = [reached[t - 1, u] + chances[t - 1, u, blank]] if t else []
        ways += [reached[t, u - 1] + chances[t, u - 1, labels[u - 1]]] if u else []
        reached[t, u] = torch.stack(ways).logsumexp(0)
    return -reached[t, u] - chances[t, u, blank]


def their_loss(oracle, head, inputs, labels):
    if head == "CTC":
        return oracle(**inputs, labels=torch.tensor([labels])).loss * len(labels)
    blank = oracle.config.blank_token_id
    inputs = {**inputs, "decoder_input_ids": torch.tensor([[blank, *labels]])}
    if head == "TDT":
        return oracle(**inputs, labels=torch.tensor([labels])).loss * len(labels)
    positions = -(-inputs["attention_mask"].sum() // 4)
    return plain_rnnt_loss(oracle(**inputs).logits[0, :positions], labels, blank)


@pytest.mark.parametrize("bands", [80, 128])
def test_its_features_are_transformers(bands):
    (clip,), extractor = tiny.noise(20_001), transformers.ParakeetFeatureExtractor(bands)
    expected = extractor(clip, sampling_rate=16_000).input_features[0]
    np.testing.assert_allclose(NemoMel(bands, 8)(clip), expected[:-1], atol=1e-3)
    assert np.abs(NemoMel(bands, 8)(np.zeros(5000))).max() < 1e-6


@pytest.mark.parametrize("head", VARIANTS)
def test_a_padded_batch_has_the_loss_and_gradient_of_each_clip_alone(head, tmp_path):
    oracle = tiny.parakeet(tmp_path, head, VARIANTS[head])
    model, tokenizer = model_of(read_checkpoint(tmp_path)), transformers.AutoTokenizer
    clips, texts = tiny.noise(15_600, 6400, 2800), ["it's all", "see", "a"]
    labels = [tokenizer.from_pretrained(tmp_path)(text).input_ids for text in texts]
    assert [model.tokenizer.encode(text).tolist() for text in texts] == labels
    each = zip((tiny.inputs(tmp_path, clip) for clip in clips), labels, strict=True)
    expected = sum(their_loss(oracle, head, *own) for own in each) / 3
    expected.backward()
    loss, gradient = loss_and_gradient(model, batch_of(model, clips, labels, 3, more_rows=1))
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradient(gradient, oracle, model.frozen)
    assert {name.rpartition(".")[2] for name in model.frozen} - {"bias"} == {
        "running_mean",
        "running_var",
    }


@pytest.mark.parametrize("head", VARIANTS)
def test_it_writes_transformers_transcripts_alone_and_batched(head, tmp_path):
    own = {"max_symbols_per_step": 2} if head == "RNNT" else {}
    oracle, clips = (
        tiny.parakeet(tmp_path, head, VARIANTS[head], **own),
        tiny.noise(9000, 20_000, 5000),
    )
    expected, model = [written_by(oracle, tmp_path, x) for x in clips], fl_jax.load_model(tmp_path)
    assert len(set("".join(expected))) > 3
    assert (model.transcribe(clips), model.transcribe(clips[:1])) == (expected, expected[:1])
    assert len(model.transcribe(tiny.noise(0, 100))) == 2


def test_long_audio_has_each_position_once(tmp_path):
    tiny.parakeet(tmp_path)
    (clip,) = tiny.noise(1280 * 1100)
    assert len(fl_jax.load_model(tmp_path).logits(clip)) == 1100


def test_it_is_taught_what_its_pieces_can_write(tmp_path):
    tiny.parakeet(tmp_path)
    pieces = model_of(read_checkpoint(tmp_path)).tokenizer
    target = pieces.target(Written("", "ALL Dr. Lee's well-made café <unk> 50", "en"))
    assert pieces.decode(pieces.encode(target)) == "all dr lee's well made cafe"


@pytest.mark.parametrize("head", ["CTC", "TDT"])
def test_a_private_run_with_adapters_is_attacked_and_exported(head, corpus, tmp_path):
    public, run, export = (tmp_path / name for name in ("public", "run", "export"))
    before = tiny.parakeet(public, head, num_hidden_layers=3)
    part = ["train=*.0.norm_out.bias,*.1.conv.*", "lora.rank=2", "lora.layers=*.1.*.q_proj"]
    tune(
        corpus,
        public,
        run,
        *part,
        "pretrained.blocks=2",
        *["canaries.speakers=20"] * (head == "CTC"),
    )
    setup = Experiment.of(load_experiment(run / "config.yaml"), RunFolder(run))
    assert setup.cache is not None
    short, long = (setup.cohorts.ladder.cost(Shape(1, 20, 1, labels)) for labels in (5, 50))
    assert (long > short) == (head == "TDT")
    assert 0 <= fl_jax.attack(run)["auc"] <= 1

    fl_jax.export(run, export, allow_worse=True)
    oracle, problems = type(before).from_pretrained(export, output_loading_info=True)
    assert not any(problems.values())
    old, new = before.state_dict(), oracle.state_dict()
    changed = {name.partition("layers.")[2] for name in new if not new[name].equal(old[name])}
    convolutions = ("pointwise_conv1", "depthwise_conv", "norm", "pointwise_conv2")
    trained = {f"1.conv.{name}.{kind}" for name in convolutions for kind in ("weight", "bias")}
    assert changed == {"0.norm_out.bias", "1.self_attn.q_proj.weight", *trained}
    (clip,) = tiny.noise(12_000)
    for model in (run, export):
        assert fl_jax.load_model(model).transcribe([clip]) == [written_by(oracle, export, clip)]


@pytest.mark.parametrize(
    ("head", "setting", "problem"),
    [
        ("CTC", "new_head=true", "too few for letters"),
        ("TDT", "pretrained.blank_offsets=[1]", "is for CTC models"),
    ],
)
def test_settings_that_it_cannot_take_are_refused(head, setting, problem, corpus, tmp_path):
    tiny.parakeet(tmp_path / "public", head)
    with pytest.raises(fl_jax.UsageError, match=problem):
        tune(corpus, tmp_path / "public", tmp_path / "run", setting)


def test_features_that_it_does_not_compute_are_refused(tmp_path):
    tiny.parakeet(tmp_path)
    settings = read_checkpoint(tmp_path).preprocessor | {"hop_length": 80}
    tiny.amend(tmp_path, "processor_config.json", feature_extractor=settings)
    with pytest.raises(fl_jax.UsageError, match="`hop_length` is 80"):
        fl_jax.load_model(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cpu_devices_share_one_copy_of_the_weights(dtype, tmp_path):
    tiny.parakeet(tmp_path)
    model = model_of(read_checkpoint(tmp_path), Tuning(selection=None, dtype=dtype))
    weights = model.for_round(model.init(None))
    for name, placed in Placement.on_first(2).place(weights).items():
        copies = {shard.data.unsafe_buffer_pointer() for shard in placed.addressable_shards}
        assert copies == {weights[name].ctypes.data}, name
