"""Plants canary clients in real rounds, and measures how well the weights give them away."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.checks import require_count, require_delta, require_positive
from fl_jax.federated.auditing.lower_bound import epsilon_lower_bound
from fl_jax.federated.builder import federated_averaging
from fl_jax.federated.client import LossFn
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.federated.round import FederatedAveraging
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.privacy.sampling import CohortSampler
from fl_jax.privacy.seeds import Purpose, generator, seed_key

# Many tensors, so that a fault in sharing C between them shows; many more weights than canaries,
# so that the canaries hardly mask one another.
_TENSOR_SIZES = (1024, 2048, 4096) * 8
# Far outside the bound: a canary that needs no clipping cannot reveal faulty clipping.
_NORM_OVER_BOUND = 100
_GUESSED_SHARE = 0.3
_MOST_CANARIES = 20_000
# Far fewer than the weights, from which the noise's covariance over rounds is estimated.
_MOST_ROUNDS = 1000


@dataclasses.dataclass(frozen=True)
class Audit:
    """What an audit found.

    Attributes:
      lower_bound: With probability `confidence`, the true ε at `delta` is at least this.
      largest_bound: What the audit would report if every guess were right.
    """

    lower_bound: float
    claimed_epsilon: float
    largest_bound: float
    delta: float
    confidence: float
    canaries: int
    guesses: int
    right: int

    @property
    def refuted(self) -> bool:
        return self.lower_bound > self.claimed_epsilon


def audit(
    make_algorithm: Callable[[LossFn], Any],
    *,
    bound: float,
    claimed_epsilon: float,
    delta: float,
    canaries: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
    rounds: int = 1,
    sampler: CohortSampler | None = None,
) -> Audit:
    """Tests a claim about some rounds, where a client is either there or sends nothing.

    Each canary is a client whose loss has a dense random gradient of norm 100·`bound`, and who
    joins on a coin flip. The audit sees only the weights before and after each round.

    Args:
      make_algorithm: Builds your algorithm, with `init` and `round`, around the audit's loss.
        Plain SGD on both sides makes the audit sharpest; with any other, it is still valid.
      bound: The algorithm's clipping bound C.
      claimed_epsilon, delta: The claim, for all the rounds together.
      sampler: Says which of the canaries who joined take part in a round. By default all do.
    """
    require_positive("bound", bound)
    require_positive("claimed_epsilon", claimed_epsilon, or_zero=True)
    require_delta("delta", delta)
    require_delta("confidence", confidence)
    require_count("canaries", canaries, least=10, most=_MOST_CANARIES)
    require_count("seed", seed, least=0)
    require_count("rounds", rounds, most=_MOST_ROUNDS)
    if sampler is not None and sampler.population != canaries:
        raise ValueError(f"the sampler's population must be the {canaries:,} canaries")
    start = {f"layer{i:02}": np.zeros(size, "float32") for i, size in enumerate(_TENSOR_SIZES)}
    drawn_once = generator(seed, Purpose.CANARIES, 1).normal(size=sum(_TENSOR_SIZES))
    first_direction = jnp.asarray(drawn_once / np.linalg.norm(drawn_once), "float32")

    def direction(canary: Array) -> Array:
        """Shifts of one random vector are as nearly orthogonal as fresh draws, and far cheaper."""
        return jnp.roll(first_direction, canary)

    def loss(params: PyTree, canary: Array, key: PRNGKeyArray) -> Array:
        flat = jnp.concatenate(jax.tree.leaves(params))
        return _NORM_OVER_BOUND * bound * jnp.sum(flat * direction(canary))

    ids = np.arange(canaries)
    joined = generator(seed, Purpose.CANARIES, 0).random(canaries) < 0.5
    drawn, known = _turns(sampler, canaries, rounds)
    cohorts = (Cohort(ids[:, None], (joined & own)[:, None], client_ids=ids) for own in drawn)
    steps = _steps(make_algorithm(loss), start, cohorts, seed_key(seed, Purpose.ROUNDS))
    along_each = jax.jit(
        lambda steps: jax.lax.map(lambda k: jnp.dot(steps, direction(k), precision="highest"), ids)
    )
    scores = _evidence(steps, np.asarray(along_each(steps)).T, known)

    each_way = round(_GUESSED_SHARE * canaries / 2)
    ranked = joined[np.argsort(scores)]
    right = int(np.sum(~ranked[:each_way]) + np.sum(ranked[-each_way:]))
    guesses = 2 * each_way
    ruled_out = functools.partial(
        epsilon_lower_bound, canaries=canaries, guesses=guesses, delta=delta, confidence=confidence
    )
    found, largest = ruled_out(right=right), ruled_out(right=guesses)
    return Audit(found, claimed_epsilon, largest, delta, confidence, canaries, guesses, right)


def own_round(
    plan: PrivacyPlan, mesh: Mesh | None = None, **options: Any
) -> Callable[[LossFn], FederatedAveraging]:
    """This package's round with plain SGD on both sides, in the form that `audit` takes."""
    return lambda loss: federated_averaging(
        loss,
        plan=plan,
        client_optimizer=optax.sgd(1.0),
        server_optimizer=optax.sgd(1.0),
        mesh=mesh,
        **options,
    )


def _turns(
    sampler: CohortSampler | None, canaries: int, rounds: int
) -> tuple[np.ndarray, np.ndarray]:
    """As bool [rounds, canaries]: who is drawn, and who may be for all that an attacker knows."""
    if sampler is None:
        return (np.ones((rounds, canaries), bool),) * 2
    drawn, eligible = (
        np.array([np.isin(np.arange(canaries), clients(t)) for t in range(rounds)])
        for clients in (sampler.draw, sampler.eligible)
    )
    # Other claims rest on the draws being secret.
    return drawn, drawn if sampler.sampling == "separated" else eligible


def _steps(
    algorithm: Any, start: PyTree, cohorts: Iterable[Cohort], key: PRNGKeyArray
) -> np.ndarray:
    """[rounds, weights]: what each round took from the weights, in units of its bound if known."""
    state, before, steps = algorithm.init(start), np.concatenate(jax.tree.leaves(start)), []
    for cohort in cohorts:
        bound = algorithm.bound(state) if isinstance(algorithm, FederatedAveraging) else None
        state, _ = algorithm.round(state, cohort, key)
        after = np.concatenate(jax.tree.leaves(jax.device_get(state.params)))
        if not np.isfinite(after).all():
            raise ValueError("the round returned weights that are not finite")
        steps.append((before - after) / np.float32(bound or 1))
        before = after
    return np.array(steps)


def _evidence(steps: np.ndarray, along: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Each canary's log-likelihood ratio of having joined, up to a common factor.

    The noise's covariance over rounds is measured, never taken from the claim. So noise that can
    be cancelled between rounds is cancelled.

    Args:
      along: [rounds, canaries]: each step's length in each canary's direction.
      turns: [rounds, canaries]: where a canary would show.
    """
    covariance = np.matmul(steps, steps.T, dtype=float)
    weights = np.linalg.pinv(covariance, hermitian=True) @ turns
    seen, if_joined = (weights * along).sum(axis=0), (weights * turns).sum(axis=0)
    # About half have joined, so this takes off half of what a canary who did would show.
    return seen - if_joined * seen.sum() / (if_joined.sum() or 1)
