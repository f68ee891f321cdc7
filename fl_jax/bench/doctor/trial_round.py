"""One small round of ragged clients, taken as a run takes it and as a plain loop."""

import dataclasses
import functools

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PyTree

from fl_jax.bench.workloads import TOKENIZER
from fl_jax.data.shapes import SpeechSteps
from fl_jax.execution.assemble import assemble, on_devices
from fl_jax.execution.placement import Placement
from fl_jax.execution.timetable import Job, MicroBatch, Sharing, Timetable, buckets_for
from fl_jax.federated.builder import federated_averaging
from fl_jax.models.recognizer.architecture import Architecture
from fl_jax.models.recognizer.model import RecognizerModel
from fl_jax.privacy.clipping import GlobalClip
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.speech.augment import SpecAugment
from fl_jax.speech.batch import Batch, Shape
from fl_jax.trees.layers import named_leaves
from fl_jax.trees.stacks import unstack

# Deep enough to loop over its blocks. cuDNN's attention has no dropout, so none of them has.
_ARCHITECTURE = Architecture(blocks=5, width=64, mlp=128, dropout=0.0)
_LOCAL_RATE, _BOUND = 0.001, 0.05


class TrialRound:
    """Two clients for each device, with steps of two shapes, and one with far more steps."""

    def __init__(self, placement: Placement) -> None:
        self._placement, self._rng = placement, np.random.default_rng(0)
        self._model = _model_of()
        self._params = jax.device_get(self._model.init(jax.random.key(0)))
        short, long = (Shape(placement.size, positions, 1, 6) for positions in (24, 41))
        steps = [[short] * 12, *[[long] * 2, [short]] * placement.size]
        self._jobs = [
            Job(client, 1.0, [[MicroBatch(shape, self._random_batch(shape))] for shape in shapes])
            for client, shapes in enumerate(steps)
        ]

    def on_devices(self, width: int, **architecture: str) -> np.ndarray:
        """The mean clipped update. With a width of 1, the devices share the longest client."""
        model, placement = _model_of(**architecture), self._placement
        algorithm = federated_averaging(
            model.loss,
            client_optimizer=optax.sgd(_LOCAL_RATE),
            server_optimizer=optax.sgd(1.0),
            cohort_size=len(self._jobs),
            clipping=GlobalClip(_BOUND),
            has_aux=True,
            mesh=placement.mesh,
        )
        form = SpeechSteps(model)
        timetable = Timetable(placement.size, form.cost, Sharing(lambda job, count: job, 0.0))
        plans = timetable.plan(self._jobs, buckets_for(self._jobs, form, width, clients=2))
        waves = (on_devices(assemble(x, form, _fill, map, placement), placement) for x in plans)
        state = algorithm.init(model.for_round(self._params))
        state, _ = algorithm.stream_round(state, waves, jax.random.key(0))
        return _flat(self._params) - _flat(unstack(state.params))

    @functools.cached_property
    def by_plain_loop(self) -> np.ndarray:
        """The same in float32 on one CPU, a step at a time, and clipped in float64."""
        gradient = jax.jit(jax.grad(self._model.loss, has_aux=True))
        total = np.zeros_like(_flat(self._params))
        cpu = Placement.over(Mesh(jax.devices("cpu")[:1], "cpu"))
        with jax.default_device(cpu.device), cpu.tracing():
            training_key = round_key(jax.random.key(0), Purpose.LOCAL_TRAINING, 0)
            for job in self._jobs:
                params, key = self._params, jax.random.fold_in(training_key, job.client_id)
                for step, (batch,) in enumerate(job.steps):
                    slope, _ = gradient(params, batch.content, jax.random.fold_in(key, step))
                    params = jax.tree.map(
                        lambda x, y: x - _LOCAL_RATE * np.asarray(y), params, slope
                    )
                update = _flat(self._params) - _flat(params)
                total += update * min(1.0, _BOUND / float(np.linalg.norm(update)))
        return total / len(self._jobs)

    def _random_batch(self, shape: Shape) -> Batch:
        batch, frames = Batch.empty((), shape, self._model.front_end), 3 * shape.positions
        for row in range(shape.rows):
            features = self._rng.normal(size=(self._rng.integers(frames // 2, frames), 80))
            labels = self._rng.integers(1, TOKENIZER.size, 4)
            batch.fill((row,), [(features, labels, row)], self._model.front_end.stride)
        return batch


def _fill(source: Batch, target: Batch) -> None:
    """Row by row, as a pool takes features."""
    for row, features in enumerate(source.features):
        target.features[row, 0 : len(features)] = features
    for to, values in zip(target[1:], source[1:], strict=True):
        to[...] = values


def _model_of(**changes: PyTree) -> RecognizerModel:
    return RecognizerModel(dataclasses.replace(_ARCHITECTURE, **changes), SpecAugment(), TOKENIZER)


def _flat(params: PyTree) -> np.ndarray:
    leaves = named_leaves(params)
    return np.concatenate([np.asarray(leaves[name], float).ravel() for name in sorted(leaves)])
