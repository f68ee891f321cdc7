"""Plants canary clients in a real round, and measures how well its output gives them away."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.checks import require_count, require_delta, require_positive
from fl_jax.federated.builder import federated_averaging
from fl_jax.federated.client import LossFn
from fl_jax.federated.cohort import Cohort
from fl_jax.privacy.audit_bound import epsilon_lower_bound
from fl_jax.privacy.clipping import Clipping
from fl_jax.privacy.noise import GaussianNoise
from fl_jax.privacy.seeds import Purpose, generator, seed_key

# Many tensors, so that a fault in sharing C between them shows; many more weights than canaries,
# so that the canaries hardly mask one another.
_TENSOR_SIZES = (1024, 2048, 4096) * 8
# Far outside the bound: a canary that needs no clipping cannot reveal faulty clipping.
_NORM_OVER_BOUND = 100
_GUESSED_SHARE = 0.3
_MOST_CANARIES = 20_000


@dataclasses.dataclass(frozen=True)
class Audit:
    """An audit of one round in which every client takes part.

    Attributes:
      lower_bound: With probability `confidence`, the round's ε at `delta` is at least this.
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
) -> Audit:
    """Tests a claim about one round with no sampling, under add-remove adjacency.

    Each canary is a client whose loss has a dense random gradient of norm 100·`bound`, and who
    joins on a coin flip. The audit sees only the weights before and after the round.

    Args:
      make_algorithm: Builds your algorithm, with `init` and `round`, around the audit's loss.
        Plain SGD on both sides makes the audit sharpest; with any other, it is still valid.
      bound: The algorithm's clipping bound C.
      claimed_epsilon, delta: The claim.
    """
    require_positive("bound", bound)
    require_positive("claimed_epsilon", claimed_epsilon, or_zero=True)
    require_delta("delta", delta)
    require_delta("confidence", confidence)
    require_count("canaries", canaries, least=10)
    require_count("seed", seed, least=0)
    if canaries > _MOST_CANARIES:
        raise ValueError(f"canaries cannot exceed {_MOST_CANARIES:,}; got {canaries:,}")
    start = {f"layer{i:02}": np.zeros(size, "float32") for i, size in enumerate(_TENSOR_SIZES)}
    directions_key = seed_key(seed, Purpose.CANARIES)

    def along(tree: PyTree, canary: Array) -> Array:
        flat = jnp.concatenate(jax.tree.leaves(tree))
        direction = jax.random.normal(jax.random.fold_in(directions_key, canary), flat.shape)
        return jnp.sum(flat * direction) / jnp.linalg.norm(direction)

    def loss(params: PyTree, canary: Array, key: PRNGKeyArray) -> Array:
        return _NORM_OVER_BOUND * bound * along(params, canary)

    ids = np.arange(canaries)
    joined = generator(seed, Purpose.CANARIES, 0).random(canaries) < 0.5
    algorithm = make_algorithm(loss)
    cohort = Cohort(ids[:, None], joined[:, None])
    state, _ = algorithm.round(algorithm.init(start), cohort, seed_key(seed, Purpose.ROUNDS))
    end = jax.device_get(state.params)
    along_each = jax.jit(lambda tree: jax.lax.map(lambda canary: along(tree, canary), ids))
    scores = -np.asarray(along_each(end))
    if not np.isfinite(scores).all():
        raise ValueError("the round returned weights that are not finite")

    each_way = round(_GUESSED_SHARE * canaries / 2)
    ranked = joined[np.argsort(scores)]
    right = int(np.sum(~ranked[:each_way]) + np.sum(ranked[-each_way:]))
    setting: dict[str, Any] = {
        "canaries": canaries,
        "guesses": 2 * each_way,
        "delta": delta,
        "confidence": confidence,
    }
    return Audit(
        lower_bound=epsilon_lower_bound(right=right, **setting),
        claimed_epsilon=claimed_epsilon,
        largest_bound=epsilon_lower_bound(right=2 * each_way, **setting),
        right=right,
        **setting,
    )


def own_round(clipping: Clipping, noise: GaussianNoise, mesh: Mesh) -> Callable[[LossFn], Any]:
    """This package's round, in the form that `audit` takes."""
    return lambda loss: federated_averaging(
        loss,
        client_optimizer=optax.sgd(1.0),
        server_optimizer=optax.sgd(1.0),
        clipping=clipping,
        noise=noise,
        cohort_size=1,
        mesh=mesh,
    )
