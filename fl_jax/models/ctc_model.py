"""What CTC models that are written in Flax NNX share."""

import abc
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from fl_jax.speech.batch import Batch, Timeline
from fl_jax.speech.ctc import collapse, ctc_loss
from fl_jax.speech.front_end import FrontEnd
from fl_jax.speech.tokenizer import Tokenizer


class CtcModel(abc.ABC):
    """The weights, loss and decoding of a `SpeechModel`, given `build(rngs)` and its `logits`."""

    def __init__(
        self, build: Callable[[nnx.Rngs], nnx.Module], front_end: FrontEnd, tokenizer: Tokenizer
    ) -> None:
        self._build, self.front_end, self.tokenizer = build, front_end, tokenizer
        self._graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
        if others := [path for path, x in nnx.to_flat_state(state) if not isinstance(x, nnx.Param)]:
            raise ValueError(
                f"{'.'.join(map(str, others[0]))} is not an nnx.Param. Running statistics would "
                "bypass clipping, and randomness must come from the `key` argument."
            )
        self.weight_shapes: PyTree = nnx.to_pure_dict(state)

    @abc.abstractmethod
    def logits(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None = None
    ) -> Float[Array, "rows positions tokens"]:
        """With a key it trains."""

    def init(self, key: PRNGKeyArray) -> PyTree:
        return nnx.to_pure_dict(nnx.state(self._build(nnx.Rngs(key))))

    def for_round(self, params: PyTree) -> PyTree:
        return params

    def loss(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Array, dict[str, Array]]:
        """The mean CTC loss of an utterance. Those with no alignment are left out and counted."""
        logits, real = self.logits(params, batch, key), self.timeline(batch).real
        losses, aligned = ctc_loss(logits, real, batch.labels, self.tokenizer.blank)
        in_row = jnp.count_nonzero(batch.frames, axis=1)
        counted = jnp.where(aligned, in_row, 0).sum()
        metrics = {"unaligned": in_row.sum() - counted, "frames": batch.frames.sum()}
        return losses.sum() / jnp.maximum(counted, 1), metrics

    def best_tokens(self, params: PyTree, batch: Batch) -> Int[Array, "rows positions"]:
        return self.logits(params, batch).argmax(axis=-1)

    def transcript(self, best_tokens: np.ndarray) -> str:
        return self.tokenizer.decode(collapse(best_tokens, self.tokenizer.blank))

    def timeline(self, batch: Batch) -> Timeline:
        return Timeline.of(batch, self.front_end.stride)
