"""Takes rounds back to back: the host reads ahead, and looks at a round while the next one runs."""

import dataclasses
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from fl_jax.data.cohorts import Usage
from fl_jax.data.prefetch import Prefetcher
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.round import FederatedAveraging, ServerState
from fl_jax.federated.sharding import shard
from fl_jax.speech.features import FRAMES_PER_SECOND

# (the round's number from 0, counts to fill in) -> its waves
WaveSource = Callable[[int, Usage], Iterable[Cohort]]

_WAVES_AHEAD = 6


@dataclasses.dataclass(frozen=True)
class Finished:
    """The state after `number` rounds, and the last one's lines for the two logs."""

    number: int
    state: ServerState
    metrics: dict[str, Any]
    speed: dict[str, Any]


def take_rounds(
    algorithm: FederatedAveraging,
    state: ServerState,
    source: WaveSource,
    key: PRNGKeyArray,
    last: int,
) -> Generator[Finished, None, None]:
    """Yields each round from `state`'s up to round `last`. Close it to stop early."""
    first, usage, running = int(state.round), Usage(), None

    def stream() -> Iterator[Cohort | Usage]:
        for taken in range(first, last):
            usage = Usage()
            for wave in source(taken, usage):
                yield shard(wave, algorithm.mesh)
            yield usage

    def waves() -> Iterator[Cohort]:
        nonlocal usage
        while isinstance(item := next(items), Cohort):
            yield item
        usage = item

    with Prefetcher(stream(), _WAVES_AHEAD) as items:
        clock = time.perf_counter()
        for number in range(first + 1, last + 2):
            previous, waited = running, items.waited
            if number <= last:
                state, metrics = algorithm.stream_round(state, waves(), key)
                running = (number, state, metrics, usage, items.waited - waited)
            if previous is not None:
                finished = _finish(*previous, since=clock)
                clock = time.perf_counter()
                yield finished


def _finish(
    number: int, state: ServerState, metrics: Any, usage: Usage, waited: float, *, since: float
) -> Finished:
    line = jax.tree.map(lambda x: x.item(), jax.device_get(metrics))._asdict()
    seconds, aux = time.perf_counter() - since, line.pop("aux") or {}
    frames = aux.get("frames", 0)
    left_out = usage.left_out + int(aux.get("unaligned", 0))
    speed = {
        "round": number,
        "seconds": seconds,
        "waiting_seconds": waited,
        "audio_seconds": frames / FRAMES_PER_SECOND,
        "computed_seconds": usage.computed_frames / FRAMES_PER_SECOND,
        "padding_share": 1 - frames / usage.computed_frames if usage.computed_frames else 0.0,
    }
    return Finished(number, state, {"round": number, **line, "left_out": left_out}, speed)
