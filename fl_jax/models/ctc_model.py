"""The loss and decoding that CTC models share."""

import abc

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from fl_jax.models.speech_model import SpeechModel, mean_loss, softened
from fl_jax.speech.batch import Batch
from fl_jax.speech.ctc import collapse, ctc_loss, positions_needed
from fl_jax.speech.tokenizer import Tokenizer

PADDING = -1


class CtcTraining(SpeechModel):
    """The loss and decoding of a `SpeechModel`, given its `logits`."""

    tokenizer: Tokenizer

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
        blank = self.tokenizer.blank
        logits = softened(self, self.logits(params, batch, key), blank)
        return mean_loss(*ctc_loss(logits, self.real(batch), batch.labels, blank), batch)

    def best_tokens(self, params: PyTree, batch: Batch) -> Int[Array, "rows positions"]:
        best = self.logits(params, batch).argmax(axis=-1)
        return jnp.where(self.real(batch), best, PADDING)

    def transcript(self, best_tokens: np.ndarray) -> str:
        tokens = best_tokens[best_tokens != PADDING]
        return self.tokenizer.decode(collapse(tokens, self.tokenizer.blank))
