"""A program that follows the docs of ad02207 keeps working, and gets what they promise.

The oracles are closed forms, plain NumPy and dp-accounting. Noise may come from the system's
entropy, so each statistical margin is over six standard errors.
"""

import contextlib
import inspect
import re
from pathlib import Path

import dp_accounting
import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.stats

import fl_jax
from fl_jax.cli.main import main
from fl_jax.config.keys import check_key
from tests.released import program

CORPUS = Path(__file__).parent / "stored" / "6e9b9a6" / "corpus"

NAMES = """
AdaptiveClip Aggregator Audit BLTNoise BandedNoise ClientData Clipping Cohort CohortSampler
Deployments Diagnostics FederatedAveraging GaussianNoise GlobalClip Guarantee PerLayerClip
PrivacyPlan RoundMetrics ServerState SpeechClients UsageError audit check_mechanism compare ctc_loss
evaluate federated_averaging load_corpus load_model privacy_guarantee report run sweep transcribe
use_cpu_cores
"""
FLAGS = {
    "audit": "aggregator canaries clipping devices json noise noise-multiplier rounds separation",
    "bench": "json sweep",
    "compare": "by data split",
    "doctor": "json",
    "evaluate": "by data json split",
    "export": "out",
    "plan": """cohort-sizes data delta epsilon json plot population populations rounds run sampling
        sigma""",
    "prepare": """alphabet audio-column data-root language out seed source speaker-column
        speaker-map speakers splits text-column whole-files""",
    "privacy": """accountant cohort-size delta epsilon json noise noise-multiplier population rounds
        run sampling separation sigma""",
    "report": "out",
    "run": "devices-planned dry-run json",
    "sweep": "cell list",
    "transcribe": "",
}
# What each command lists, or names in its help.
CHOICES = {
    "run": """lamb_perlayer speech_commands speech_commands_private speech_commands_seed subwords
        wav2vec2_private whisper_lora small/scratch small/seed small/seeded paper/dp_dim
        paper/dp_global paper/dp_uniform paper/common_voice_central paper/common_voice_scratch
        paper/common_voice_seed paper/common_voice_seeded paper/common_voice_fr_scratch
        paper/common_voice_fr_seeded paper/common_voice_de_scratch paper/common_voice_de_seeded
        paper/librispeech_central paper/librispeech_scratch paper/librispeech_seed
        paper/librispeech_seeded""",
    "sweep": """cohort_size iid layer_norm levers local_training mechanisms paper_dp
        pretrained_clipping server_optimizer""",
    "prepare --help": "common_voice kaldi librispeech manifest speech_commands synthetic",
    "bench --help": "tiny small medium ragged pretrained paper",
}
OPTIMIZER = """optimizer options learning_rate clip_norm momentum beta1 beta2 epsilon weight_decay
    trust_coefficient"""
KEYS = {
    "": """data out rounds cohort_size sampling drop_out seed devices init_from new_head train
        freeze mode""",
    "synthetic.": "speakers seed",
    "splits.": "train dev test",
    "partition.": "kind public_share held_out_share most_utterances seed",
    "tokenizer.": "kind pieces text model",
    "limits.": "seconds tokens",
    "model.": """preset blocks width mlp heads layer_norm positions dropout layer_drop dtype custom
        options remat attention""",
    "augment.": "frequency_masks frequency_width time_masks time_width time_share",
    "lora.": "rank layers freeze_random",
    "pretrained.": "blocks dropout language",
    "client.": f"steps epochs batch_size unit shuffle proximal weight_cap {OPTIMIZER}",
    "server.": f"warmup_rounds decay decay_start decay_period decay_factor {OPTIMIZER}",
    "clipping.": "kind options bound quantile rate count_noise split rule power budgets",
    "privacy.": """noise_multiplier sigma epsilon noise separation secret_seed new_speakers delta
        accountant""",
    "aggregator.": "kind options",
    "extrapolate.": "population cohort_size delta",
    "evaluation.": "every",
    "diagnostics.": "every",
    "checkpoint.": "every keep",
    "speed.": "clients_per_chunk shapes features cache_mb disk_cache_gb",
    "hosts.": "coordinator count index slurm",
}


def poisson_epsilon(rate, z, rounds, delta, accountant=dp_accounting.pld.PLDAccountant):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(z))
    return accountant().compose(event, rounds).get_epsilon(delta)


def gaussian_epsilon(mu, delta):
    """The exact curve of one Gaussian whose sensitivity is `mu` standard deviations."""

    def excess(epsilon):
        above, below = scipy.stats.norm.cdf(np.array([mu, -mu]) / 2 - epsilon / mu)
        return above - np.exp(epsilon) * below - delta

    return scipy.optimize.brentq(excess, 0, 100)


def close(value):
    """PLD's grid is the accountant's own choice."""
    return pytest.approx(value, rel=0.01)


def test_the_readme_finds_the_centre_and_states_its_epsilon():
    centre, guarantee = program.readme()
    np.testing.assert_allclose(centre, 3, atol=0.3)
    assert guarantee.epsilon == close(poisson_epsilon(100 / 5000, 1.0, 50, 1e-5))
    assert (guarantee.delta, guarantee.noise_multiplier, guarantee.sigma) == (1e-5, 1.0, 0.01)
    assert (guarantee.sampling, guarantee.accountant) == ("poisson", "pld")
    assert (guarantee.noise, guarantee.separation) == ("independent", 1)


def local_training(points, start):
    """Of `program.regression`, with the bias as a last weight. Returns Δ and each step's loss."""
    weights, losses = start, []
    for first in range(0, len(points), 2):
        batch = np.pad(points[first : first + 2], [(0, 0), (0, 1)], constant_values=1)
        errors = batch @ weights - 2
        losses.append(errors @ errors / 2)
        weights = weights - 0.05 * (batch.T @ errors + 0.1 * (weights - start))
    return start - weights, losses


@pytest.mark.parametrize("streamed", [False, True])
def test_rounds_without_noise_are_those_of_a_plain_loop(streamed):
    rng = np.random.default_rng(0)
    clients = [rng.normal(size=(2 + k % 3, 3)).astype("float32") for k in range(12)]
    first = {"body": np.ones(3, "float32"), "head": {"bias": np.float32(0)}, "target": np.int32(2)}
    state, history = program.regression(clients, first, rounds=3, streamed=streamed)

    weights, momentum = np.array([1.0, 1, 1, 0]), 0
    for drawn, metrics in history:
        updates, losses = zip(*(local_training(clients[k], weights) for k in drawn), strict=True)
        norms, sizes = np.linalg.norm(updates, axis=1), np.array([len(clients[k]) for k in drawn])
        scales = np.minimum(1, 0.4 / norms) * np.minimum(1, sizes / 4)
        momentum = 0.9 * momentum + scales @ np.array(updates) / 4
        weights = weights - 0.5 * momentum
        assert (metrics.clients, metrics.non_finite, metrics.clipped) == (4, 0, sum(norms > 0.4))
        assert (metrics.steps, metrics.aux["examples"]) == (sum(map(len, losses)), sizes.sum())
        assert metrics.loss == pytest.approx(np.concatenate(losses).mean(), rel=1e-4)
        assert metrics.update_norm == pytest.approx(norms.mean(), rel=1e-4)
    found = [*state.params["body"], state.params["head"]["bias"]]
    np.testing.assert_allclose(found, weights, atol=1e-5)
    assert (state.round, state.params["target"], list(first["body"])) == (3, 2, [1, 1, 1])


def test_own_cohorts_rules_and_aggregators():
    updates = np.array([[3, 4], [0.1, 0], [np.nan, 7]], "float32")
    step_mask, weights = np.array([[True], [True], [False]]), np.array([0.5, 1, 1])
    own = {"clipping": program.Doubled(1.0), "aggregator": program.Remembering()}
    found = program.own_cohort(updates, step_mask, weights, rounds=2, cohort_size=5, **own)
    # Doubled, held within 1, halved, and weighed by at most 1. The second step is twice the first.
    mean = (0.5 * np.array([0.6, 0.8]) / 2 + np.array([0.2, 0]) / 2) / 5
    np.testing.assert_allclose(found, -3 * mean, rtol=1e-4)


@pytest.mark.parametrize(
    ("rule", "norms"),
    [
        (fl_jax.GlobalClip(6.5), [2.5, 6]),
        (fl_jax.PerLayerClip(20.0), [5, 12]),
        (fl_jax.PerLayerClip(10.0), [50**0.5, 50**0.5]),
        (fl_jax.PerLayerClip(10.0, rule="cap"), [5, 50**0.5]),
        (fl_jax.PerLayerClip(3.0, split="dim"), [6**0.5, 3**0.5]),
        (fl_jax.PerLayerClip(5**0.5, budgets={"head.*": 2}), [1, 2]),
    ],
)
def test_a_rule_gives_each_layer_its_norm(rule, norms):
    found = rule({"body": np.float32([3, 4]), "head": {"bias": np.float32([12])}})
    np.testing.assert_allclose(found["body"], norms[0] * np.array([0.6, 0.8]), rtol=1e-4)
    np.testing.assert_allclose(found["head"]["bias"], norms[1], rtol=1e-4)


@pytest.mark.parametrize(
    ("noise", "sampling", "column"),
    [
        (fl_jax.GaussianNoise(2.0), {}, [1, 0, 0, 0]),
        (
            fl_jax.BLTNoise(2.0, decays=(0.5,), scales=(0.6,)),
            {"sampling": "separated", "separation": 2},
            [1, 0.6, 0.3, 0.15],
        ),
        (fl_jax.BandedNoise(2.0, coefficients=(4.0, 3.0)), {"separation": 2}, [0.8, 0.6, 0, 0]),
    ],
    ids=["independent", "blt", "banded"],
)
def test_noise_is_white_under_its_matrix_across_phases_and_has_its_epsilon(noise, sampling, column):
    plan = fl_jax.PrivacyPlan(40, 8, fl_jax.GlobalClip(0.5), noise, **sampling)
    matrix = np.tril(scipy.linalg.toeplitz(column))
    white = matrix @ program.noise_alone(plan, rounds=4, size=20_000) / (2.0 * 0.5 / 8)
    np.testing.assert_allclose(white @ white.T / 20_000, np.eye(4), atol=0.08)

    found = plan.guarantee(rounds=4, delta=1e-3)
    if sampling.get("sampling") == "separated":
        mu = np.linalg.norm(matrix[:, ::2].sum(axis=1)) / 2.0
        assert (found.epsilon, found.rho) == (close(gaussian_epsilon(mu, 1e-3)), close(mu**2 / 2))
    else:
        bands = sampling.get("separation", 1)
        assert found.epsilon == close(poisson_epsilon(8 * bands / 40, 2.0, 4 // bands, 1e-3))


def test_a_noisy_round_without_a_plan():
    weights, guarantee = program.without_a_plan(size=20_000)
    assert np.mean(weights) == pytest.approx(1, abs=0.01)
    assert np.std(weights) == pytest.approx(2.0 * 0.5 / 8, rel=0.05)
    assert guarantee.epsilon == close(poisson_epsilon(8 / 40, 2.0, 1, 1e-3))


def test_diagnostics_and_an_adaptive_bound():
    update = {"body": np.float32([3, 4]), "head": np.float32([12])}
    layers, before, after = program.adapted_and_diagnosed(update)
    assert before == pytest.approx(0.1)
    assert after == pytest.approx(0.1 * np.exp(-0.2 * (0 - 0.5)), rel=0.01)
    signal, noise = 0.1 * 5 / 13, 0.1 * 0.1 / 200 * 2**0.5
    assert (layers["body"]["size"], layers["body"]["signal_norm"]) == (2, close(signal))
    assert layers["body"]["signal_to_noise"] == close(signal / noise)


def test_samplers_draw_what_they_say():
    poisson = fl_jax.CohortSampler(100_000, 10_000, seed=1, drop_out=0.2).draw(0)
    assert len(poisson) == pytest.approx(8000, abs=600)
    assert list(poisson) == sorted(set(poisson))
    separated = fl_jax.CohortSampler(40, 8, sampling="separated", separation=4)
    drawn = np.array([separated.draw(t) for t in range(8)])
    assert all(len(np.unique(drawn[t : t + 4])) == 32 for t in range(5))


def test_epsilon_from_plain_numbers():
    setting = {"population": 10_000, "cohort_size": 100, "rounds": 1000, "delta": 1e-5}

    def found(**more):
        return fl_jax.privacy_guarantee(**setting | more)

    assert found(noise_multiplier=1.0).epsilon == close(1.83)
    assert found(noise_multiplier=1.0, sampling="fixed").epsilon == pytest.approx(21, abs=1)
    rdp = poisson_epsilon(0.01, 2.0, 1000, 1e-5, dp_accounting.rdp.RdpAccountant)
    assert found(sigma=0.02, accountant="rdp").epsilon == close(rdp)
    target = found(epsilon=1.83)
    assert 0.99 * 1.83 <= target.epsilon <= 1.83
    assert target.noise_multiplier == close(1.0)
    ten_turns = found(noise_multiplier=4.0, sampling="separated", separation=100)
    assert ten_turns.epsilon == close(gaussian_epsilon(10**0.5 / 4.0, 1e-5))
    with pytest.raises(ValueError, match=r"(?i)blt"):
        found(noise_multiplier=1.0, noise="blt", sampling="poisson")


def test_optimized_noise_is_the_one_that_plain_numbers_describe():
    noise = fl_jax.BandedNoise.optimized(4.0, rounds=8, separation=2)
    plan = fl_jax.PrivacyPlan(40, 8, fl_jax.GlobalClip(0.1), noise, separation=2)
    setting = {"population": 40, "cohort_size": 8, "rounds": 8, "delta": 1e-3, "separation": 2}
    plain = fl_jax.privacy_guarantee(**setting, noise_multiplier=4.0, noise="banded")
    expected = close(poisson_epsilon(8 * 2 / 40, 4.0, 8 // 2, 1e-3))
    assert (plan.guarantee(rounds=8, delta=1e-3).epsilon, plain.epsilon) == (expected, expected)


def test_deployments_share_sigma():
    deployments = fl_jax.Deployments(sigma=0.02, rounds=10, delta=1e-5, accountant="rdp")

    def epsilon(population):
        return poisson_epsilon(100 / population, 2.0, 10, 1e-5, dp_accounting.rdp.RdpAccountant)

    assert deployments.guarantee(5000, 100).epsilon == close(epsilon(5000))
    population, guarantee = deployments.smallest_population(100, epsilon=1.0)
    assert guarantee.epsilon == close(epsilon(population))
    assert guarantee.epsilon <= 1.0 < epsilon(0.8 * population)


def test_an_audit_refutes_a_claim_with_too_little_noise():
    found = program.audited(noise_multiplier=0.01, claimed_epsilon=0.1)
    assert found.refuted
    assert 0.1 < found.lower_bound <= found.largest_bound


def test_the_parts_of_an_own_speech_model():
    test = fl_jax.SpeechClients(CORPUS, "test", seconds=0.6)
    utterances = list(fl_jax.load_corpus(CORPUS, "test"))
    assert (len(test), list(test.speakers)) == (4, sorted({x.speaker for x in utterances}))
    assert np.asarray(test[0]["features"]).shape == (2, 60, 80)

    hypotheses = []
    for client in test:
        # No word has a letter twice, so its labels are a path.
        labels = np.maximum(client["labels"], 0)
        lengths = np.full(len(labels), labels.shape[1])
        hypotheses += test.decode(np.eye(test.tokens)[labels], lengths)
    assert hypotheses == [x.text for x in utterances]
    assert test.score(["", *hypotheses[1:]], by="speech")["wer"] == pytest.approx(10)

    # Two positions leave two tokens one path, and one position leaves them none.
    chances = np.random.default_rng(0).dirichlet(np.ones(test.tokens), (2, 2))
    labels = np.array([[1, 2, 0], [2, 1, -1]])
    found = jax.jit(fl_jax.ctc_loss)(np.log(chances), np.array([2, 1]), labels)
    path = chances[0, 0, labels[0, 0]] * chances[0, 1, labels[0, 1]]
    np.testing.assert_allclose(found, [-np.log(path), 0], rtol=1e-4)


def test_no_name_is_gone():
    assert [name for name in NAMES.split() if not hasattr(fl_jax, name)] == []
    assert issubclass(fl_jax.UsageError, ValueError)


def test_the_calls_that_are_too_slow_to_make_here_still_bind():
    def binds(function, *arguments, **keywords):
        inspect.signature(function).bind(*arguments, **keywords)

    binds(fl_jax.BLTNoise.optimized, 4.0, rounds=2000, separation=400)
    binds(fl_jax.check_mechanism, "plan", program.Remembering(), params={})
    binds(fl_jax.run, "lamb_perlayer", overrides=["rounds=10"])
    binds(fl_jax.sweep, "iid", overrides=["data=corpus"], cell=0)
    binds(fl_jax.evaluate, "run", data="corpus", split="dev", by="speech")
    binds(fl_jax.compare, "first", "second", data="corpus", split="dev", by="speech")
    binds(fl_jax.transcribe, "run", ["a.wav"])
    binds(fl_jax.report, ["first", "second"], out="page")
    binds(fl_jax.use_cpu_cores, devices=2)


def words_of(command, capsys):
    with contextlib.suppress(SystemExit):
        main(command.split())
    return set(re.findall(r"[\w/-]+", capsys.readouterr().out))


@pytest.mark.parametrize("command", FLAGS)
def test_no_command_or_flag_is_gone(command, capsys):
    flags = {f"--{flag}" for flag in FLAGS[command].split()}
    assert words_of(f"{command} --help", capsys) >= {command, *flags}


@pytest.mark.parametrize("command", CHOICES)
def test_no_experiment_study_corpus_or_workload_is_gone(command, capsys):
    assert words_of(command, capsys) >= set(CHOICES[command].split())


def test_no_config_key_is_gone():
    for section, keys in KEYS.items():
        for key in keys.split():
            check_key("", section + key)
