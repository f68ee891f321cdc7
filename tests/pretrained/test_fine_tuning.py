import json
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy

import fl_jax
from fl_jax.cli.main import main
from fl_jax.execution.placement import Placement
from fl_jax.models.pretrained.families import model_of
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.reading import read_checkpoint
from fl_jax.models.selection import Selection
from fl_jax.runs.checkpoints import read_newest
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.resuming import load_experiment
from fl_jax.runs.stored_run import StoredRun
from fl_jax.speech.features.stored_features import StoredFeatures
from fl_jax.training.experiment import Experiment
from fl_jax.training.prefix_cache import PrefixCache
from tests.pretrained import tiny
from tests.pretrained.batches import batch_of
from tests.pretrained.runs import tune
from tests.pretrained.tiny import torch, transformers
from tests.small_runs import KNOWN_SEED, lines, unsealed, weights

PART = [
    "train=lm_head.*,encoder.layers.1.*.bias",
    "lora.rank=2",
    "lora.layers=encoder.layers.1.*.q_proj",
    "pretrained.dropout=0.1",
]


@pytest.fixture(scope="module")
def tuned(corpus, tmp_path_factory):
    """The folders of a public model and of a run from it, and the run's summary."""
    folder = tmp_path_factory.mktemp("tuned")
    tiny.wav2vec2(folder / "public")
    settings = folder / "public" / "tokenizer_config.json"
    paths = {"tokenizer_file": "/home/x/vocab.json", "nested": {"_name_or_path": "/home/x"}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | paths))
    summary = tune(corpus, folder / "public", folder / "run", *PART, "diagnostics.every=2")
    return folder / "public", folder / "run", summary


@pytest.fixture
def copied(tuned, tmp_path):
    shutil.copytree(tuned[0].parent, tmp_path / "moved")
    return tmp_path / "moved" / "public", tmp_path / "moved" / "run"


def exported(run, out):
    assert main(["export", str(run), "--out", str(out)]) == 0
    return out


def test_a_second_tuning_lowers_nothing(tuned, corpus, tmp_path, compilations):
    tune(corpus, tuned[0], tmp_path / "again", *PART, "diagnostics.every=2")
    assert compilations == []


def test_a_checkpoint_holds_the_trained_layers_and_their_optimizer_state_alone(tuned):
    _, run, summary = tuned
    _, (trained, optimizer) = read_newest(run / "checkpoints", "weights", "optimizer")
    block = "encoder.layers.1."
    attention = ["q_proj.bias", "q_proj.lora_b", "v_proj.bias", "out_proj.bias"]
    others = [
        "layer_norm",
        "final_layer_norm",
        "feed_forward.intermediate_dense",
        "feed_forward.output_dense",
    ]
    assert set(trained) == {
        "lm_head.weight",
        "lm_head.bias",
        *(f"{block}attention.{name}" for name in attention),
        *(f"{block}{name}.bias" for name in others),
    }
    count = 32 * 17 + 6 * 16 + 24 + 2 * 16
    assert summary["trained_parameters"] == count
    assert sum(x.size for x in optimizer.values() if x.ndim) == 2 * count
    assert np.abs(trained[f"{block}attention.q_proj.lora_b"]).mean() > 0.02
    assert set(lines(run / "diagnostics.jsonl")[0]["layers"]) == set(trained)


def test_neither_the_cache_nor_the_chunk_changes_a_result(tuned, corpus, tmp_path):
    public, run = tuned[0], tmp_path / "cached"
    summary = tune(corpus, public, run, *PART, KNOWN_SEED)
    speed = ["speed.disk_cache_gb=0", "speed.clients_per_chunk=3", KNOWN_SEED]
    uncached = tune(corpus, public, tmp_path / "run", *PART, *speed)
    np.testing.assert_allclose(weights(tmp_path / "run"), weights(run), atol=1e-4)
    assert uncached["test"]["cer"] == pytest.approx(summary["test"]["cer"], abs=0.2)
    assert fl_jax.evaluate(unsealed(run))["cer"] == pytest.approx(summary["test"]["cer"], abs=0.2)


def test_a_resumed_run_computes_only_what_the_cache_has_lost_and_ends_as_an_unbroken_one(
    tuned, corpus, tmp_path, monkeypatch
):
    public, run, _ = tuned
    tune(corpus, public, tmp_path / "run", *PART, "rounds=1")
    computed, write = [], StoredFeatures.write
    monkeypatch.setattr(StoredFeatures, "write", lambda *x: (computed.append(x[1]), write(*x)))
    stored = Experiment.of(load_experiment(run / "config.yaml"), RunFolder(run)).model.front_end
    places = ["dev/3", "dev/4", "dev/5"]
    cut, zeroed, swapped = map(stored.path, places)
    swapped.write_bytes(cut.read_bytes())
    cut.write_bytes(cut.read_bytes()[:-4])
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    with pytest.raises(fl_jax.UsageError, match="cache was lost or damaged"):
        stored.read("dev/4")
    tune(corpus, public, tmp_path / "run", *PART)
    assert sorted(computed) == places
    np.testing.assert_array_equal(weights(tmp_path / "run"), weights(run))


def test_every_statement_says_that_epsilon_covers_the_fine_tuning_alone(tuned, capsys, tmp_path):
    _, run, _ = tuned
    assert main(["privacy", "--run", str(run)]) == 0
    export = exported(run, tmp_path / "export")
    for text in (
        capsys.readouterr().out.splitlines()[0],
        *((run / name).read_text() for name in ("summary.json", "report.html")),
        *((export / name).read_text() for name in ("README.md", "privacy.json")),
    ):
        assert "covers the fine-tuning alone" in text


def test_transformers_loads_the_export_of_a_tuned_wav2vec2_and_gives_our_logits(tuned, tmp_path):
    public, run, _ = tuned
    export, (clip,) = exported(run, tmp_path / "export"), tiny.noise(7000)
    oracle, info = transformers.AutoModelForCTC.from_pretrained(export, output_loading_info=True)
    assert not any(info.values())
    for path in export.iterdir():
        assert not re.search(b"/home/x|" + bytes(run.parent), path.read_bytes())
    expected = oracle(tiny.heard_by(export, clip)).logits[0].detach()
    for model in (run, export):
        np.testing.assert_allclose(fl_jax.load_model(model).logits(clip), expected, atol=1e-4)
    before, after = (safetensors.numpy.load_file(x / "model.safetensors") for x in (public, export))
    query = "wav2vec2.encoder.layers.1.attention.q_proj.weight"
    assert np.linalg.matrix_rank(after[query] - before[query], tol=1e-5) == 2
    assert (after[query.replace("q_", "k_")] == before[query.replace("q_", "k_")]).all()


def test_a_run_goes_on_only_from_the_weights_that_it_began_from(tuned, corpus, copied, tmp_path):
    (public, run), original = copied, tuned[0]
    stored = safetensors.numpy.load_file(public / "model.safetensors")
    record = json.loads((run / "pretrained.json").read_text())
    record["source"]["name"] = str(original.with_name("gone"))
    (run / "pretrained.json").write_text(json.dumps(record))
    public.rename(tmp_path / "elsewhere")
    tune(corpus, tmp_path / "elsewhere", run, *PART)
    assert str(tmp_path / "elsewhere") in (run / "pretrained.json").read_text()

    stored["wav2vec2.encoder.layer_norm.bias"] += 1e-3
    safetensors.numpy.save_file(stored, tmp_path / "elsewhere" / "model.safetensors")
    with pytest.raises(fl_jax.UsageError, match="has changed since"):
        tune(corpus, tmp_path / "elsewhere", run, *PART, "rounds=3")
    with pytest.raises(fl_jax.UsageError, match="has changed since"):
        fl_jax.load_model(run)


@pytest.mark.parametrize("name", ["pretrained.json", "pretrained.safetensors"])
def test_a_damaged_record_of_the_start_is_named(name, copied):
    _, run = copied
    (run / name).write_bytes((run / name).read_bytes()[:-9])
    with pytest.raises(fl_jax.UsageError, match=f"{name} is damaged"):
        fl_jax.load_model(run)


def test_a_run_from_a_tuned_run_keeps_its_changes_and_its_epsilon(tuned, corpus, copied, tmp_path):
    (_, run), (clip,) = copied, tiny.noise(7000)
    expected = fl_jax.load_model(run).logits(clip)
    still = ["train=encoder.layers.1.layer_norm.*", "server.learning_rate=0"]
    summary = tune(corpus, run, tmp_path / "next", *still)
    shutil.rmtree(run)
    np.testing.assert_allclose(
        fl_jax.load_model(tmp_path / "next").logits(clip), expected, atol=1e-5
    )
    both = fl_jax.privacy_guarantee(
        population=40, cohort_size=6, rounds=4, noise_multiplier=1, delta=1e-3
    )
    assert summary["privacy"]["epsilon"] == pytest.approx(both.epsilon, rel=1e-3)
    card = (exported(tmp_path / "next", tmp_path / "export") / "README.md").read_text()
    assert "as earlier runs of fl-jax left it" in card


def test_an_encoder_without_a_head_gets_one_and_trains_centrally(corpus, tmp_path):
    tiny.wav2vec2(tmp_path / "public", kind="HubertModel")
    with pytest.raises(fl_jax.UsageError, match="no CTC head"):
        fl_jax.load_model(tmp_path / "public")
    with pytest.raises(fl_jax.UsageError, match="head would stay random"):
        tune(corpus, tmp_path / "public", tmp_path / "run", "train=encoder.*")
    central = ["mode=central", "clipping.kind=none", "privacy.noise_multiplier=0", "rounds=6"]
    tune(corpus, tmp_path / "public", tmp_path / "run", *central, "pretrained.blocks=1")
    losses = [line["loss"] for line in lines(tmp_path / "run" / "metrics.jsonl")]
    assert losses[-1] < 0.7 * losses[0]

    export, (clip,) = exported(tmp_path / "run", tmp_path / "export"), tiny.noise(7000)
    oracle, info = transformers.AutoModelForCTC.from_pretrained(export, output_loading_info=True)
    assert (len(oracle.hubert.encoder.layers), any(info.values())) == (1, False)
    logits, ours = oracle(tiny.heard_by(export, clip)).logits[0], fl_jax.load_model(export)
    np.testing.assert_allclose(ours.logits(clip), logits.detach(), atol=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    assert tokenizer.decode(tokenizer("it's so").input_ids) == "it's so"
    assert max(tokenizer("it's z").input_ids) == oracle.config.vocab_size - 1


def test_characters_that_the_vocabulary_lacks_are_counted(make_corpus, tmp_path, caplog):
    rows = [("train", f"s{n}", "well-known jazz", 1) for n in range(8)]
    corpus = make_corpus([*rows, ("dev", "d", "no", 0.01), ("test", "t", "no", 1)])
    tiny.wav2vec2(tmp_path / "public", tokens=[x for x in tiny.CAPITALS if x != "Z"])
    measured = ["clipping.split=public", "partition.public_share=0.25"]
    summary = tune(corpus, tmp_path / "public", tmp_path / "run", "train=lm_head.*", *measured)
    private = len(json.loads((tmp_path / "run/ledger.json").read_text())["speakers"])
    assert summary["unwritable_characters"] == {"z": 2 * private, "-": private}
    assert f"'z' × {2 * private}, '-' × {private}" in caplog.text
    assert lines(tmp_path / "run" / "hypotheses" / "dev.jsonl")[0]["hypothesis"] == ""


def test_transformers_loads_the_export_of_a_whisper_with_adapters(corpus, tmp_path):
    tiny.whisper(tmp_path / "public")
    run, (clip,) = tmp_path / "run", tiny.noise(7000)
    adapters = ["lora.rank=2", "lora.layers=decoder.*.v_proj,encoder.layers.1.fc1"]
    summary = tune(corpus, tmp_path / "public", run, *adapters, "lora.freeze_random=false")
    assert summary["trained_parameters"] == 4 * 2 * (16 + 16) + 2 * (16 + 24)
    heard = [line["hypothesis"] for line in lines(run / "hypotheses" / "test.jsonl")]
    assert "".join(heard).islower()

    # Ours keeps the adapters apart, as in training.
    setup = Experiment.of(load_experiment(run / "config.yaml"), RunFolder(run))
    model, (_, (trained,)) = setup.whole_model, read_newest(run / "checkpoints", "weights")
    targets = model.tokenizer.encode("it's all")
    ours = model.logits(model.init(None) | trained, batch_of(model, [clip], [targets]))
    export = exported(run, tmp_path / "export")
    oracle = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(export)
    tokenizer = transformers.AutoProcessor.from_pretrained(export).tokenizer
    tokens = torch.tensor([[*tokenizer.convert_tokens_to_ids(tiny.PROMPT), *targets[:-1]]])
    expected = oracle(tiny.heard_by(export, clip), decoder_input_ids=tokens).logits[0, 3:]
    np.testing.assert_allclose(ours[0, : len(targets)], expected.detach(), atol=1e-4)
    assert oracle.generation_config.language == "<|en|>"


@pytest.mark.parametrize(
    ("name", "family", "trained"),
    [
        ("wav2vec2_private", tiny.wav2vec2, "encoder.layers.0.final_layer_norm.bias"),
        ("wav2vec2_commands", tiny.wav2vec2, "lm_head.weight"),
        ("whisper_lora", tiny.whisper, "decoder.layers.0.fc2.lora_b"),
    ],
)
def test_the_shipped_experiments_move_what_they_train(name, family, trained, corpus, tmp_path):
    depth = {"num_hidden_layers": 12} if name == "wav2vec2_commands" else {}
    family(tmp_path / "public", **depth)
    smaller = [
        "rounds=2",
        "cohort_size=6",
        "devices=2",
        "speed.shapes=1",
        "privacy.noise_multiplier=1",
    ]
    paths = [f"data={corpus}", f"init_from={tmp_path / 'public'}", f"out={tmp_path / 'run'}"]
    fl_jax.run(name, [*smaller, *paths])
    start = StoredRun(tmp_path / "run").start(None).weights
    _, (end,) = read_newest(tmp_path / "run" / "checkpoints", "weights")
    assert np.abs(end[trained] - start[trained]).mean() > 1e-3


def test_accelerators_that_outrun_their_host_do_without_the_cache(tmp_path, monkeypatch):
    tiny.wav2vec2(tmp_path)
    model = model_of(read_checkpoint(tmp_path), Tuning(Selection(["lm_head.*"])))
    cache, helps = PrefixCache(model, "corpus", Placement.on_first(2)), []
    for rate in (1e9, 1e15):
        monkeypatch.setattr(Placement, "matmul_rate", lambda *_, rate=rate: rate)
        helps.append(cache.saves_time("float32"))
    assert helps == [True, False]
