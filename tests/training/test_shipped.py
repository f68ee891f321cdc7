import pytest

from fl_jax import run
from fl_jax.training.config_files import load_config, shipped_names
from tests.training.small_runs import lines

LIBRISPEECH = ["train-clean-100", "train-clean-360", "train-other-500", "dev-other", "test-other"]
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
        [(s, f"{s}{n}", "yes no", 0.6) for s in splits for n in range(40 if s == "train" else 4)]
    )


# Some differ only in the corpus that they are meant for.
DISTINCT = {
    repr(load_config(name, [*SCALED_DOWN, "data=x", "out=x", "init_from=null"])): name
    for name in shipped_names()
}


@pytest.mark.parametrize("name", DISTINCT.values())
def test_every_shipped_experiment_takes_a_round(name, every_split, tmp_path):
    overrides = [*SCALED_DOWN, f"data={every_split}", f"out={tmp_path}", "init_from=null"]
    summary = run(name, [*overrides, "tokenizer.pieces=32"])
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
