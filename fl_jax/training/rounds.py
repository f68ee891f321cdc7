"""One round: its cohort's waves, which a thread reads ahead, and its lines for the logs."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from fl_jax.config.parts.feeding import build_cohorts, own_clients
from fl_jax.config.settings import Config
from fl_jax.data.utterances import Utterances
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.data.waves.prefetch import Prefetcher
from fl_jax.execution.placement import Placement
from fl_jax.execution.wave import AnyWave
from fl_jax.federated.guards import Census
from fl_jax.federated.metrics import RoundMetrics
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import ServerState
from fl_jax.models.speech_model import SpeechModel
from fl_jax.privacy.sampling import CohortSampler
from fl_jax.ragged import Groups

_WAVES_AHEAD = 4


class CohortFeed:
    """Each round's clients and their speech, by the round's number from 0.

    Attributes:
      cohorts_for: From a number of devices, what `cohorts` would be on them.
    """

    def __init__(
        self,
        config: Config,
        speech: Utterances,
        clients: Groups,
        model: SpeechModel,
        algorithm: FederatedAveraging,
        sampler: CohortSampler,
        seed: int,
        rounds: int,
    ) -> None:
        self.algorithm, self._sampler = algorithm, sampler
        self.cohorts_for = functools.partial(
            build_cohorts, config, speech, clients, model, algorithm, seed, rounds=rounds
        )
        self.cohorts = self.cohorts_for()
        self._mean_weight = self.cohorts.batcher.weights.mean()

    def clients(self, number: int, *, of_all_processes: bool = False) -> np.ndarray:
        """This process's share of a cohort, largest first."""
        share = (1, 0) if of_all_processes else (jax.process_count(), jax.process_index())
        return own_clients(self._sampler.draw(number), self.cohorts.batcher, *share)

    def waves(self, number: int, counts: WaveCounts, draw: int = 0) -> Iterator[AnyWave]:
        """Each `draw` gives the same clients other minibatches."""
        return self.cohorts.waves(self.clients(number), number + (draw << 31), counts)

    def census(self, number: int) -> Census:
        is_counted = self.algorithm.private_sum.fewest
        reporting = np.int32(len(self._sampler.draw(number))) if is_counted else None
        return Census(reporting, self._mean_weight)


@dataclasses.dataclass(frozen=True)
class TakenRound:
    """The state after `number` rounds, and the last one's lines for the logs."""

    number: int
    state: ServerState
    metrics: dict[str, Any]
    speed: dict[str, Any]
    layers: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)


class Rounds(contextlib.ExitStack):
    """Takes the rounds with these `numbers`, in order. Leaving it ends its thread."""

    def __init__(self, feed: CohortFeed, state: ServerState, numbers: Iterable[int]) -> None:
        super().__init__()
        self._feed, self._numbers = feed, numbers
        self._bytes_per_client = feed.algorithm.bytes_per_client(state)

    def take(self, state: ServerState, key: PRNGKeyArray) -> TakenRound:
        """It takes the memory of `state`, so copy a state that has to last."""
        feed, algorithm, items = self._feed, self._feed.algorithm, self._items
        before, counts, adapted = int(state.round), WaveCounts(), state.privacy.bound
        bound = {} if adapted is None else {"bound": float(adapted)}

        def waves() -> Iterator[AnyWave | Census]:
            nonlocal counts
            yield feed.census(before)
            while not isinstance(item := next(items), WaveCounts):
                yield item
            counts = item

        start, waited = time.perf_counter(), items.waited
        state, metrics = jax.block_until_ready(
            algorithm.stream_round(state, waves(), key, donate=True)
        )
        speed = {"seconds": time.perf_counter() - start, "waiting_seconds": items.waited - waited}
        total = of_all_processes(counts, algorithm.placement)
        taken = _finish(before + 1, state, metrics, total, speed, feed)
        # As a whole number, which the round's float32 cannot hold.
        sent = {"bytes_sent": taken.metrics["clients"] * self._bytes_per_client}
        return dataclasses.replace(taken, metrics=taken.metrics | sent | bound)

    @functools.cached_property
    def _items(self) -> Prefetcher[AnyWave | WaveCounts]:
        return self.enter_context(Prefetcher(self._stream(), _WAVES_AHEAD))

    def _stream(self) -> Iterator[AnyWave | WaveCounts]:
        """Each round's waves on this process's devices, and then their counts."""
        for number in self._numbers:
            counts, own = WaveCounts(), self._feed.algorithm.placement.local
            yield from map(own.shard, self._feed.waves(number, counts))
            yield counts


def of_all_processes(own: WaveCounts, placement: Placement) -> WaveCounts:
    each = placement.gather(dataclasses.asdict(own))
    total = WaveCounts(**{name: sum(counts[name] for counts in each) for name in each[0]})
    return dataclasses.replace(total, time=max(counts["time"] for counts in each))


def _finish(
    number: int,
    state: ServerState,
    metrics: RoundMetrics,
    counts: WaveCounts,
    speed: dict[str, float],
    feed: CohortFeed,
) -> TakenRound:
    line = jax.tree.map(lambda x: x.item(), jax.device_get(metrics))._asdict()
    aux = line.pop("aux")
    line["left_out"] = counts.left_out + int(aux["unaligned"])
    rate = feed.cohorts.ladder.model.front_end.frames_per_second
    usage = counts.usage(feed.algorithm.placement.replicas, rate)
    usage = usage._replace(audio_seconds=aux["frames"] / rate)
    speed |= usage._asdict() | {"padding_share": usage.shares()["padding_share"] or 0}
    return TakenRound(number, state, {"round": number, **line}, {"round": number, **speed})
