"""A workload's wave, traced and never run."""

import dataclasses

import jax

from fl_jax.bench.workloads import WORKLOADS, model_of
from fl_jax.data.cohorts import WaveCounts
from fl_jax.federated.placement import Placement
from fl_jax.federated.ragged_aggregation import RaggedAggregation


def traced_wave(name, width, *overrides):
    workload, placement = WORKLOADS[name], Placement.on_first(2)
    if name != "ragged":
        workload = dataclasses.replace(workload, batch_size=1)
    config = workload.config([f"speed.clients_per_chunk={width}", "cohort_size=4", *overrides])
    model = model_of(config, placement)
    algorithm, waves, _ = workload.feed(config, model, placement)
    wave, ragged = next(iter(waves(1, WaveCounts()))), RaggedAggregation(algorithm.aggregation)
    assert wave.width == width

    def add(params, wave):
        sent = algorithm.broadcast(algorithm.init(model.for_round(params)), jax.random.key(0))
        return ragged.add(
            algorithm.aggregation.zeros(sent.params), ragged.nobody(sent, wave), sent, wave
        )

    return jax.jit(add).trace(model.weight_shapes, wave)
