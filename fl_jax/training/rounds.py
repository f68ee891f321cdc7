"""Takes rounds one after another, while a thread reads ahead and moves waves to the devices."""

import dataclasses
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.data.waves.prefetch import Prefetcher
from fl_jax.execution.assemble import on_devices
from fl_jax.execution.placement import Placement
from fl_jax.execution.wave import AnyWave
from fl_jax.federated.guards import Census
from fl_jax.federated.metrics import RoundMetrics
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import ServerState
from fl_jax.speech.features.front_end import FrontEnd

# (the round's number from 0, counts to fill in) -> this process's waves
WaveSource = Callable[[int, WaveCounts], Iterable[AnyWave]]

_WAVES_AHEAD = 4


@dataclasses.dataclass(frozen=True)
class TakenRound:
    """The state after `number` rounds, and the last one's lines for the logs."""

    number: int
    state: ServerState
    metrics: dict[str, Any]
    speed: dict[str, Any]
    layers: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)


def take_rounds(
    algorithm: FederatedAveraging,
    state: ServerState,
    source: WaveSource,
    key_for: Callable[[ServerState], PRNGKeyArray],
    last: int,
    front_end: FrontEnd,
    census: Callable[[int], Census] = lambda _: Census(),
) -> Generator[TakenRound, None, None]:
    """Yields each round from `state`'s up to round `last`. Close it to stop early.

    Each round takes the memory of the state before it, so copy a state that has to last.
    """
    first, counts = int(state.round), WaveCounts()
    placement, local = algorithm.placement, algorithm.placement.local
    bytes_per_client = algorithm.bytes_per_client(state)

    def stream() -> Iterator[AnyWave | WaveCounts]:
        for taken in range(first, last):
            counts = WaveCounts()
            yield from (on_devices(wave, local) for wave in source(taken, counts))
            yield counts

    def waves(taken: int) -> Iterator[AnyWave | Census]:
        nonlocal counts
        yield census(taken)
        while not isinstance(item := next(items), WaveCounts):
            yield item
        counts = item

    with Prefetcher(stream(), _WAVES_AHEAD) as items:
        for number in range(first + 1, last + 1):
            adapted = state.privacy.bound
            bound = {} if adapted is None else {"bound": float(adapted)}
            start, waited = time.perf_counter(), items.waited
            state, metrics = jax.block_until_ready(
                algorithm.stream_round(state, waves(number - 1), key_for(state), donate=True)
            )
            speed = {
                "seconds": time.perf_counter() - start,
                "waiting_seconds": items.waited - waited,
            }
            total = of_all_processes(counts, placement)
            speed |= {"device_work": total.work, "device_time": placement.size * total.time}
            taken = _finish(number, state, metrics, total, speed, front_end)
            # As a whole number, which the round's float32 cannot hold.
            sent = {"bytes_sent": taken.metrics["clients"] * bytes_per_client}
            yield dataclasses.replace(taken, metrics=taken.metrics | sent | bound)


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
        "padding_share": 1 - aux["frames"] / computed if computed else 0,
        "operations": counts.operations,
        "useful_operations": counts.useful_operations,
    }
    return TakenRound(number, state, {"round": number, **line}, {"round": number, **speed})
