"""Scores a model on clients' examples, each once, and with its own client's local layers."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from fl_jax import ragged
from fl_jax.execution.batches import WithBatch
from fl_jax.execution.client_store import ClientStore
from fl_jax.execution.for_each_client import Executor
from fl_jax.execution.timetable import LEAST_BYTES
from fl_jax.execution.wave import DenseWave, Participant
from fl_jax.federated.client import LocalTraining, Memory
from fl_jax.federated.cohorts.population import CLIENTS_AT_ONCE, PADDING, Population
from fl_jax.trees.jaxprs import working_bytes
from fl_jax.trees.layers import byte_count, named_leaves
from fl_jax.trees.norms import widen
from fl_jax.trees.parts import with_layers

MetricsFn = Callable[[PyTree, PyTree], dict[str, Any]]

_MOST_BATCHES_ON_DEVICE = 256


class Evaluation(NamedTuple):
    """Means of each metric. They carry no noise, so ε does not cover them.

    Attributes:
      mean: Over all examples.
      by_client: [clients]: over each client's examples. It is NaN for a client who has none.
    """

    mean: dict[str, Any]
    by_client: dict[str, Any]


class _Rows(NamedTuple):
    """A batch's examples or their metrics. `owners` counts from 1, and is 0 for padding."""

    owners: Any
    values: PyTree


class _State(NamedTuple):
    local_layers: dict[str, Any] | None
    metrics: _Rows


@dataclasses.dataclass(frozen=True)
class Scoring:
    """A program for the executor, to which each batch is a client of one step."""

    metrics_fn: MetricsFn
    training: LocalTraining

    @property
    def client_part(self) -> object:
        return self

    def start(self, params: PyTree, example: _Rows) -> _State:
        blank = optax.tree.zeros_like(jax.eval_shape(self._metrics, params, example))
        return _State(self.training.first_memory(params).local, blank)

    def recall(self, params: PyTree, state: _State, memory: Memory) -> _State:
        return state._replace(local_layers=memory.local)

    def step(
        self, params: PyTree, state: _State, client: Participant, with_batch: WithBatch
    ) -> _State:
        def score(layers: dict[str, Any] | None, batch: _Rows, _: object) -> _Rows:
            own = optax.tree.cast_like(with_layers(params, layers), params) if layers else params
            return self._metrics(own, batch)

        return state._replace(metrics=with_batch(score, state.local_layers))

    def finish(self, params: PyTree, state: _State, client: Participant) -> tuple[PyTree, _Rows]:
        return (), state.metrics

    def footprint(self, params: PyTree, example: _Rows) -> tuple[Callable[[], int], int]:
        return lambda: working_bytes(self._metrics, params, example), byte_count(params)

    def _metrics(self, params: PyTree, batch: _Rows) -> _Rows:
        metrics = self.metrics_fn(params, batch.values)
        if not (isinstance(metrics, dict) and jax.tree.leaves(metrics)):
            raise ValueError('metrics_fn must return a dict of arrays, such as {"loss": losses}')
        for name, value in named_leaves(metrics).items():
            if jnp.shape(value) != batch.owners.shape:
                raise ValueError(
                    f"metrics_fn must give one value for each of a batch's {len(batch.owners)} "
                    f"examples, but {name!r} has the shape {jnp.shape(value)}. A mean over the "
                    "batch would count the repeats that fill a short one"
                )
        return _Rows(batch.owners, widen(metrics))


def evaluated(
    executor: Executor,
    params: PyTree,
    store: ClientStore | None,
    clients: Sequence[PyTree],
    batch_size: int,
) -> Evaluation:
    """`executor` runs `Scoring`. `store` has the clients' local layers, if any have their own."""
    kept: list[_Rows] = []
    waves = _waves(clients, batch_size, executor.placement.replicas, may_mix=store is None)
    executor(params, waves, store, lambda rows: kept.extend(jax.device_get([rows] if rows else [])))
    if not kept:
        raise ValueError("these clients have no examples to score")
    owners, values = jax.tree.map(lambda *parts: np.concatenate(parts, axis=None), *kept)

    def by_owner(weights: np.ndarray | None) -> np.ndarray:
        return np.bincount(owners, weights, 1 + len(clients))[1:]

    counts, sums = by_owner(None), jax.tree.map(by_owner, values)
    return Evaluation(
        jax.tree.map(lambda own: own.sum() / counts.sum(), sums),
        jax.tree.map(lambda own: own / np.where(counts, counts, np.nan), sums),
    )


def _waves(
    clients: Sequence[PyTree], batch_size: int, devices: int, may_mix: bool
) -> Iterator[DenseWave]:
    """All have one shape. Clients who have the same weights share batches, to fill them."""
    room = 0
    for ids, examples in Population(clients).in_blocks(CLIENTS_AT_ONCE * devices):
        owners, places = ragged.owners(examples.counts), ragged.ranges(0, examples.counts)
        if not len(owners):
            continue
        in_stream = np.arange(len(owners)) if may_mix else places
        sizes = ragged.run_lengths(np.cumsum(in_stream % batch_size == 0))
        rows, is_real = ragged.in_rows(sizes, batch_size)
        if not room:
            fitting = LEAST_BYTES // max(batch_size * byte_count(examples.example), 1)
            needed = -(-len(rows) * len(clients) // (len(ids) * devices))
            room = devices * max(min(fitting, needed, _MOST_BATCHES_ON_DEVICE), 1)
        # Dealt like cards, so that a last wave's few batches go to all the devices.
        dealt = np.arange(room).reshape(-1, devices).T.reshape(room, 1)
        for first in range(0, len(rows), room):
            mask, numbers = first + dealt < len(rows), np.minimum(first + dealt, len(rows) - 1)
            own = owners[rows[numbers]]
            batches = _Rows(
                np.where(is_real[numbers] & mask[..., None], 1 + ids[own], 0).astype("int32"),
                examples.take(own, np.where(mask[..., None], places[rows[numbers]], PADDING)),
            )
            whose = Participant(ids[own[:, 0, 0]].astype("uint32"), np.ones(room, "float32"))
            yield DenseWave(batches, mask, whose)
