import pytest

from fl_jax import run
from fl_jax.config.files import load_config, shipped_names
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.runs.folder import RunFolder
from fl_jax.training.experiment import Experiment
from tests.data.waves import batches_by_client
from tests.small_runs import lines

LIBRISPEECH = ["train-clean-100", "train-clean-360", "train-other-500", "dev-other", "test-other"]
# tests/pretrained has the others.
OWN = [name for name in shipped_names() if not name.startswith(("parakeet", "wav2vec2", "whisper"))]
SCALED_DOWN = [
    "rounds=1",
    "cohort_size=4",
    "devices=1",
    "sampling=fixed",
    "model.blocks=1",
    "model.width=8",
    "model.mlp=8",
    "client.batch_size=1",
]


@pytest.fixture(scope="module")
def every_split(make_corpus):
    splits = [*LIBRISPEECH, "train", "dev", "test"]
    return make_corpus(
        [
            (s, f"{s}{n}", "yes no", 0.6)
            for s in splits
            for n in [*range(40 if s == "train" else 4)] * 2
        ]
    )


def scaled_down(data, out):
    return [*SCALED_DOWN, f"data={data}", f"out={out}", "init_from=null", "tokenizer.pieces=32"]


def settings(name, data, out):
    return [*scaled_down(data, out), *["partition.public_share=0.2"] * (name == "subwords")]


def parts(name):
    config = load_config(name, settings(name, "x", "x"))
    clipping, model = config.clipping.kind != "none", config.model.dtype
    return config.mode, clipping, model, config.tokenizer.kind, bool(config.freeze)


@pytest.mark.parametrize("name", OWN)
def test_every_shipped_experiment_is_ready_to_train(name, every_split, tmp_path):
    setup = Experiment.of(
        load_config(name, settings(name, every_split, tmp_path)), RunFolder(tmp_path)
    )
    assert len(batches_by_client(setup.feed.waves(0, WaveCounts()))) == 4


# The others differ from these in numbers and names only, and each round costs a compilation.
@pytest.mark.parametrize("name", {parts(name): name for name in OWN}.values())
def test_every_kind_of_shipped_experiment_takes_a_round(name, every_split, tmp_path):
    summary = run(name, settings(name, every_split, tmp_path))
    (line,) = lines(tmp_path / "metrics.jsonl")
    assert (summary["rounds"], line["clients"], line["non_finite"]) == (1, 4, 0)
    assert line["loss"] > 0


def test_the_main_dp_run_is_the_papers():
    config = load_config("paper/dp_dim", ["data=x", "init_from=y"])
    client, server = config.client, config.server
    assert (config.rounds, config.cohort_size, config.clipping.bound) == (2000, 1024, 0.01)
    assert (client.steps, client.epochs, client.batch_size, client.unit) == (
        10,
        None,
        120,
        "seconds",
    )
    assert (client.learning_rate, server.learning_rate, server.decay_period) == (0.2, 0.002, 750)


@pytest.mark.parametrize("name", shipped_names())
def test_no_recipe_takes_a_users_speakers_as_public_or_trusts_the_server_under_skellam(name):
    config = load_config(name, ["data=mine", "init_from=start", "tokenizer.kind=auto"])
    assert len(config.pretrained.blank_offsets) <= 1
    assert not config.clipping.measured
    if config.privacy.noisy and not config.extrapolate.population:
        secure = load_config(name, ["data=null", "init_from=start", "privacy.noise=skellam"])
        assert secure.cohort_sampling == "separated"
