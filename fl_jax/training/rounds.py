"""One round: its cohort's waves, which a thread reads ahead, and its lines for the logs."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from fl_jax.config.parts.feeding import own_clients
from fl_jax.data.waves.cohorts import SpeechCohorts, WaveCounts
from fl_jax.data.waves.prefetch import Prefetcher
from fl_jax.data.waves.usage import Usage
from fl_jax.execution.assemble import on_devices
from fl_jax.execution.placement import Placement
from fl_jax.execution.wave import AnyWave
from fl_jax.federated.guards import Census
from fl_jax.federated.metrics import RoundMetrics
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import ServerState
from fl_jax.privacy.sampling import CohortSampler
from fl_jax.speech.features.front_end import FrontEnd

# (the round's number from 0, counts to fill in) -> this process's waves
WaveSource = Callable[[int, WaveCounts], Iterable[AnyWave]]

_WAVES_AHEAD = 4


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CohortFeed:
    """Each round's clients and their speech, by the round's number from 0.

    Attributes:
      is_counted: The sum must be told how many clients report.
      cohorts_for: From a number of devices, what `cohorts` would be on them.
    """

    sampler: CohortSampler
    is_counted: bool
    cohorts: SpeechCohorts
    cohorts_for: Callable[[int | None], SpeechCohorts]

    def clients(self, number: int, *, of_all_processes: bool = False) -> np.ndarray:
        """This process's share of a cohort, largest first."""
        share = (1, 0) if of_all_processes else (jax.process_count(), jax.process_index())
        return own_clients(self.sampler.draw(number), self.cohorts.batcher, *share)

    def waves(self, number: int, counts: WaveCounts, draw: int = 0) -> Iterator[AnyWave]:
        """Each `draw` gives the same clients other minibatches."""
        return self.cohorts.waves(self.clients(number), number + (draw << 31), counts)

    def census(self, number: int) -> Census:
        reporting = np.int32(len(self.sampler.draw(number))) if self.is_counted else None
        return Census(reporting, self._mean_weight)

    @functools.cached_property
    def _mean_weight(self) -> float:
        return self.cohorts.batcher.weights.mean()


@dataclasses.dataclass(frozen=True)
class TakenRound:
    """The state after `number` rounds, and the last one's lines for the logs."""

    number: int
    state: ServerState
    metrics: dict[str, Any]
    speed: dict[str, Any]
    layers: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)


class Rounds(contextlib.ExitStack):
    """Takes the rounds from `state`'s up to round `last`, in order. Leaving it ends its thread."""

    def __init__(
        self,
        algorithm: FederatedAveraging,
        state: ServerState,
        source: WaveSource,
        last: int,
        front_end: FrontEnd,
        census: Callable[[int], Census] = lambda _: Census(),
    ) -> None:
        super().__init__()
        self._algorithm, self._front_end, self._census = algorithm, front_end, census
        self._bytes_per_client = algorithm.bytes_per_client(state)
        self._stream = _stream(source, range(int(state.round), last), algorithm.placement.local)

    def take(self, state: ServerState, key: PRNGKeyArray) -> TakenRound:
        """It takes the memory of `state`, so copy a state that has to last."""
        algorithm, placement, items = self._algorithm, self._algorithm.placement, self._items
        before, counts, adapted = int(state.round), WaveCounts(), state.privacy.bound
        bound = {} if adapted is None else {"bound": float(adapted)}

        def waves() -> Iterator[AnyWave | Census]:
            nonlocal counts
            yield self._census(before)
            while not isinstance(item := next(items), WaveCounts):
                yield item
            counts = item

        start, waited = time.perf_counter(), items.waited
        state, metrics = jax.block_until_ready(
            algorithm.stream_round(state, waves(), key, donate=True)
        )
        speed = {"seconds": time.perf_counter() - start, "waiting_seconds": items.waited - waited}
        total = of_all_processes(counts, placement)
        speed |= {"device_work": total.work, "device_time": placement.size * total.time}
        taken = _finish(before + 1, state, metrics, total, speed, self._front_end)
        # As a whole number, which the round's float32 cannot hold.
        sent = {"bytes_sent": taken.metrics["clients"] * self._bytes_per_client}
        return dataclasses.replace(taken, metrics=taken.metrics | sent | bound)

    @functools.cached_property
    def _items(self) -> Prefetcher[AnyWave | WaveCounts]:
        return self.enter_context(Prefetcher(self._stream, _WAVES_AHEAD))


def _stream(source: WaveSource, numbers: range, own: Placement) -> Iterator[AnyWave | WaveCounts]:
    """Each round's waves on this process's devices, and then their counts."""
    for number in numbers:
        counts = WaveCounts()
        yield from (on_devices(wave, own) for wave in source(number, counts))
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
    front_end: FrontEnd,
) -> TakenRound:
    line = jax.tree.map(lambda x: x.item(), jax.device_get(metrics))._asdict()
    aux = line.pop("aux")
    line["left_out"] = counts.left_out + int(aux["unaligned"])
    computed = counts.computed_frames
    speed |= {
        "audio_seconds": aux["frames"] / front_end.frames_per_second,
        "computed_seconds": computed / front_end.frames_per_second,
        "operations": counts.operations,
        "useful_operations": counts.useful_operations,
    }
    speed["padding_share"] = Usage.summed([speed]).shares()["padding_share"] or 0
    return TakenRound(number, state, {"round": number, **line}, {"round": number, **speed})
