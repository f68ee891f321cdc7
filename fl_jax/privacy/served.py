"""The rounds that a plan has served, and mechanisms that are no more private than all of them.

Trainings from one plan may share their cohorts. A draw that m rounds have used shows its clients m
times over, which is one sampled Gaussian with 1/m of the variance. docs/memory.md has the proof.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import jax

from fl_jax.privacy.accounting.mechanism import Mechanism, PrivacyParameters

_IS_MARK = 0x6D61726B
# In place of a mechanism: rounds that had several, and rounds that left no mark.
_MIXED, _UNKNOWN = 0, 1


class Draw(NamedTuple):
    """The cohort with that `number`, from the sampler with that `identity` if it is known."""

    identity: int | None
    number: int


class Mark(NamedTuple):
    """The words of a state's `first_weights`. A field of its own would not fit saved states.

    Attributes:
      digest: Of the first weights. Until a round marks the state, the other words continue it.
      mechanism: Stands for the noise and the sampling, if all its rounds had the same.
      receipt: Tells the round that left this state from every other.
    """

    digest: int
    kind: int = _IS_MARK
    mechanism: int = _MIXED
    receipt: int = 0


def without_mechanism(mark: jax.Array) -> jax.Array:
    """After a round without noise, no one mechanism covers the state's rounds."""
    return jax.numpy.asarray(mark).at[Mark._fields.index("mechanism")].set(_MIXED)


@dataclasses.dataclass
class ServedRounds:
    """The host notes each round when it runs, since one trace may stand for any number of them.

    Attributes:
      rounds: Each one's count in its training, and its cohort if a sampler drew that.
      drawn: For each number, which of the plan's samplers have drawn it.
      counted: The count and the receipt of each state whose rounds are all counted.
      taken_over: For each other state that a round began from, its count and its mechanism.
      skipped_numbers: Such a state's cohorts may have had any numbers, since it skipped some.
      given_noise: Under a secret that the user passed, what told each round's noise from others.
    """

    rounds: list[tuple[int, Draw | None]] = dataclasses.field(default_factory=list)
    drawn: dict[int, set[int]] = dataclasses.field(default_factory=dict)
    counted: set[tuple[int, int | None]] = dataclasses.field(default_factory=set)
    taken_over: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    given_noise: set[str] = dataclasses.field(default_factory=set)
    mechanism: int = _MIXED
    needs_draws: bool = True
    skipped_numbers: bool = False
    repeated_noise: bool = False
    was_traced: bool = False
    was_differentiated: bool = False

    def belong_to(self, parameters: PrivacyParameters) -> None:
        """ε does not depend on the bound, so a later phase may have another."""
        sizes = (parameters.population, parameters.cohort_size, parameters.separation)
        plain = (*map(float, (*sizes, parameters.noise_multiplier)), parameters.sampling)
        described = repr((plain, parameters.correlation.record_v1, parameters.correlation.bits))
        self.mechanism = max(zlib.crc32(described.encode()), _UNKNOWN + 1)
        self.needs_draws = parameters.cohort_size < parameters.population

    def note(
        self,
        count: int,
        draw: Draw,
        before: Mark | None,
        receipt: int,
        given_noise: str | None,
        is_in_step: bool,
    ) -> int:
        """Counts a round, and any unseen ones behind it. Returns the next mark's `mechanism`.

        `is_in_step` says that the state's cohorts are known to have had its rounds' numbers.
        """
        mark = before if before and before.kind == _IS_MARK else None
        # A state without `first_weights` can get no mark, and is known by its count alone.
        is_counted = (count, before and before.receipt) in self.counted
        behind = (
            mark.mechanism if mark else _UNKNOWN if count and not is_counted else self.mechanism
        )
        if not is_counted and (count or mark):
            self.taken_over.append((count, behind))
            self.skipped_numbers |= self.needs_draws and count > 0 and not is_in_step
            self.counted |= {(count, mark.receipt)} if mark else set()
        self.counted.add((count + 1, before and receipt))
        is_drawn = not self.needs_draws or draw.identity is not None or draw.number in self.drawn
        if given_noise in self.given_noise:
            self.repeated_noise = True
        else:
            self.rounds.append((count, draw if is_drawn else None))
            self.given_noise |= {given_noise} if given_noise else set()
        if not is_drawn or behind not in (self.mechanism, _UNKNOWN):
            return _MIXED
        return behind

    def wait(self) -> None:
        """For a user's jitted program, which JAX may still be running."""
        for array in jax.live_arrays() if self.was_traced else ():
            with contextlib.suppress(RuntimeError):  # Its program failed, or it was donated.
                array.block_until_ready()

    @property
    def span(self) -> int:
        """From the first private round to the last, whichever plans served them."""
        counts = [count for count, _ in self.rounds]
        return max(counts, default=-1) + 1 - (0 if self.taken_over else min(counts, default=0))

    @property
    def took_over_unmarked(self) -> bool:
        return any(mechanism == _UNKNOWN for _, mechanism in self.taken_over)

    @property
    def undrawn(self) -> int:
        """How many rounds had a cohort that no sampler is known to have drawn."""
        return sum(draw is None for _, draw in self.rounds)

    def mechanisms(self, parameters: PrivacyParameters) -> list[Mechanism]:
        """Raises a ValueError where no ε is known."""
        if any(x not in (self.mechanism, _UNKNOWN) for _, x in self.taken_over):
            raise ValueError(
                "this plan went on with a training that had had other noise or other sampling, "
                "and no plan's ε covers both. For this plan's own part, give its `rounds`. To "
                "look further ahead, ask `dataclasses.replace(plan)`"
            )

        def shown(times: int, rounds: int) -> Mechanism:
            return parameters.mechanism(rounds, parameters.noise_multiplier / math.sqrt(times))

        unseen = collections.Counter(x for count, _ in self.taken_over for x in range(count))
        by_count = unseen + collections.Counter(count for count, _ in self.rounds)
        if self.skipped_numbers and max(by_count.values()) > 1:
            raise ValueError(
                "this plan went on from rounds whose cohorts were not numbered by the round, so it "
                "cannot tell how often they drew a client. Draw each with `state.round`"
            )
        is_correlated, in_full = parameters.correlation.buffers, self.undrawn
        if in_full and is_correlated:
            raise ValueError(
                f"{in_full:,} rounds had a cohort that this plan's sampler never drew, and "
                "correlated noise has no ε without its separation. Draw with plan.sampler()"
            )
        if parameters.correlation.decays:
            return [shown(max(by_count.values()), self.span)]
        takes_whole_groups = parameters.cohort_size * parameters.separation == parameters.population
        is_sampled = parameters.sampling != "separated" and not takes_whole_groups
        uses = self._uses_of_draws(unseen) if is_sampled else by_count.items()
        worst = _of_the_worst_group(uses, parameters.separation)
        if is_correlated and is_sampled:  # A turn goes on showing in every branch of a training.
            worst = [max(*worst, *by_count.values())] * len(worst)
        if parameters.correlation.bits or parameters.sampling == "fixed":  # These have no proof.
            in_full += sum(times for times in worst if times > 1)
            worst = [times for times in worst if times == 1]
        turns = collections.Counter(worst)
        found = [shown(times, count * parameters.separation) for times, count in turns.items()]
        if not in_full:
            return found
        everybody = dataclasses.replace(parameters, cohort_size=parameters.population, separation=1)
        return [everybody.mechanism(in_full), *found]

    def _uses_of_draws(self, unseen: collections.Counter[int]) -> list[tuple[int, int]]:
        """Each draw's number, and how many rounds it has served at most.

        An unseen round may have had any draw of its number, also one that this plan has served.
        """
        by_number = collections.defaultdict[int, collections.Counter](collections.Counter)
        for draw in filter(None, (draw for _, draw in self.rounds)):
            by_number[draw.number][draw.identity] += 1
        found = []
        for number in by_number.keys() | unseen.keys():
            uses = by_number[number]
            if None not in uses and not unseen[number]:
                found += [(number, times) for times in uses.values()]
                continue
            # However these rounds fell to the draws, the kth most used has had at most a kth.
            total = uses.total() + unseen[number]
            draws = sum(len(self.drawn[number]) if x is None else 1 for x in uses) + unseen[number]
            found += [(number, total // k) for k in range(1, min(total, draws) + 1)]
        return found


def _of_the_worst_group(uses: Iterable[tuple[int, int]], groups: int) -> list[int]:
    """Uses of draws that are at least those of any one group of clients, from the most down."""
    by_group = collections.defaultdict(list)
    for number, times in uses:
        by_group[number % groups].append(times)
    ranked = (sorted(own, reverse=True) for own in by_group.values())
    return list(map(max, itertools.zip_longest(*ranked, fillvalue=0)))
