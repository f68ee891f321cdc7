"""What CTC models that are written in Flax NNX share."""

import abc
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from fl_jax.models.selection import Selection
from fl_jax.models.speech_model import RowLengths, SpeechModel
from fl_jax.speech.batch import Batch, Timeline
from fl_jax.speech.ctc import collapse, ctc_loss, positions_needed
from fl_jax.speech.features.front_end import FrontEnd
from fl_jax.speech.tokenizer import Tokenizer
from fl_jax.trees.layers import layer_names

PADDING = -1


class CtcTraining(SpeechModel):
    """The loss and decoding of a `SpeechModel`, given its `logits`."""

    tokenizer: Tokenizer
    blank_bonus, temperature = 0.0, 1.0

    @abc.abstractmethod
    def logits(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None = None
    ) -> Float[Array, "rows positions tokens"]:
        """With a key it trains."""

    @abc.abstractmethod
    def real(self, batch: Batch) -> Bool[Array, "rows positions"]:
        """The positions of the logits that are not padding."""

    def can_learn(self, targets: np.ndarray, positions: int) -> bool:
        return positions_needed(targets) <= positions

    def loss(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Array, dict[str, Array]]:
        """The mean CTC loss of an utterance. Those with no alignment are left out and counted."""
        logits = self.logits(params, batch, key)
        real = self.real(batch)
        blank = self.tokenizer.blank
        if self.blank_bonus:
            logits = logits.at[..., blank].add(self.blank_bonus)
        losses, aligned = ctc_loss(logits / self.temperature, real, batch.labels, blank)
        in_row = jnp.count_nonzero(batch.frames, axis=1)
        counted = jnp.where(aligned, in_row, 0).sum()
        metrics = {"unaligned": in_row.sum() - counted, "frames": batch.frames.sum()}
        return losses.sum() / jnp.maximum(counted, 1), metrics

    def best_tokens(self, params: PyTree, batch: Batch) -> Int[Array, "rows positions"]:
        best = self.logits(params, batch).argmax(axis=-1)
        return jnp.where(self.real(batch), best, PADDING)

    def transcript(self, best_tokens: np.ndarray) -> str:
        tokens = best_tokens[best_tokens != PADDING]
        return self.tokenizer.decode(collapse(tokens, self.tokenizer.blank))


class CtcModel(CtcTraining):
    """One that is trained from random weights, given `build(rngs)`."""

    # Attention's memory grows with the square of a row, so audio past 61 s is decoded in pieces.
    row_lengths = RowLengths(shortest=64, longest=2048, at_once_on_cpu=2048, overlap=64)

    def __init__(
        self,
        build: Callable[[nnx.Rngs], nnx.Module],
        front_end: FrontEnd,
        tokenizer: Tokenizer,
        selection: Selection | None,
    ) -> None:
        self._build, self.front_end, self.tokenizer = build, front_end, tokenizer
        self._graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
        if others := [path for path, x in nnx.to_flat_state(state) if not isinstance(x, nnx.Param)]:
            raise ValueError(
                f"{'.'.join(map(str, others[0]))} is not an nnx.Param. Running statistics would "
                "bypass clipping, and randomness must come from the `key` argument."
            )
        self.weight_shapes: PyTree = nnx.to_pure_dict(state)
        self.frozen = selection.frozen(layer_names(self.weight_shapes)) if selection else ()

    def init(self, key: PRNGKeyArray) -> PyTree:
        return nnx.to_pure_dict(nnx.state(self._build(nnx.Rngs(key))))

    def real(self, batch: Batch) -> Bool[Array, "rows positions"]:
        return self.timeline(batch).real

    def timeline(self, batch: Batch) -> Timeline:
        return Timeline.of(batch, self.front_end.stride)
