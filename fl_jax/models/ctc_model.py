"""The recogniser as pure functions of a plain pytree of weights, which is what the round takes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from fl_jax.speech.batch import Batch, Timeline
from fl_jax.speech.ctc import ctc_loss
from fl_jax.trees.layers import Stack, stack_like, unwrap


class SpeechTask:
    """Wraps `build(rngs)`, which makes a module that is called like `Recognizer`."""

    def __init__(self, build: Callable[[nnx.Rngs], nnx.Module]) -> None:
        self._build = build
        self._graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
        if others := [path for path, x in nnx.to_flat_state(state) if not isinstance(x, nnx.Param)]:
            raise ValueError(
                f"{'.'.join(map(str, others[0]))} is not an nnx.Param. Running statistics would "
                "bypass clipping, and randomness must come from the `key` argument."
            )
        self.weight_shapes: PyTree = nnx.to_pure_dict(state)

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.weight_shapes))

    def init(self, key: PRNGKeyArray) -> PyTree:
        return nnx.to_pure_dict(nnx.state(self._build(nnx.Rngs(key))))

    def stacked(self, params: PyTree) -> PyTree:
        """A `Recognizer`'s weights with its blocks as a `Stack`, which the methods here take too.

        Only clipping rules and optimizers that go through `map_layers` may be given this form.
        """
        return stack_like({**params, "blocks": Stack(None)}, params)

    @functools.cached_property
    def _stacked_graph(self) -> nnx.GraphDef:
        """One block in place of the list. A graph holds no shapes, so it takes stacked tensors."""
        model: Any = nnx.merge(self._graph, self.weight_shapes)
        model.blocks = model.blocks[0]
        return nnx.graphdef(model)

    def logits(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None = None
    ) -> tuple[Array, Timeline]:
        timeline = Timeline.of(batch)
        graph = self._stacked_graph if isinstance(params.get("blocks"), Stack) else self._graph
        return nnx.merge(graph, unwrap(params))(batch.features, timeline, key), timeline

    def loss(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Array, dict[str, Array]]:
        """The mean CTC loss of an utterance. Those with no alignment are left out and counted."""
        logits, timeline = self.logits(params, batch, key)
        losses, aligned = ctc_loss(logits, timeline.real, batch.labels)
        in_row = jnp.count_nonzero(batch.frames, axis=1)
        counted = jnp.where(aligned, in_row, 0).sum()
        metrics = {"unaligned": in_row.sum() - counted, "frames": batch.frames.sum()}
        return losses.sum() / jnp.maximum(counted, 1), metrics

    def best_tokens(self, params: PyTree, batch: Batch) -> Int[Array, "rows positions"]:
        return self.logits(params, batch)[0].argmax(axis=-1)
