"""Correlated noise, adaptive clipping, drop-outs and a user's aggregator, in whole runs."""

import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_array_equal

import fl_jax
from fl_jax.cli.main import main
from fl_jax.runs.stored_run import StoredRun
from tests.privacy import dense
from tests.small_runs import lines, small, weights, with_secret

pytestmark = pytest.mark.usefixtures("any_blt")

ROUNDS, SEPARATION, COHORT_SIZE, COUNT_NOISE = 8, 4, 6, 5.0
# Clients learn nothing and the server takes plain steps, so the weights show the noise alone.
BLT = [
    *(f"rounds={ROUNDS}", "privacy.noise=blt", f"privacy.separation={SEPARATION}", "sampling=auto"),
    *("privacy.epsilon=3", "clipping.kind=adaptive", f"clipping.count_noise={COUNT_NOISE}"),
    *("client.learning_rate=0", "server.optimizer=sgd", "server.learning_rate=1", "drop_out=0.3"),
    *("checkpoint.every=1", f"checkpoint.keep={ROUNDS}", "splits.dev=null"),
]


@pytest.fixture(scope="module")
def blt(corpus, tmp_path_factory, any_blt):
    out = with_secret(tmp_path_factory.mktemp("blt"))
    return out, fl_jax.run("lamb_perlayer", small(corpus, out, *BLT))["privacy"]


def matrix_of(out, rounds=ROUNDS):
    found = json.loads((out / "ledger.json").read_text())["terms"]["correlation"]
    return dense.blt_matrix(found["decays"], found["scales"], rounds)


def test_the_printed_epsilon_is_that_of_the_noise_in_the_weights(blt):
    out, privacy = blt

    def after(number):
        arrays = ocp.PyTreeCheckpointer().restore(out / f"checkpoints/{number}/weights")["arrays"]
        return np.concatenate([arrays[name].ravel() for name in sorted(arrays)]).astype(float)

    # The first weights are not stored, so the first round's noise is left out of the covariance.
    bounds = np.array([line["bound"] for line in lines(out / "metrics.jsonl")])
    noise = np.diff([after(t + 1) for t in range(ROUNDS)], axis=0) * COHORT_SIZE / bounds[1:, None]
    matrix = matrix_of(out)
    covariance = np.linalg.inv(matrix.T @ matrix)[1:, 1:]
    white = np.linalg.solve(np.linalg.cholesky(covariance), noise)
    assert np.abs(np.corrcoef(white) - np.eye(ROUNDS - 1)).max() < 4.5 / np.sqrt(white.shape[1])
    reach = dense.worst_case(matrix.T @ matrix, range(ROUNDS), SEPARATION) ** 0.5
    measured = dense.gaussian_epsilon(reach * np.hypot(1 / white.std(), 0.5 / COUNT_NOISE), 1e-5)
    assert privacy["epsilon"] == pytest.approx(measured, rel=0.015)
    assert 2.97 <= privacy["epsilon"] <= 3


def test_some_clients_drop_out(blt):
    counts = [line["clients"] for line in lines(blt[0] / "metrics.jsonl")]
    assert max(counts) <= COHORT_SIZE
    assert np.mean(counts) == pytest.approx(0.7 * COHORT_SIZE, abs=1.2)


def test_a_resume_is_exact_and_an_extension_past_the_target_is_refused(blt, corpus, tmp_path):
    out = shutil.copytree(blt[0], tmp_path / "copy")
    for number in range(4, ROUNDS + 1):
        shutil.rmtree(out / f"checkpoints/{number}")
    assert fl_jax.run("lamb_perlayer", small(corpus, out, *BLT))["privacy"] == blt[1]
    assert_array_equal(weights(out), weights(blt[0]))
    with pytest.raises(ValueError, match=r"past privacy\.epsilon=3.*rounds=8"):
        fl_jax.run("lamb_perlayer", small(corpus, out, *BLT, "rounds=12"))


def test_an_extension_keeps_the_matrix_and_is_accounted_whole(corpus, tmp_path):
    settings = small(corpus, tmp_path, *(x for x in BLT if not x.startswith("privacy.epsilon")))
    fl_jax.run("lamb_perlayer", settings)
    matrix = matrix_of(tmp_path, 10)
    privacy = fl_jax.run("lamb_perlayer", [*settings, "rounds=10"])["privacy"]
    assert_array_equal(matrix_of(tmp_path, 10), matrix)
    worst = dense.worst_case(matrix.T @ matrix, range(10), SEPARATION)
    assert 2 * privacy["rho"] * privacy["noise_multiplier"] ** 2 == pytest.approx(worst)
    assert (privacy["rounds_counted"], StoredRun(tmp_path).privacy()) == (10, privacy)


def test_an_export_has_the_mechanism_but_no_buffer_and_an_heir_composes_it(blt, corpus, tmp_path):
    export = tmp_path / "export"
    assert main(["export", str(blt[0]), "--out", str(export)]) == 0
    stored = sum(path.stat().st_size for path in export.iterdir())
    assert stored < 1.5 * 4 * weights(blt[0]).size
    record = json.loads((export / "privacy.json").read_text())
    assert (record["noise"], record["epsilon"]) == ("blt", blt[1]["epsilon"])
    heir = small(corpus, tmp_path / "heir", f"init_from={export}", "privacy.separation=2")
    privacy = fl_jax.run("lamb_perlayer", [*heir, "sampling=separated"])["privacy"]
    assert privacy["rho"] == pytest.approx(blt[1]["rho"] + 2 / (2 * 0.61**2))


def test_a_config_names_an_aggregator_and_epsilon_stays(finished, corpus, tmp_path):
    named = ["aggregator.kind=examples.own_aggregator:Quantiser", "aggregator.options.first_step=1"]
    summary = fl_jax.run("lamb_perlayer", small(corpus, tmp_path, *named))
    assert summary["privacy"] == finished[1]["privacy"]
    assert not np.allclose(weights(tmp_path), weights(finished[0]), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("privacy.noise=blt sampling=poisson", "blt noise has no known ε with sampling=poisson"),
        ("privacy.noise=banded sampling=fixed", "banded noise has no known ε"),
        ("privacy.noise=banded", "needs a separation"),
        ("sampling=separated privacy.separation=7", "needs 42 clients"),
        ("privacy.noise=blt extrapolate.population=99 extrapolate.cohort_size=9", "extrapolate"),
        ("clipping.kind=adaptive", "needs a count_noise above"),
        ("aggregator.kind=builtins:object", "`init`, `encode` and `decode`"),
        ("drop_out=1", "drop_out"),
    ],
)
def test_what_cannot_be_accounted_is_refused_before_training(settings, message, corpus, tmp_path):
    with pytest.raises(ValueError, match=message):
        fl_jax.run("lamb_perlayer", small(corpus, tmp_path, *settings.split()))
    assert not (tmp_path / "ledger.json").exists()


@pytest.mark.parametrize("flags", ["--delta 1e-5", "--sampling separated"])
def test_a_question_about_a_run_keeps_its_matrix_and_separation(blt, capsys, flags):
    out, own = blt
    assert main(["privacy", "--run", str(out), "--rounds", "24", *flags.split(), "--json"]) == 0
    sensitivity = np.linalg.norm(matrix_of(out, 24)[:, ::SEPARATION].sum(axis=1))
    rho = (sensitivity / own["noise_multiplier"]) ** 2 / 2
    assert json.loads(capsys.readouterr().out)["rho"] == pytest.approx(rho)
