"""Takes rounds one after another, while a thread reads ahead and moves waves to the devices."""

import dataclasses
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from fl_jax.data.cohorts import Usage
from fl_jax.data.prefetch import Prefetcher
from fl_jax.federated import processes as hosts
from fl_jax.federated.aggregation import idle_steps
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.metrics import RoundMetrics
from fl_jax.federated.placement import own_part, shard
from fl_jax.federated.round import FederatedAveraging, ServerState
from fl_jax.speech.features import FRAMES_PER_SECOND

# (the round's number from 0, counts to fill in) -> this process's waves
WaveSource = Callable[[int, Usage], Iterable[Cohort]]

_WAVES_AHEAD = 8


@dataclasses.dataclass(frozen=True)
class Finished:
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
    key: PRNGKeyArray,
    last: int,
) -> Generator[Finished, None, None]:
    """Yields each round from `state`'s up to round `last`. Close it to stop early."""
    first, usage, mesh = int(state.round), Usage(), own_part(algorithm.mesh)

    weights, widths = jax.eval_shape(lambda: state.params), {}

    def idle_frames(wave: Cohort) -> int:
        if (shape := wave.batches.features.shape) not in widths:
            share = jax.tree.map(lambda x: x[: len(x) // mesh.size], wave)
            widths[shape] = algorithm.aggregation.chunk_width(weights, share, key)
        return idle_steps(wave.step_mask, mesh.size, widths[shape]) * math.prod(shape[2:4])

    def stream() -> Iterator[Cohort | Usage]:
        for taken in range(first, last):
            usage = Usage()
            for wave in source(taken, usage):
                usage.computed_frames += idle_frames(wave)
                yield shard(wave, mesh)
            yield usage

    def waves() -> Iterator[Cohort]:
        nonlocal usage
        while isinstance(item := next(items), Cohort):
            yield item
        usage = item

    with Prefetcher(stream(), _WAVES_AHEAD) as items:
        for number in range(first + 1, last + 1):
            start, waited = time.perf_counter(), items.waited
            state, metrics = jax.block_until_ready(algorithm.stream_round(state, waves(), key))
            speed = {
                "seconds": time.perf_counter() - start,
                "waiting_seconds": items.waited - waited,
            }
            yield _finish(number, state, metrics, usage, speed)


def _finish(
    number: int, state: ServerState, metrics: RoundMetrics, usage: Usage, speed: dict[str, float]
) -> Finished:
    line = jax.tree.map(lambda x: x.item(), jax.device_get(metrics))._asdict()
    aux = line.pop("aux")
    if line["non_finite"] and not line["steps"]:
        line["loss"] = math.nan
    usage = Usage(*map(sum, zip(*hosts.gather(dataclasses.astuple(usage)), strict=True)))
    line["left_out"] = usage.left_out + int(aux["unaligned"])
    speed |= {
        "audio_seconds": aux["frames"] / FRAMES_PER_SECOND,
        "computed_seconds": usage.computed_frames / FRAMES_PER_SECOND,
        "padding_share": 1 - aux["frames"] / usage.computed_frames if usage.computed_frames else 0,
    }
    return Finished(number, state, {"round": number, **line}, {"round": number, **speed})
