"""A workload's wave, traced and never run."""

import dataclasses

import jax
import optax

from fl_jax.bench.workloads import WORKLOADS, model_of
from fl_jax.data.cohorts import WaveCounts
from fl_jax.execution.placement import Placement


def traced_wave(name, width, *overrides):
    workload, placement = WORKLOADS[name], Placement.on_first(2)
    if name != "ragged":
        workload = dataclasses.replace(workload, batch_size=1)
    config = workload.config([f"speed.clients_per_chunk={width}", "cohort_size=4", *overrides])
    model = model_of(config, placement)
    algorithm, waves, _ = workload.feed(config, model, placement)
    wave = next(iter(waves(1, WaveCounts())))
    assert wave.width == width

    def add(params, wave):
        state = jax.eval_shape(algorithm.init, model.for_round(params))
        state = optax.tree.zeros_like(state)._replace(params=model.for_round(params))
        return algorithm.executor(algorithm.broadcast(state, jax.random.key(0)), [wave]).totals

    return jax.jit(add).trace(model.weight_shapes, wave)
