"""The rounds that a plan has served, and mechanisms that are no more private than all of them.

Trainings from one plan may share their cohorts. A draw that m rounds have used shows its clients m
times over, which is one sampled Gaussian with 1/m of the variance.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax

from fl_jax.accounting.mechanism import Mechanism, PrivacyParameters


class Draw(NamedTuple):
    """The cohort with that `number`, from the sampler with that `identity` if it is known."""

    identity: int | None
    number: int


@dataclasses.dataclass
class ServedRounds:
    """The host notes each round when it runs, since one trace may stand for any number of them.

    Attributes:
      rounds: Each one's count in its training, and its cohort.
      drawn: What the plan's samplers have drawn. A `Cohort` that a user built is one of those.
      beginnings: The counts at which a training first got noise.
      given_noise: Under a secret that the user passed, what told each round's noise from others.
    """

    rounds: list[tuple[int, Draw]] = dataclasses.field(default_factory=list)
    drawn: set[Draw] = dataclasses.field(default_factory=set)
    beginnings: set[int] = dataclasses.field(default_factory=set)
    given_noise: list[str] = dataclasses.field(default_factory=list)
    was_traced: bool = False
    was_differentiated: bool = False

    def wait(self) -> None:
        """For a user's jitted program, which JAX may still be running."""
        for array in jax.live_arrays() if self.was_traced else ():
            with contextlib.suppress(RuntimeError):  # Its program failed, or it was donated.
                array.block_until_ready()

    @property
    def span(self) -> range:
        """The counts of the private rounds behind these, whichever plan served them."""
        counts = [count for count, _ in self.rounds]
        first = min(counts, default=0)
        return range(first if first in self.beginnings else 0, max(counts, default=-1) + 1)

    @property
    def from_before(self) -> set[int]:
        """Those that another plan served, as before a training was resumed."""
        return set(self.span).difference(count for count, _ in self.rounds)

    def undrawn(self, parameters: PrivacyParameters) -> int:
        """How many rounds had a cohort that no sampler is known to have drawn."""
        if parameters.cohort_size == parameters.population:
            return 0
        numbers = {draw.number for draw in self.drawn}
        return sum(x.identity is None and x.number not in numbers for _, x in self.rounds)

    def mechanisms(self, parameters: PrivacyParameters) -> list[Mechanism]:
        """Raises a ValueError where no ε is known."""
        if len(set(self.given_noise)) < len(self.given_noise):
            raise ValueError(
                "this plan was given a `secret`, and has served the same noise twice, which "
                "cancels between two models. Leave `secret` out, or publish only one training"
            )

        def shown(times: int, rounds: int) -> Mechanism:
            z = parameters.noise_multiplier / math.sqrt(times)
            return dataclasses.replace(parameters, noise_multiplier=z).mechanism(rounds)

        by_count = collections.Counter([*(count for count, _ in self.rounds), *self.from_before])
        is_correlated, undrawn = parameters.correlation.buffers, self.undrawn(parameters)
        if undrawn and is_correlated:
            raise ValueError(
                f"{undrawn:,} rounds had a cohort that this plan's sampler never drew, and "
                "correlated noise has no ε without its separation. Draw with plan.sampler()"
            )
        if parameters.correlation.decays:
            return [shown(max(by_count.values()), len(self.span))]
        is_sampled = parameters.sampling != "separated" and not _takes_everybody(parameters)
        uses = self._uses_of_draws() if is_sampled else by_count.items()
        worst = _of_the_worst_group(uses, parameters.separation)
        if is_correlated and is_sampled:  # A turn goes on showing in every branch of a training.
            worst = [max(*worst, *by_count.values())] * len(worst)
        turns = collections.Counter(worst)
        found = [shown(times, count * parameters.separation) for times, count in turns.items()]
        if not undrawn:
            return found
        in_full = dataclasses.replace(parameters, cohort_size=parameters.population, separation=1)
        return [in_full.mechanism(undrawn), *found]

    def _uses_of_draws(self) -> list[tuple[int, int]]:
        """Each draw's number, and how many rounds it has served at most."""
        by_number = collections.defaultdict[int, collections.Counter](collections.Counter)
        for _, draw in self.rounds:
            by_number[draw.number][draw.identity] += 1
        samplers = collections.Counter(draw.number for draw in self.drawn)
        found = [(number, 1) for number in self.from_before]
        for number, uses in by_number.items():
            if None not in uses or not samplers[number]:
                found += [(number, times) for known, times in uses.items() if known is not None]
                continue
            # However these rounds fell to the draws, the kth most used has had at most a kth.
            draws = min(uses.total(), samplers[number] + len(uses) - 1)
            found += [(number, uses.total() // k) for k in range(1, draws + 1)]
        return found


def _takes_everybody(parameters: PrivacyParameters) -> bool:
    """Of the group whose turn it is."""
    return parameters.cohort_size * parameters.separation == parameters.population


def _of_the_worst_group(uses: Iterable[tuple[int, int]], groups: int) -> list[int]:
    """Uses of draws that are at least those of any one group of clients, from the most down."""
    by_group = collections.defaultdict(list)
    for number, times in uses:
        by_group[number % groups].append(times)
    ranked = (sorted(own, reverse=True) for own in by_group.values())
    return list(map(max, itertools.zip_longest(*ranked, fillvalue=0)))
