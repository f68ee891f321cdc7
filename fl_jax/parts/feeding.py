"""How a run's clients get onto its devices."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from fl_jax.config.settings import Client, Config, Limits
from fl_jax.data.cohorts import SpeechCohorts
from fl_jax.data.jobs import usable_targets
from fl_jax.data.planner import Planner
from fl_jax.data.shapes import ShapeLadder
from fl_jax.data.utterances import Utterances
from fl_jax.execution.placement import Placement
from fl_jax.execution.timetable import deal
from fl_jax.federated.client import Broadcast
from fl_jax.federated.cohorts.schedule import LocalSchedule
from fl_jax.federated.round import FederatedAveraging
from fl_jax.models.device_features import WithDeviceFeatures
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.front_end import SAMPLE_RATE, position_count
from fl_jax.speech.log_mel import LogMel

# What a step costs however small its batch, in positions: it reads and writes all the weights, and
# launches every kernel. The first is measured on `tiny` and `small`. The second is an estimate.
_CPU_STEP_COST, _ACCELERATOR_STEP_COST = 20.0, 1000.0


def model_for_training(config: Config, model: SpeechModel, placement: Placement) -> SpeechModel:
    """A CPU would compute the features again in every step, with the cores that the host has."""
    place = config.speed.features
    on_device = place == "device" or (place == "auto" and not placement.is_cpu)
    return WithDeviceFeatures(model) if on_device and isinstance(model.front_end, LogMel) else model


def build_cohorts(
    config: Config,
    utterances: Utterances,
    clients: Sequence[np.ndarray],
    model: SpeechModel,
    algorithm: FederatedAveraging,
    seed: int,
    planned_devices: int | None = None,
) -> SpeechCohorts:
    """For this process's devices, or for `planned_devices` of their kind in one process."""
    client, placement = config.client, algorithm.placement
    if config.mode == "central":
        client = Client(batch_size=client.batch_size, unit=client.unit)
    steps = client.steps or (None if client.epochs else 1)
    planner = Planner(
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
    clients_per_device = config.cohort_size / (planned_devices or placement.size)
    fixed_cost = _CPU_STEP_COST if placement.is_cpu else _ACCELERATOR_STEP_COST
    return SpeechCohorts(
        planner,
        ShapeLadder(model, planner, config.speed.shapes, fixed_cost),
        chunk_widths(model, algorithm, math.ceil(clients_per_device)),
        devices=planned_devices or placement.local.size,
        clients_per_device=clients_per_device,
        one_by_one=placement.is_cpu and (config.speed.clients_per_chunk or 1) == 1,
        # A bound holds only while no client's rounding depends on the others.
        may_share=model.packs_rows and algorithm.private_sum.bound is None,
        pooled_on=None
        if placement.is_cpu and config.speed.features != "device"
        else placement.local,
    )


def learnable(utterances: Utterances, model: SpeechModel, limits: Limits) -> dict[int, np.ndarray]:
    """The targets of those utterances that a run with these limits would train on."""
    most_samples = min(limits.seconds, model.most_seconds) * SAMPLE_RATE
    positions = position_count(
        model.front_end.frame_count(utterances.samples), model.front_end.stride
    )
    targets = {
        index: usable_targets(model, utterances.text(index), positions[index], limits.tokens)
        for index in np.flatnonzero(utterances.samples <= most_samples).tolist()
    }
    return {index: own for index, own in targets.items() if len(own)}


def chunk_widths(
    model: SpeechModel, algorithm: FederatedAveraging, clients: int
) -> Callable[[Shape], int]:
    """How many of a device's `clients` it trains side by side, given their shape."""
    weights = jax.eval_shape(model.for_round, model.weight_shapes)
    sent = Broadcast(weights, None, None, jax.random.key(0), {})

    @functools.cache
    def width(shape: Shape) -> int:
        batch = Batch.outline(shape, model.front_end)
        with algorithm.placement.local.tracing():
            return algorithm.executor.chunk_width(sent, batch, clients)

    return width


def own_clients(cohort: np.ndarray, planner: Planner, processes: int, index: int) -> np.ndarray:
    """One process's share of a cohort, largest first. The shares are about equal work."""
    cohort = cohort[np.argsort(-planner.work[cohort], kind="stable")]
    if processes == 1:
        return cohort
    return cohort[deal(planner.work[cohort].tolist(), processes)[index]]
