"""The programs of a run, traced with an accelerator's branches and lowered without its compiler."""

import jax
import optax
import pytest

from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.execution.placement import Placement
from fl_jax.training.bench.workloads import WORKLOADS, model_of
from tests.accelerator import as_on_a_gpu


def traced_wave(name, width, *overrides):
    workload, placement = WORKLOADS[name], Placement.on_first(2)
    config = workload.config([f"speed.clients_per_chunk={width}", "cohort_size=4", *overrides])
    model = model_of(config)
    feed = workload.feed(config, model, placement)
    algorithm = feed.algorithm
    wave = next(feed.waves(0, WaveCounts()))
    assert wave.width == width

    def add(params, wave):
        state = jax.eval_shape(algorithm.init, model.for_round(params))
        state = optax.tree.zeros_like(state)._replace(params=model.for_round(params))
        return algorithm.executor(algorithm.broadcast(state, jax.random.key(0)), [wave])

    with as_on_a_gpu():
        return jax.jit(add).trace(model.weight_shapes, wave)


@pytest.mark.parametrize(
    ("settings", "width"),
    [(["paper", "client.batch_size=1"], 1), (["ragged", "model.blocks=1", "speed.shapes=1"], 2)],
    ids=str,
)
def test_a_wave_lowers_for_cuda_and_tpu_with_no_collective(settings, width):
    traced = traced_wave(settings[0], width, "speed.features=device", *settings[1:])
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("dot_general" in text, "all_reduce" in text) == (True, False)
