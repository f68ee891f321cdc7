"""Central training, and runs that start from other runs."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fl_jax import UsageError, load_model, run
from fl_jax.data.utterances import Utterances
from fl_jax.federated.builder import central_training
from fl_jax.runs.checkpoints import read_newest
from fl_jax.runs.stored_run import StoredRun
from fl_jax.studies.planning.advice import advise
from tests.federated.problem import (
    flat,
    gradient,
    loss,
    make_cohort,
    make_params,
    mesh_of,
    movement,
)
from tests.small_runs import SMALL, small, weights

STILL = ["rounds=1", "server.learning_rate=0"]


@pytest.mark.parametrize("devices", [1, 4])
def test_a_central_step_is_the_optimizers_step_on_the_mean_gradient(devices):
    cohort, params = make_cohort(clients=6, steps=1), make_params()
    x, y = (part.reshape(24, *part.shape[3:]) for part in cohort.batches)
    algorithm = central_training(
        lambda *arguments: 1e-9 * loss(*arguments),  # Far below the weights' rounding error.
        optimizer=optax.sgd(1e9),
        batches_per_step=6,
        mesh=mesh_of(devices),
    )
    assert_allclose(movement(algorithm, cohort), flat(gradient(params, x, y)), atol=1e-5)


@pytest.fixture(scope="module")
def seed(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("seed")
    # A run that starts from it has to take this over, or their public speakers would differ.
    share = ["partition.public_share=0.25", "partition.shares=by_count"]
    summary = run("central", small(corpus, out, *share, "client.batch_size=2"))
    assert (summary["population"], summary["privacy"]["epsilon"]) == (10, None)
    return out


def test_a_seed_from_public_speakers_costs_the_others_nothing(seed, corpus, tmp_path):
    moved = shutil.copytree(seed, tmp_path / "seed")
    overrides = small(
        corpus, tmp_path / "run", *STILL, f"init_from={moved}", "partition.public_share=0.25"
    )
    summary = run("lamb_perlayer", overrides)
    assert_array_equal(weights(tmp_path / "run"), weights(seed))
    assert (summary["population"], summary["privacy"]["composed_with"]) == (30, [])
    shutil.rmtree(moved)
    extended = run("lamb_perlayer", [*overrides, "rounds=2"])
    own = json.loads((seed / "summary.json").read_text())["test"]
    assert (extended["rounds"], extended["start"]["test"]["cer"]) == (2, own["cer"])


def test_shrinking_the_norms_changes_their_size_and_no_output(seed, corpus, tmp_path):
    given = [*STILL, f"init_from={seed}", "partition.public_share=0.25", "shrink_norms=8"]
    run("lamb_perlayer", small(corpus, tmp_path, *given))
    clip = np.random.default_rng(0).normal(0, 0.1, 8000)
    assert_allclose(load_model(tmp_path).logits(clip), load_model(seed).logits(clip), atol=1e-5)
    before, after = (read_newest(x / "checkpoints", "weights")[1][0] for x in (seed, tmp_path))
    for norm in ("blocks.0.attention_norm", "blocks.0.mlp_norm", "norm"):
        assert_array_equal(8 * after[f"{norm}.scale"], before[f"{norm}.scale"])


def test_a_seed_that_saw_the_clients_in_the_clear_withdraws_the_claim(seed, corpus, tmp_path):
    privacy = run("lamb_perlayer", small(corpus, tmp_path, f"init_from={seed}"))["privacy"]
    assert privacy["epsilon"] is None
    assert "used 10 of these speakers without a guarantee" in privacy["reason"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.width=32", "model.width is 16 there and 32 here"),
        ("model.heads=2", "model.heads is 4 there and 2 here"),
        ("tokenizer.kind=sentencepiece", "(?s)writes with characters.*new_head=true"),
        ("init_from=nowhere", "not a run folder"),
    ],
)
def test_a_seed_that_does_not_fit_is_refused_by_name(seed, corpus, tmp_path, change, message):
    with pytest.raises(UsageError, match=message):
        run("lamb_perlayer", small(corpus, tmp_path, f"init_from={seed}", change))


def test_another_alphabet_needs_a_new_head(seed, make_corpus, tmp_path):
    german = make_corpus([("train", f"s{n}", "süß", 0.5) for n in range(16)], language="de")
    overrides = small(german, tmp_path, *STILL, f"init_from={seed}")
    with pytest.raises(UsageError, match=r"(?s)differ in ßäöü.*new_head=true"):
        run("lamb_perlayer", overrides)
    run("lamb_perlayer", [*overrides, "new_head=true"])
    (ours,), (theirs,) = (
        read_newest(out / "checkpoints", "weights")[1] for out in (tmp_path, seed)
    )
    assert ours["head.bias"].shape == (34,)
    same = jax.tree.map(np.array_equal, ours, theirs)
    assert {name for name in same if not same[name]} == {"head.bias", "head.kernel"}


def test_a_plan_measures_the_imbalance_on_public_speakers_alone(seed, corpus, monkeypatch):
    wanted = ("seconds", "memory_bytes_per_device", "devices", "device_kind", "privacy")
    monkeypatch.setattr("fl_jax.studies.planning.advice.dry_run", lambda *_: dict.fromkeys(wanted))
    heard, audio = set(), Utterances.audio

    def listening(self, index):
        heard.add(self.speakers[self.speaker_index[index]])
        return audio(self, index)

    monkeypatch.setattr(Utterances, "audio", listening)

    def plan(*settings):
        given = [*SMALL, f"data={corpus}", f"init_from={seed}", "partition.public_share=0.25"]
        given += ["privacy.noise=independent", "privacy.accountant=rdp", *settings]
        found = advise("lamb_perlayer", given, epsilon=8)
        return found["clipping"], found["command"]

    advice, command = plan()
    assert (advice["use"], "clipping.kind=global" in command) == ("global", True)
    advice, command = plan("shrink_norms=64")
    assert (advice["use"], "clipping.split=dim" in command) == ("dim", True)
    assert "clipping.split=dim" not in plan("shrink_norms=64", "clipping.split=uniform")[1]
    assert heard == set(StoredRun(seed).lineage.speakers)
