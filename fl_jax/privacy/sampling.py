"""Who takes part in a round, and the guarantee that follows from choosing them that way."""

import dataclasses
import functools
import logging
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fl_jax.checks import require_cohort, require_count, require_fraction
from fl_jax.privacy.accounting.mechanism import Mechanism, require_schedule, warn_of_large_delta
from fl_jax.privacy.noise import Noise, correlation_of, require_accountable
from fl_jax.privacy.secrecy import SECRET_BYTES, derive, new_secret, require_secret
from fl_jax.privacy.seeds import Purpose, generator

if TYPE_CHECKING:
    from fl_jax.privacy.accounting.accountant import Guarantee

log = logging.getLogger(__name__)

_MOST_DRAWN_ROUNDS, _MOST_DRAWN_CLIENTS = 20_000, 10**7
_LEAST_UNGUESSABLE_SEED = 2**64


class SamplerDesign(NamedTuple):
    """All that ε needs to know of a sampler. It has no secret, so JAX may keep it."""

    kind: type
    population: int
    cohort_size: int
    sampling: str
    groups: int
    drop_out: float
    is_secret: bool

    def __str__(self) -> str:
        return (
            f"{self.kind.__name__}({self.population}, {self.cohort_size}, sampling="
            f"{self.sampling!r}, separation={self.groups}, drop_out={self.drop_out})"
        )


@dataclasses.dataclass(frozen=True)
class CohortSampler:
    """Draws each round's clients from 0 … population − 1.

    Attributes:
      population: K.
      cohort_size: S.
      sampling: With "poisson", each client joins independently, and S do on average. With "fixed",
        exactly S do, which gives a far larger ε for the same noise. With "separated", S do too, and
        ε rests on `separation` alone.
      seed: Makes the draws repeatable. By default they come from the system's entropy.
      separation: b. The clients form b groups, and round t draws from group t mod b. The groups do
        not follow the seed. The default is 1, or for "separated" the most that there can be.
      drop_out: The chance that a client who was drawn fails to report. It does not lower ε.
      secret: 32 bytes that decide the draws together with `seed`. A plan's sampler has its own.

    Examples:
      >>> len(CohortSampler(1000, 10, sampling="fixed").draw(round_number=0))
      10
    """

    population: int
    cohort_size: int
    _: dataclasses.KW_ONLY
    sampling: str = "poisson"
    seed: int | None = None
    separation: int | None = None
    drop_out: float = 0.0
    secret: bytes | None = dataclasses.field(default=None, repr=False)
    # Where a plan's sampler notes its draws.
    _drawn: dict[int, set[int]] | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_cohort(self.population, self.cohort_size)
        object.__setattr__(self, "separation", self.groups)
        require_schedule(self.population, self.cohort_size, self.sampling, self.groups)
        require_fraction("drop_out", self.drop_out)
        if self.seed is not None:
            require_count("seed", self.seed, least=0)
        if self.secret is not None:
            require_secret(self.secret)
        elif self.seed is None:
            object.__setattr__(self, "secret", new_secret())

    @property
    def is_secret(self) -> bool:
        """Whether nobody could guess the draws."""
        return self.secret is not None or (self.seed or 0) >= _LEAST_UNGUESSABLE_SEED

    @functools.cached_property
    def design(self) -> SamplerDesign:
        sizes = (self.population, self.cohort_size)
        return SamplerDesign(
            type(self), *sizes, self.sampling, self.groups, self.drop_out, self.is_secret
        )

    @functools.cached_property
    def identity(self) -> int:
        """32 bits that samplers have in common if they have their draws in common."""
        secret = self.secret or bytes(SECRET_BYTES)
        return int.from_bytes(derive(secret, "identity", int(self.seed or 0))[:4])

    def generator(self, purpose: Purpose, *indices: int) -> np.random.Generator:
        """Random numbers that are as secret as the draws."""
        seed = int(self.seed or 0)
        if self.secret is None:
            return generator(seed, purpose, *indices)
        entropy = np.frombuffer(derive(self.secret, purpose.name, seed, *indices), np.uint8)
        return np.random.default_rng(entropy.astype(np.uint32))

    @property
    def groups(self) -> int:
        """`separation`, or its default."""
        if self.separation is not None:
            return self.separation
        return self.population // self.cohort_size if self.sampling == "separated" else 1

    def draw(self, round_number: int) -> np.ndarray:
        """The sorted ids of the clients who report in a round. Give each round its own number."""
        number = int(round_number)
        if self._drawn is not None:
            self._drawn.setdefault(number, set()).add(self.identity)
        rng, size = self.generator(Purpose.SAMPLING, number), self.cohort_size
        group = None if self.groups == 1 else self.eligible(number)
        candidates = self.population if group is None else len(group)
        if self.sampling == "poisson":
            # A uniform subset of binomial size is a coin flip for each, at a cost that follows S.
            size = rng.binomial(candidates, self.groups * self.cohort_size / self.population)
        chosen = rng.choice(candidates, size, replace=False)
        cohort = np.sort(chosen if group is None else group[chosen])
        if not self.drop_out:
            return cohort
        return cohort[self.generator(Purpose.DROP_OUT, number).random(size) >= self.drop_out]

    def eligible(self, round_number: int) -> np.ndarray:
        """The clients whom that round may draw. This is no secret."""
        return _public_order(self.population)[round_number % self.groups :: self.groups]

    def guarantee(
        self, noise: Noise, *, rounds: int, delta: float, accountant: str = "pld"
    ) -> "Guarantee":
        """The (ε, δ) of `rounds` rounds with this sampler's cohorts and that noise.

        Sampling lowers ε only while the cohorts are secret. With a seed that can be guessed, and
        no `secret`, this is the ε of the client who takes part most often.
        """
        from fl_jax.privacy.accounting.accountant import GUARANTEED, account  # SciPy is slow.

        require_accountable(noise)
        setting = (self.population, self.cohort_size, noise.multiplier, rounds, self.sampling)
        mechanism = Mechanism(*setting, self.separation or 1, correlation_of(noise))
        if type(self) is not CohortSampler:
            raise ValueError(f"{type(self).__name__} may draw other cohorts, so its ε is unknown")
        found = account([mechanism], delta, accountant)
        warn_of_large_delta(delta, self.population)
        if self.is_secret or self.sampling == "separated":
            return found
        log.warning("Cohorts from seed %s are known, which raises ε. Leave `seed` out.", self.seed)
        # Each turn is one Gaussian, also under banded noise, whose columns have unit norm.
        turns = Mechanism(1, 1, noise.multiplier, self._most_turns(rounds), self.sampling)
        if mechanism.correlation.bits:
            turns = dataclasses.replace(turns, correlation=mechanism.correlation)
        known = account([turns], delta, accountant)
        figures = {name: getattr(known, name) for name in GUARANTEED}
        return dataclasses.replace(found, **figures)

    def _most_turns(self, rounds: int) -> int:
        """Of any client in rounds 0 to `rounds`, since users count them from 0 or from 1."""
        most = math.ceil(rounds / self.groups)
        if rounds > _MOST_DRAWN_ROUNDS or rounds * self.cohort_size > _MOST_DRAWN_CLIENTS:
            return most
        drawn = np.concatenate([self.draw(number) for number in range(rounds + 1)])
        return min(int(np.unique(drawn, return_counts=True)[1].max(initial=1)), most)


@functools.lru_cache(maxsize=2)
def _public_order(population: int) -> np.ndarray:
    """A training that goes on with another seed, or a new NumPy, has to keep its separation. So
    this has a fixed seed, and the generator whose stream NumPy has frozen.
    """
    order = np.random.RandomState(0).permutation(population)
    order.flags.writeable = False
    return order
