"""One small round of made-up speakers, taken as a run takes it and as a plain loop."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from fl_jax import ragged
from fl_jax.config.parts import assembly
from fl_jax.config.settings import Config
from fl_jax.data.waves.batcher import Batcher
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.execution.assemble import on_devices
from fl_jax.execution.placement import Placement
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.speech.batch import Shape
from fl_jax.training.bench.plain_loop import plain_training, whole_batch
from fl_jax.training.bench.workloads import TOKENIZER, Workload
from fl_jax.trees.layers import named_leaves
from fl_jax.trees.stacks import unstack

_BOUND = 0.005
_SETTINGS = {
    "client.learning_rate": 2e-5,
    "client.clip_norm": None,
    "server.optimizer": "sgd",
    "server.learning_rate": 1.0,
    "clipping.bound": _BOUND,
    "speed.shapes": 1,
    "speed.features": "device",
}
_WITHOUT_NOISE = ["clipping.kind=global", "privacy.noise_multiplier=0", "client.steps=null"]
_CHARACTERS_PER_SECOND = 8
# Of the plain loop's rows, each of which holds any one utterance.
_POSITIONS, _LABELS = 180, 48


def _speakers(count: int) -> list[np.ndarray]:
    """One with many sentences, and then in turn those with words and those with a few sentences."""
    rng = np.random.default_rng(0)
    own = [rng.uniform(0.6, 1.3, 4) if k % 2 else rng.uniform(2.1, 5.3, 5) for k in range(count)]
    return [rng.uniform(2.1, 5.3, 24), *own[1:]]


def mean_updates(placement: Placement, overrides: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Of an epoch of four clients for each device: as a run finds it, and as a plain loop does."""
    workload = Workload(_SETTINGS, 4 * placement.size, 1, 3, _speakers, _CHARACTERS_PER_SECOND)
    config = workload.config([*_WITHOUT_NOISE, "client.epochs=1", *overrides])
    model, key = assembly.build_model(config, TOKENIZER), jax.random.key(0)
    feed = workload.feed(config, model, placement)
    with on_one_cpu():
        params = jax.device_get(model.init(jax.random.key(0)))
    list(feed.waves(0, WaveCounts()))  # From then on, the devices keep the speech.
    waves = (on_devices(wave, placement) for wave in feed.waves(0, WaveCounts()))
    state, _ = feed.algorithm.stream_round(feed.algorithm.init(model.for_round(params)), waves, key)
    found = _flat(params) - _flat(unstack(state.params))
    return found, _by_plain_loop(config, feed.cohorts.batcher, params)


def _by_plain_loop(config: Config, batcher: Batcher, params: PyTree) -> np.ndarray:
    """In float32 on one CPU: a step at a time, a row for each utterance."""
    settings = dataclasses.replace(config.model, dtype="float32", attention="plain")
    model = assembly.build_model(dataclasses.replace(config, model=settings), TOKENIZER)
    steps = batcher.batches(np.arange(config.cohort_size), round_number=0)
    examples = np.split(steps.examples, ragged.starts(steps.counts)[1:])
    shape = Shape(int(steps.counts.max()), _POSITIONS, 1, _LABELS)
    bound, total = np.inf if config.clipping.kind == "none" else _BOUND, 0 * _flat(params)
    with on_one_cpu():
        train = plain_training(config, model, params)
        key = round_key(jax.random.key(0), Purpose.LOCAL_TRAINING, 0)
        for client in range(config.cohort_size):
            own = np.flatnonzero(steps.owners == client)
            batches = (whole_batch(batcher.utterances, examples[x], model, shape) for x in own)
            update = _flat(params) - _flat(train(batches, jax.random.fold_in(key, client)))
            total += update * min(1.0, bound / float(np.linalg.norm(update)))
    return total / config.cohort_size


@contextlib.contextmanager
def on_one_cpu() -> Iterator[None]:
    """What is computed within it takes a CPU's branches, and runs there."""
    cpu = Placement.over(Mesh(jax.devices("cpu")[:1], "cpu"))
    with jax.default_device(cpu.device), cpu.tracing():
        yield


def _flat(params: PyTree) -> np.ndarray:
    leaves = named_leaves(params)
    return np.concatenate([np.asarray(leaves[name], float).ravel() for name in sorted(leaves)])
