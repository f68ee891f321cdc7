"""How a run's clients get onto its devices."""

import functools
import math

import jax
import numpy as np

from fl_jax.config.settings import Client, Config
from fl_jax.data.utterances import Utterances
from fl_jax.data.waves.batcher import Batcher
from fl_jax.data.waves.cohorts import SpeechCohorts
from fl_jax.data.waves.jobs import Chunking
from fl_jax.data.waves.shapes import ShapeLadder
from fl_jax.execution.placement import CPU_CACHE_BYTES, IN_A_HOST, Placement
from fl_jax.execution.timetable import deal
from fl_jax.federated.client import Broadcast
from fl_jax.federated.cohorts.schedule import LocalSchedule
from fl_jax.federated.round import FederatedAveraging
from fl_jax.models.speech_model import SpeechModel
from fl_jax.models.wrappers import WithDeviceFeatures
from fl_jax.privacy.private_sum import Terms
from fl_jax.ragged import Groups
from fl_jax.speech.batch import Shape
from fl_jax.speech.features.log_mel import LogMel
from fl_jax.trees.layers import byte_count

# The speech that an accelerator keeps gets this share of it, less so many copies of the weights.
_SHARE_FOR_SPEECH, _COPIES_OF_WEIGHTS = 0.2, 4
# For the trained weights of a chunk's clients, who hold several copies, and for their sentences.
_CHUNK_BYTES = 2**30
_USUAL_SHAPES_IN_STEP = 4
# With no more chunks than these, a chunk for each length of word would cost more than padding.
_MOST_CHUNKS_ALIKE = 8
# With so many positions at once, a CPU computes for longer than it fetches the weights.
_POSITIONS_ON_CPU, _MOST_SHARING_ON_CPU = 256, 128
# A run with fewer passes over its speech than this reads it as it goes.
_LEAST_PASSES = 0.5
# So many clients of unlike lengths even out a replica's round.
_UNEVEN_CLIENTS_FOR_REPLICA = 4
# With less of a batch than this, a device would spend its time on exchanging weights.
_LEAST_SECONDS_FOR_DEVICE = 30


def devices_per_client(config: Config, devices: int, in_process: int) -> int:
    """By default one, unless the cohort is too small to fill the devices and its batches are large.

    It follows from the settings alone, since it decides how a client's update is rounded.
    """
    if config.speed.devices_per_client:
        return config.speed.devices_per_client
    client = config.client
    most = client.batch_size / _LEAST_SECONDS_FOR_DEVICE if client.unit == "seconds" else 1
    is_uneven = client.epochs and config.mode != "central"
    replicas = config.cohort_size / (_UNEVEN_CLIENTS_FOR_REPLICA if is_uneven else 1)
    possible = [count for count in divisors(in_process) if count <= max(most, 1)]
    return next((count for count in possible if devices / count <= replicas), possible[-1])


def placed_for(config: Config, devices: Placement) -> Placement:
    return devices.in_replicas_of(devices_per_client(config, devices.size, devices.local.size))


def divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if not number % count]


def model_for_training(config: Config, model: SpeechModel, placement: Placement) -> SpeechModel:
    """A CPU would compute the features again in every step, with the cores that the host has."""
    place = config.speed.features
    on_device = place == "device" or (place == "auto" and placement.performance.features_on_device)
    return WithDeviceFeatures(model) if on_device and isinstance(model.front_end, LogMel) else model


def build_cohorts(
    config: Config,
    utterances: Utterances,
    clients: Groups,
    model: SpeechModel,
    algorithm: FederatedAveraging,
    seed: int,
    planned_devices: int | None = None,
    rounds: int = 0,
) -> SpeechCohorts:
    """For this process's devices, or for `planned_devices` of their kind in one process.

    Given its `rounds`, the devices keep the speech of a run that will train on most of it.
    """
    client, placement = config.client, algorithm.placement
    if config.mode == "central":
        client = Client(batch_size=client.batch_size, unit=client.unit)
    steps = client.steps or (None if client.epochs else 1)
    batcher = Batcher(
        utterances,
        clients,
        LocalSchedule(client.batch_size, steps, client.epochs, client.shuffle),
        seed,
        in_seconds=client.unit == "seconds",
        weight_cap=client.weight_cap,
        by_examples=client.weighting == "examples",
        max_seconds=min(config.limits.seconds, model.most_seconds),
        max_tokens=config.limits.tokens,
    )
    together, replicas = placement.devices_per_client, placement.replicas
    if planned_devices:
        together = devices_per_client(config, planned_devices, math.gcd(planned_devices, IN_A_HOST))
        replicas = planned_devices // together
    clients_per_device, step_cost = config.cohort_size / replicas, placement.performance.step_cost
    ladder = ShapeLadder(model, batcher, config.speed.shapes, step_cost, together)
    is_pooled = placement.performance.features_on_device or config.speed.features == "device"
    passes = rounds * config.cohort_size * batcher.work.mean() / max(utterances.samples.sum(), 1)
    room = _room_for_speech(config, model, placement) if passes >= _LEAST_PASSES else 0
    return SpeechCohorts(
        batcher,
        ladder,
        _chunking(config, ladder, algorithm, clients_per_device, len(clients)),
        devices=replicas if planned_devices else placement.local.replicas,
        clients_per_device=clients_per_device,
        pooled_on=placement.local if is_pooled else None,
        room_on_device=room,
    )


def _room_for_speech(config: Config, model: SpeechModel, placement: Placement) -> float:
    if placement.memory_bytes is None or not config.speed.cache_mb:
        return config.speed.cache_mb * 2**20 / placement.local.size
    weights = _COPIES_OF_WEIGHTS * byte_count(model.weight_shapes) / placement.devices_per_client
    return max(_SHARE_FOR_SPEECH * placement.memory_bytes - weights, 0)


def _chunking(
    config: Config,
    ladder: ShapeLadder,
    algorithm: FederatedAveraging,
    clients: float,
    population: int,
) -> Chunking:
    """For a device that expects so many `clients` in a round."""
    model, placement, places = ladder.model, algorithm.placement, math.ceil(clients)
    weights = jax.eval_shape(model.for_round, model.weight_shapes)
    sent = Broadcast(weights, Terms(), None, jax.random.key(0), {})
    trained = byte_count(algorithm.algorithm.training.trained(weights))

    @functools.cache
    def width_among(count: int, shape: Shape) -> int:
        with placement.local.tracing():
            return algorithm.executor.chunk_width(sent, ladder.arrays(shape), count)

    if ladder.devices > 1:  # They divide a whole step's rows.
        return Chunking(width=functools.partial(width_among, places))
    # Or in every other Poisson round, a few clients would need a chunk of their own.
    margin = math.ceil(3 * math.sqrt(places)) * (config.cohort_sampling == "poisson")
    most_places = min(places + margin, population) if margin else places
    if not placement.performance.wide_chunks:
        lanes = _lanes_on_cpu(ladder, trained, byte_count(weights) - trained, places)
        if lanes > 1 and not config.speed.clients_per_chunk:
            return Chunking(
                sentence_width=min(most_places, _MOST_SHARING_ON_CPU),
                lanes=lambda shape: int(np.clip(_POSITIONS_ON_CPU // shape.positions, 1, lanes)),
                width=functools.partial(width_among, places),
            )
        together = min(config.speed.clients_per_chunk or 1, places)
        return Chunking(
            width=functools.partial(width_among, places),
            sentence_width=together,
            lanes=lambda _: together,
            one_by_one=True,
            alike_together=trained > CPU_CACHE_BYTES,
        )

    full, places = ladder.sentence_shape, most_places
    together = width_among(places, full)
    if together > 1 and not config.speed.clients_per_chunk:
        most = max(_CHUNK_BYTES // (trained + 2 * byte_count(ladder.arrays(full))), 1)
        together = math.ceil(places / math.ceil(places / most))
    of_a_shape = math.ceil(together * full.rows / _USUAL_SHAPES_IN_STEP)
    return Chunking(
        width=functools.partial(width_among, places),
        words_alike=_MOST_CHUNKS_ALIKE * width_among(places, ladder.word_shape) >= places,
        sentence_width=together,
        lanes=functools.partial(width_among, of_a_shape),
    )


def _lanes_on_cpu(ladder: ShapeLadder, trained: int, frozen: int, places: int) -> int:
    """Sentences of few positions share the fetching of large frozen weights, as Parakeet's do.

    The last turn of each shape has empty lanes, which a small cohort would not repay.
    """
    is_short = ladder.sentence_shape.positions < _POSITIONS_ON_CPU
    is_mostly_frozen = trained < CPU_CACHE_BYTES < frozen
    return round(math.sqrt(places) / 2) if is_short and is_mostly_frozen else 1


def own_clients(cohort: np.ndarray, batcher: Batcher, processes: int, index: int) -> np.ndarray:
    """One process's share of a cohort, largest first. The shares are about equal work."""
    cohort = cohort[np.argsort(-batcher.work[cohort], kind="stable")]
    if processes == 1:
        return cohort
    return cohort[deal(batcher.work[cohort].tolist(), processes)[index]]
