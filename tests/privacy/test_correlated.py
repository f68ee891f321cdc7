"""The ε of correlated noise, and the cohorts that it rests on."""

import dataclasses

import dp_accounting
import numpy as np
import pytest
from scipy import linalg, stats

import fl_jax
from fl_jax.privacy.accounting import factorization
from fl_jax.privacy.accounting.accountant import account
from fl_jax.privacy.accounting.mechanism import Correlation, Mechanism
from fl_jax.privacy.private_sum import GaussianSum
from fl_jax.runs.upgrade import lost_rounds
from tests.privacy import dense

BLT = fl_jax.BLTNoise(1.0, [0.9, 0.5], [0.2, 0.3])


@pytest.mark.parametrize(
    ("noise", "stored_id", "matrix"),
    [
        (
            fl_jax.BLTNoise(2, [0.9], [0.2]),
            718292431,
            "'blt', decays=(0.9,), scales=(0.2,), bands=(1.0,)",
        ),
        (
            fl_jax.BandedNoise(2, [1, 0.5]),
            2064444583,
            "'banded', decays=(), scales=(), bands=(1.0, 0.5)",
        ),
    ],
)
def test_stored_ids_and_what_keys_follow_keep_their_values(noise, stored_id, matrix):
    private_sum = GaussianSum(8, fl_jax.GlobalClip(0.5), noise)
    assert private_sum.init(np.zeros(3)).noise_id == stored_id
    assert private_sum.description == f"(8.0, 0.5, 2.0, Correlation(kind={matrix}))"


def separated(separation, population=1000, **options):
    return fl_jax.CohortSampler(
        population, 10, sampling="separated", separation=separation, **options
    )


def random_noise(rng, kind, separation):
    """With a function from a number of rounds to its matrix."""
    z = rng.uniform(0.7, 8)
    if kind == "blt":
        decays, scales = rng.uniform(0, 1, 3), rng.dirichlet(np.ones(4))[:3]
        return fl_jax.BLTNoise(z, decays, scales), lambda n: dense.blt_matrix(decays, scales, n)
    bands = [1, *rng.uniform(-1, 1, rng.integers(separation)) / separation]
    return fl_jax.BandedNoise(z, bands), lambda n: dense.banded_matrix(bands, n)


def test_rho_is_that_in_the_tests_of_federated_compute():
    noise = fl_jax.BLTNoise(
        1.0,
        [0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778],
        [0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734],
    )
    found = separated(50).guarantee(noise, rounds=100, delta=1e-10)
    assert found.rho == pytest.approx(3.17226586, abs=1e-7)
    assert (found.adjacency, found.noise, found.separation) == ("zero-out", "blt", 50)


@pytest.mark.parametrize("kind", ["blt", "banded"])
def test_epsilon_is_that_of_the_worst_schedule_under_the_whole_matrix(kind):
    rng = np.random.default_rng(0)
    for _ in range(12):
        separation, delta = int(rng.integers(1, 5)), 10 ** rng.uniform(-10, -3)
        # Whole turns, since a last column that is cut short is still counted whole.
        rounds = int(rng.integers(1, 11)) if kind == "blt" else separation * int(rng.integers(1, 3))
        noise, matrix = random_noise(rng, kind, separation)
        squared = dense.worst_case(matrix(rounds).T @ matrix(rounds), range(rounds), separation)
        found = separated(separation).guarantee(noise, rounds=rounds, delta=delta)
        expected = dense.gaussian_epsilon(squared**0.5 / noise.multiplier, delta)
        assert found.epsilon == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("kind", ["blt", "banded"])
def test_rounds_that_an_older_run_lost_in_kills_are_covered_wherever_they_were(kind):
    rng, rounds, separation = np.random.default_rng(1), 12, 4
    for _ in range(10):
        noise, matrix = random_noise(rng, kind, separation)
        lost = tuple(rng.choice([1, 3, 6], rng.integers(1, 4)).tolist())
        setting = (1000, 10, 1.0, rounds, "separated", separation, noise.correlation)
        kept = Mechanism(*setting)
        claimed = 2 * account([*lost_rounds.as_mechanisms(kept, lost), kept], 1e-5).rho
        for _ in range(20):
            kills = [(int(rng.integers(rounds + 1)), length) for length in lost]
            gram, times = dense.gram_with_kills(matrix(rounds + 6), rounds, kills)
            groups = (np.flatnonzero(times % separation == group) for group in range(separation))
            assert max(np.abs(gram[np.ix_(x, x)]).sum() for x in groups) <= claimed * (1 + 1e-9)


def test_banded_noise_is_one_sampled_gaussian_for_each_turn():
    sampler = fl_jax.CohortSampler(5000, 50, separation=8)
    found = sampler.guarantee(fl_jax.BandedNoise(1.2, [1, 0.5, 0.3]), rounds=100, delta=1e-5)
    event = dp_accounting.PoissonSampledDpEvent(0.08, dp_accounting.GaussianDpEvent(1.2))
    expected = dp_accounting.pld.PLDAccountant().compose(event, 13).get_epsilon(1e-5)
    assert expected <= found.epsilon <= 1.005 * expected


def running_sum_error(matrix):
    """The root mean square over rounds, for independent noise of size 1 behind it."""
    inverse = linalg.solve_triangular(matrix, np.eye(len(matrix)), lower=True)
    return np.sqrt(np.mean(np.sum(inverse.cumsum(axis=0) ** 2, axis=1)))


def test_blt_has_under_a_seventh_of_the_error_of_independent_noise_at_one_epsilon():
    setting = {"population": 4000, "cohort_size": 10, "rounds": 2000, "separation": 400}
    blt, independent = (
        fl_jax.privacy_guarantee(
            **setting, delta=1e-7, epsilon=4, noise=noise, sampling="separated"
        )
        for noise in ("blt", "independent")
    )
    noise = fl_jax.BLTNoise.optimized(blt.noise_multiplier, rounds=2000, separation=400)
    column = [1, *(np.dot(noise.scales, np.power(noise.decays, t)) for t in range(1999))]
    error = noise.multiplier * running_sum_error(np.tril(linalg.toeplitz(column)))
    assert error < independent.noise_multiplier * running_sum_error(np.eye(2000)) / 7


def test_the_chosen_bands_are_no_worse_than_independent_noise():
    setting = {"population": 400, "cohort_size": 50, "rounds": 40, "delta": 1e-4, "epsilon": 8}
    banded, plain = (
        fl_jax.privacy_guarantee(**setting, noise=x) for x in ("banded", "independent")
    )
    noise = fl_jax.BandedNoise.optimized(1.0, rounds=40, separation=banded.separation)
    error = banded.noise_multiplier * running_sum_error(dense.banded_matrix(noise.coefficients, 40))
    assert error < plain.noise_multiplier * running_sum_error(np.eye(40))


@pytest.mark.parametrize("sampling", ["separated", "poisson"])
def test_nobody_comes_back_too_soon_even_if_the_seed_changes(sampling):
    rng = np.random.default_rng(0)
    for _ in range(20):
        size, separation = rng.integers(1, 9, 2).tolist()
        population, last = size * separation + int(rng.integers(20)), {}
        for t in range(40):
            options = {"sampling": sampling, "separation": separation, "seed": t // 7}
            cohort = fl_jax.CohortSampler(population, size, **options).draw(t).tolist()
            assert sampling == "poisson" or len(set(cohort)) == size
            assert all(t - last.get(client, -separation) >= separation for client in cohort)
            last |= dict.fromkeys(cohort, t)


def test_in_its_groups_turn_a_client_is_drawn_at_the_rate_that_is_accounted():
    sampler = fl_jax.CohortSampler(103, 5, separation=4)
    counts = np.bincount(np.concatenate([sampler.draw(t) for t in range(4000)]), minlength=103)
    expected = stats.binom(1000, 5 * 4 / 103)
    assert stats.kstest((counts - expected.mean()) / expected.std(), "norm").pvalue > 1e-3


def test_clients_drop_out_at_their_rate_and_lower_no_epsilon():
    whole, leaky = separated(4, seed=0), separated(4, seed=0, drop_out=0.1)
    assert all(set(leaky.draw(t)) <= set(whole.draw(t)) for t in range(50))
    assert stats.binomtest(sum(len(leaky.draw(t)) for t in range(500)), 5000, 0.9).pvalue > 1e-3
    for sampler in (whole, fl_jax.CohortSampler(1000, 10)):
        both = (sampler, dataclasses.replace(sampler, drop_out=0.5))
        assert len({x.guarantee(fl_jax.GaussianNoise(1), rounds=9, delta=1e-5) for x in both}) == 1


def plan(noise, **options):
    return fl_jax.PrivacyPlan(100, 10, fl_jax.GlobalClip(1.0), noise, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: plan(BLT, sampling="poisson"), "blt noise has no known ε with sampling=poisson"),
        (lambda: plan(BLT, sampling="fixed"), "blt noise has no known ε with sampling=fixed"),
        (lambda: plan(BLT, sampling="separated", separation=11), "needs 110 clients"),
        (lambda: plan(fl_jax.BandedNoise(1, [1, 1, 1]), separation=2), "separation of 3 or more"),
        (lambda: plan(fl_jax.BandedNoise(1, [1]), sampling="fixed"), "banded noise has no known"),
        (lambda: fl_jax.CohortSampler(9, 3).guarantee(BLT, rounds=2, delta=0.1), "no known ε"),
        (lambda: plan(type("Mine", (fl_jax.BLTNoise,), {})(1, [], [])), "ε of Mine is unknown"),
        (lambda: fl_jax.BLTNoise(1, [1.01], [0.5]), "do not rise"),
        (lambda: fl_jax.BLTNoise(1, [0.5], [1.5]), "do not rise"),
        (lambda: fl_jax.BLTNoise(1, [0.5], [-0.1]), "non-negative"),
        (lambda: fl_jax.BLTNoise(1, [np.nan], [0.1]), "non-negative"),
        (lambda: fl_jax.BLTNoise(1, [0.5], []), "one decay and one scale"),
        (lambda: fl_jax.BandedNoise(1, [1, 2]), "would grow"),
        (lambda: fl_jax.BandedNoise(1, [1, -0.9, -0.9]), "would grow"),
        (lambda: plan(None, drop_out=1), "drop_out"),
    ],
)
def test_what_cannot_be_accounted_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("blt", [False, True])
def test_the_error_of_the_running_sum_is_that_of_the_whole_matrix(blt):
    root = factorization.square_root_bands(4)
    assert np.convolve(root.bands, root.bands)[:4] == pytest.approx(np.ones(4))
    correlation = Correlation("blt", (0.9, 0.5), (0.2, 0.3)) if blt else root
    decoder = np.tri(30) @ np.linalg.inv(np.tril(linalg.toeplitz(correlation.column(30))))
    expected = np.linalg.norm(decoder) / np.sqrt(30)
    assert factorization.running_sum_error(correlation, 30) == pytest.approx(expected)
