"""What every mechanism must do, tried on real rounds of a made-up problem."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.cores import use_cpu_cores
from fl_jax.execution.compiling import compile_spans
from fl_jax.federated.auditing.canaries import own_round
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import ServerState
from fl_jax.privacy.aggregator import Aggregator, Codec
from fl_jax.privacy.noise import correlation_of
from fl_jax.privacy.plan import PrivacyPlan, private_sum_of
from fl_jax.privacy.secrecy import known_secret
from fl_jax.trees.axes import take

_WEIGHTS = {"bias": np.zeros(64), "kernel": np.zeros((128, 64)), "head": np.zeros((64, 128))}
_CLIENTS, _ROUNDS, _NOISY_ROUNDS = 7, 4, 16
_MOST_SCHEDULED_ROUNDS = 2000
# Chance exceeds this many standard errors less than once in a million trials.
_STANDARD_ERRORS = 7
# Rounding can tip a quantiser over to its next level, but only in a few coordinates.
_MOST_DISAGREEMENT = 0.05
_FIGURES = {
    "bound": "the most that one hostile client moved the sum, over the bound",
    "scale": "how many updates of half the bound were longer than the bound once encoded",
    "covariance": "how far the noise is from what was stated, in standard errors",
    "separation": "by how many rounds a client came back too soon",
    "invariance": "the relative change with other chunks, waves and devices",
    "resume": "how many numbers differ after a resume from the state's arrays",
    "memory": "how many clients' memories changed with another's data, or in their own absence",
    "compiles": "how often JAX traced or compiled after the first round",
}


class Clause(NamedTuple):
    """A measured figure, and the most that it may be."""

    figure: float
    limit: float

    @property
    def holds(self) -> bool:
        return bool(self.figure <= self.limit)


def check_mechanism(
    plan: PrivacyPlan,
    aggregator: Aggregator | None = None,
    *,
    params: PyTree = None,
    mesh: Mesh | None = None,
) -> dict[str, Clause]:
    """Takes some small rounds with a mechanism, and returns each clause's `figure` and `limit`.

    The clauses are "bound", "scale", "covariance", "separation", "invariance", "resume", "memory"
    and "compiles". The manual's page on the round says what each requires.

    Args:
      plan: It needs clipping. Without noise, there is no covariance to check.
      params: Weights of the shapes to try, if the mechanism needs your model's names. Keep them
        few: this holds some dozens of copies.
      mesh: As for `federated_averaging`.

    Raises:
      AssertionError: It names each clause that does not hold.
    """
    trial = Trial(plan, aggregator, params, mesh)
    clauses = {
        "bound": trial.bound(),
        "scale": trial.scale(),
        **({"covariance": trial.covariance(_NOISY_ROUNDS)} if plan.noise else {}),
        "separation": separation(plan),
        "invariance": trial.invariance(),
        "resume": trial.resume(),
        **({"memory": trial.memory()} if trial.has_memory else {}),
        "compiles": Clause(trial.later_compilations, 0),
    }
    if broken := {name: clause for name, clause in clauses.items() if not clause.holds}:
        lines = (
            f"{name} is {x.figure:.3g}, above {x.limit:.4g} ({_FIGURES[name]})"
            for name, x in broken.items()
        )
        raise AssertionError(f"The mechanism breaks its contract: {'; '.join(lines)}.")
    return clauses


def separation(plan: PrivacyPlan) -> Clause:
    """With a new seed in each round, on which a separation may not depend."""
    promised = plan.sampler().groups
    last, least = np.full(plan.population, -promised), promised
    for number in range(min(3 * promised, _MOST_SCHEDULED_ROUNDS)):
        cohort = plan.sampler(seed=number).draw(number)
        least = min(least, (number - last[cohort]).min(initial=promised))
        last[cohort] = number
    return Clause(float(promised - least), 0)


class Trial:
    """Rounds in which a client's batch is its update, and the weights show the noisy sum."""

    def __init__(
        self,
        plan: PrivacyPlan,
        aggregator: Aggregator | None = None,
        params: PyTree = None,
        mesh: Mesh | None = None,
    ) -> None:
        use_cpu_cores()
        # Its rounds are compared with one another, so they need the same noise.
        plan = dataclasses.replace(plan, secret=known_secret(0))
        if private_sum_of(plan).fewest:  # Its few clients would never be enough for a round.
            plan = dataclasses.replace(plan, drop_out=0.0)
        self._plan, self._private_sum = plan, private_sum_of(plan)
        if self._private_sum.bound is None:
            raise ValueError("without clipping there is no contract: give the plan a rule")
        self._first_bound = self._private_sum.bound
        like = _WEIGHTS if params is None else params
        self._zeros = jax.tree.map(lambda x: np.zeros(np.shape(x), "float32"), like)
        if aggregator is not None:
            Codec(aggregator).require_pure(self._zeros)
        self._aggregator = aggregator and _Undecoded(Codec(aggregator))
        self._inflation = self._private_sum.inflation(self._zeros)
        self._mesh, self._key = mesh, jax.random.key(0)
        # Clients side by side, so that a fault which mixes them shows.
        self._algorithm = self._build(mesh, clients_per_chunk=2)
        # The state before each round, and after the last.
        self._history = [self._algorithm.init(self._zeros)]
        self._history.append(self._next(self._algorithm, self._history[0], 0))
        with compile_spans() as spans:
            for number in range(1, _ROUNDS):
                self._history.append(self._next(self._algorithm, self._history[-1], number))
        self.later_compilations = len(spans)
        self.has_memory = self._history[0].clients is not None

    def bound(self) -> Clause:
        """With one key the noise is the same, so two sums differ by what the one client did."""
        state, others = self._history[-1], self._updates(0)
        bound = float(self._algorithm.bound(state) or 0)

        def sums(first: Cohort, second: Cohort) -> np.ndarray:
            """What a client holds back in one round, it may send in the next."""
            found, after = self._noisy_sum(state, first)
            if not self.has_memory:
                return found[None]
            later, _ = self._noisy_sum(state._replace(clients=after.clients), second)
            return np.stack([found, later])

        absent = _cohort(others, np.arange(_CLIENTS) > 0)
        without = sums(absent, absent)
        each = (sums(_cohort(hostile), _cohort(others)) for hostile in _hostile_updates(others))
        moves = [np.linalg.norm(found - without, axis=1) / bound for found in each]
        rounding = 1e-4 + 1e-6 * np.linalg.norm(without[0]) / bound
        return Clause(float(np.max(moves)), float(self._inflation + rounding))

    def scale(self) -> Clause:
        """The round holds an encoded update within the bound, which `decode` cannot undo."""
        # Without what a memory would add to it.
        state = self._history[-1]._replace(clients=self._history[0].clients)
        updates = self._updates(0)
        half = float(self._algorithm.bound(state) or 0) / 2
        factors = half / jax.vmap(optax.tree.norm)(updates)
        small = jax.tree.map(lambda x: np.einsum("k,k...->k...", factors, x), updates)
        return Clause(float(self._algorithm.round(state, _cohort(small), self._key)[1].clipped), 0)

    def covariance(self, rounds: int) -> Clause:
        """The matrix times the noise of empty rounds is white: over rounds, and over weights."""
        state, empty = self._algorithm.init(self._zeros), _cohort(self._updates(0), False)
        noise = []
        for _ in range(rounds):
            unit = self._private_sum.update_multiplier * float(self._algorithm.bound(state) or 0)
            found, state = self._noisy_sum(state, empty)
            noise.append(found / unit / self._inflation)
        column = correlation_of(self._plan.noise).column(rounds)
        white = np.tril(scipy.linalg.toeplitz(column)) @ noise
        over_rounds = white @ white.T / white.shape[1] - np.eye(rounds)
        power = np.mean(np.abs(np.fft.rfft(white)) ** 2, axis=0)
        over_weights = np.fft.irfft(power, white.shape[1])[1:] / white.shape[1]
        errors = (
            np.abs(over_rounds).max() / np.sqrt(2 / white.shape[1]),
            np.abs(over_weights).max(initial=0) / np.sqrt(2 / white.size),
        )
        return Clause(float(np.max(errors)), _STANDARD_ERRORS)

    def invariance(self) -> Clause:
        """Against one device that takes the clients in reverse, in two waves and other chunks."""
        other = self._build(Mesh(jax.local_devices()[:1], "clients"), clients_per_chunk=3)
        state = other.init(self._zeros)
        for number in range(_ROUNDS):
            backwards = jax.tree.map(np.flipud, _cohort(self._updates(number)))
            waves = [take(backwards, part) for part in (slice(3), slice(3, None))]
            state, _ = other.stream_round(state, waves, self._key)
        ours, theirs = self._history[-1], state
        # The weights are mostly noise, so they are compared in units of one client's part.
        moved = np.linalg.norm(_flat(ours.params) - _flat(theirs.params)) * self._plan.cohort_size
        errors = [moved / self._first_bound]
        for x, y in zip(*map(_leaves, (ours, theirs)), strict=True):
            errors.append(np.linalg.norm(x - y) / (np.linalg.norm(x) or 1))
        return Clause(float(np.max(errors)), _MOST_DISAGREEMENT)

    def resume(self) -> Clause:
        rebuilt = self._build(self._mesh, clients_per_chunk=2)
        state = rebuilt.placed(jax.tree.map(np.array, self._history[_ROUNDS // 2]))
        for number in range(_ROUNDS // 2, _ROUNDS):
            state = self._next(rebuilt, state, number)
        pairs = zip(*map(_leaves, (state, self._history[-1])), strict=True)
        return Clause(float(sum(np.sum(x != y) for x, y in pairs)), 0)

    def memory(self) -> Clause:
        """The first client's update changes, and the last client is absent."""
        state, updates = self._history[-1], self._updates(0)
        present = np.arange(_CLIENTS) < _CLIENTS - 1

        def memories(own: PyTree) -> Any:
            after = self._algorithm.round(state, _cohort(own, present), self._key)[0]
            later = state._replace(clients=after.clients)
            return self._algorithm.round(later, _cohort(updates, present), self._key)[0].clients

        usual, changed = memories(updates), memories(next(_hostile_updates(updates)))
        pairs = [(usual[client], changed[client]) for client in range(1, _CLIENTS)]
        pairs.append((state.clients and state.clients[_CLIENTS - 1], usual[_CLIENTS - 1]))
        return Clause(float(sum(np.any(_flat(x) != _flat(y)) for x, y in pairs)), 0)

    def _next(self, algorithm: FederatedAveraging, state: ServerState, number: int) -> ServerState:
        return algorithm.round(state, _cohort(self._updates(number)), self._key)[0]

    def _build(self, mesh: Mesh | None, **options: Any) -> FederatedAveraging:
        return own_round(self._plan, mesh, aggregator=self._aggregator, **options)(_inner_product)

    def _noisy_sum(self, state: ServerState, cohort: Cohort) -> tuple[np.ndarray, ServerState]:
        """From weights of zero, so that earlier rounds cost it no precision."""
        blank = state._replace(params=jax.tree.map(lambda x: x * 0, state.params))
        after, _ = self._algorithm.round(blank, cohort, self._key)
        return -self._plan.cohort_size * _flat(after.params), after

    def _updates(self, round_number: int) -> PyTree:
        """[clients, ...], from a tenth of the first bound to ten times it."""
        rng = np.random.default_rng(round_number)
        sizes = self._first_bound * np.geomspace(0.11, 10, _CLIENTS)
        sizes /= np.sqrt(optax.tree.size(self._zeros))

        def drawn(leaf: np.ndarray) -> np.ndarray:
            return np.array([rng.normal(0, size, leaf.shape) for size in sizes], "float32")

        return jax.tree.map(drawn, self._zeros)


@dataclasses.dataclass(frozen=True)
class _Undecoded:
    """Lets the noisy mean through to the weights. What was decoded goes into the state instead."""

    inner: Codec

    def init(self, weights: PyTree) -> PyTree:
        return self.inner.init(weights), weights

    def init_client(self, weights: PyTree) -> PyTree:
        return self.inner.init_client(weights)

    def encode(self, update: PyTree, state: PyTree, key: PRNGKeyArray, memory: PyTree) -> PyTree:
        return self.inner.encode(update, state[0], key, memory)

    def decode(self, mean: PyTree, state: PyTree, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        decoded, after = self.inner.decode(mean, state[0], key)
        return mean, (after, decoded)


def _hostile_updates(updates: PyTree) -> Iterator[PyTree]:
    """The same updates but for the first client's: huge in one place, everywhere, or not finite."""
    leaves, structure = jax.tree.flatten(updates)
    for value in (1e3, 1e30, 1e-30, np.inf, np.nan):
        for is_everywhere in (True, False):
            changed = [leaf.copy() for leaf in leaves]
            for leaf in changed if is_everywhere else changed[-1:]:
                leaf.reshape(_CLIENTS, -1)[0, : None if is_everywhere else 1] = value
            yield jax.tree.unflatten(structure, changed)


def _cohort(updates: PyTree, present: np.ndarray | bool = True) -> Cohort:
    batches = jax.tree.map(lambda x: x[:, None], updates)
    mask = np.broadcast_to(present, _CLIENTS)[:, None]
    return Cohort(batches, mask, client_ids=np.arange(_CLIENTS))


def _inner_product(params: PyTree, update: PyTree, key: PRNGKeyArray) -> Array:
    return jnp.asarray(optax.tree.vdot(params, update))


def _leaves(tree: PyTree) -> Sequence[np.ndarray]:
    return [np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)]


def _flat(tree: PyTree) -> np.ndarray:
    return np.concatenate(_leaves(tree))
