"""One small round of made-up speakers, taken as a run takes it and as a plain loop."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from fl_jax import ragged
from fl_jax.config.parts import assembly
from fl_jax.config.settings import Config
from fl_jax.data.corpus import Split
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.execution.assemble import on_devices
from fl_jax.execution.placement import Placement
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.speech.batch import Shape
from fl_jax.training.bench.made_up import split_of
from fl_jax.training.bench.plain_loop import whole_batch
from fl_jax.training.bench.workloads import TOKENIZER, Workload
from fl_jax.trees.layers import named_leaves
from fl_jax.trees.stacks import unstack

_LOCAL_RATE, _BOUND = 2e-5, 0.005
_SETTINGS = {
    "client.learning_rate": _LOCAL_RATE,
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


def _speakers(count: int) -> Split:
    """One with many sentences, and then in turn those with words and those with a few sentences."""
    rng = np.random.default_rng(0)
    own = [rng.uniform(0.6, 1.3, 4) if k % 2 else rng.uniform(2.1, 5.3, 5) for k in range(count)]
    return split_of([rng.uniform(2.1, 5.3, 24), *own[1:]], _CHARACTERS_PER_SECOND)


@dataclasses.dataclass(frozen=True)
class TrialRound:
    """An epoch of four clients for each device. `overrides` choose the model and the rest."""

    placement: Placement
    overrides: Sequence[str]

    def on_devices(self) -> np.ndarray:
        """The mean update."""
        model = assembly.build_model(self._config, TOKENIZER)
        feed = self._workload.feed(self._config, model, self.placement)
        list(feed.waves(0, WaveCounts()))  # From then on, the devices keep the speech.
        waves = (on_devices(wave, self.placement) for wave in feed.waves(0, WaveCounts()))
        state = feed.algorithm.init(model.for_round(self._params))
        state, _ = feed.algorithm.stream_round(state, waves, jax.random.key(0))
        return _flat(self._params) - _flat(unstack(state.params))

    def by_plain_loop(self) -> np.ndarray:
        """The same in float32 on one CPU: a step at a time, a row for each utterance."""
        settings = dataclasses.replace(self._config.model, dtype="float32", attention="plain")
        model = assembly.build_model(dataclasses.replace(self._config, model=settings), TOKENIZER)
        planner = self._workload.feed(self._config, model, self.placement).cohorts.planner
        steps = planner.plan(np.arange(self._config.cohort_size), round_number=0)
        batches = np.split(steps.examples, ragged.starts(steps.counts)[1:])
        shape = Shape(int(steps.counts.max()), _POSITIONS, 1, _LABELS)
        gradient, total = jax.jit(jax.grad(model.loss, has_aux=True)), 0 * _flat(self._params)
        with on_one_cpu():
            training_key = round_key(jax.random.key(0), Purpose.LOCAL_TRAINING, 0)
            for client in range(self._config.cohort_size):
                params, key = self._params, jax.random.fold_in(training_key, client)
                for number, step in enumerate(np.flatnonzero(steps.owners == client)):
                    batch = whole_batch(planner.utterances, batches[step], model, shape)
                    slope, _ = gradient(params, batch, jax.random.fold_in(key, number))
                    params = jax.tree.map(_descended, params, slope)
                total += self._clipped(_flat(self._params) - _flat(params))
        return total / self._config.cohort_size

    def _clipped(self, update: np.ndarray) -> np.ndarray:
        bound = np.inf if self._config.clipping.kind == "none" else _BOUND
        return update * min(1.0, bound / float(np.linalg.norm(update)))

    @functools.cached_property
    def _workload(self) -> Workload:
        return Workload(_SETTINGS, 4 * self.placement.size, 1, 3, _speakers)

    @functools.cached_property
    def _config(self) -> Config:
        return self._workload.config([*_WITHOUT_NOISE, "client.epochs=1", *self.overrides])

    @functools.cached_property
    def _params(self) -> PyTree:
        with on_one_cpu():
            return jax.device_get(
                assembly.build_model(self._config, TOKENIZER).init(jax.random.key(0))
            )


@contextlib.contextmanager
def on_one_cpu() -> Iterator[None]:
    """What is computed within it takes a CPU's branches, and runs there."""
    cpu = Placement.over(Mesh(jax.devices("cpu")[:1], "cpu"))
    with jax.default_device(cpu.device), cpu.tracing():
        yield


def _descended(weights: np.ndarray, slope: jax.Array) -> np.ndarray:
    return weights - _LOCAL_RATE * np.asarray(slope)


def _flat(params: PyTree) -> np.ndarray:
    leaves = named_leaves(params)
    return np.concatenate([np.asarray(leaves[name], float).ravel() for name in sorted(leaves)])
