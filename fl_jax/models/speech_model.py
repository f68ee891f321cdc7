"""What training, decoding and planning need of a model."""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from fl_jax.speech.batch import Batch
from fl_jax.speech.features.front_end import FrontEnd
from fl_jax.speech.tokenizer import TextCoder
from fl_jax.trees.layers import named_leaves, value_count


class RowLengths(NamedTuple):
    """How to decode, in positions. Audio that outlasts the longest row is decoded in pieces.

    Attributes:
      overlap: For a model with an output at each position: how far a piece hears into the next
        and the last, so that a word at the seam is heard whole.
    """

    shortest: int
    longest: int
    at_once_on_cpu: int
    overlap: int = 0


class SpeechModel(Protocol):
    """A recogniser as pure functions of a pytree of weights, which is what the round takes.

    Attributes:
      weight_shapes: The weights as checkpoints name them, with a leaf for each layer.
      frozen: The names of the layers that are not trained.
      most_seconds: The longest utterance that it can train on.
      packs_rows: Whether a row of a batch may hold several utterances.
      attention_length: The length of a row at which attention costs as much as all the rest.
      labels_per_second: Those of quick English, for which a batch has room.
      joint_operations: A transducer's, in a step, for each pair of a position and a label.
      blank_bonus, temperature: As `softened` takes them.
    """

    front_end: FrontEnd
    tokenizer: TextCoder
    weight_shapes: PyTree
    frozen: tuple[str, ...]
    most_seconds: float = math.inf
    row_lengths: RowLengths
    packs_rows: bool = False
    attention_length: float
    labels_per_second: int = 20
    joint_operations: float = 0
    blank_bonus: float = 0.0
    temperature: float = 1.0

    def init(self, key: PRNGKeyArray) -> PyTree:
        """The weights before training, like `weight_shapes`."""

    def for_round(self, params: PyTree) -> PyTree:
        """The same weights, arranged as the model computes best. Its methods take either form."""
        return params

    def can_learn(self, targets: np.ndarray, positions: int) -> bool:
        """Whether audio of that length has room for these targets."""

    def loss(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Array, dict[str, Array]]:
        """An utterance's mean loss, and counts of the `frames` and of utterances `unaligned`."""

    def best_tokens(self, params: PyTree, batch: Batch) -> Int[Array, "rows length ..."]:
        """Decoding's part on the device."""

    def transcript(self, best_tokens: np.ndarray) -> str:
        """Decoding's part on the host, for the rows of one utterance, end to end."""

    def step_operations(self, rows: int, positions: int) -> float:
        """The floating-point operations in the matrix products of a step, less any joint's."""

    def require_independence_of_padding(self) -> None:
        """Refuses a model whose logits follow the padding, so that ε need not rest on shapes."""
        raise NotImplementedError


def softened(model: SpeechModel, logits: Array, blank: int) -> Array:
    """For its loss: with its bonus added to the blank's, and then divided by its temperature."""
    if model.blank_bonus:
        is_blank = jnp.arange(logits.shape[-1]) == blank
        logits += jax.lax.broadcast_to_rank(model.blank_bonus * is_blank, logits.ndim)
    return logits / model.temperature


def mean_loss(
    losses: Float[Array, " rows"], aligned: Bool[Array, " rows"], batch: Batch
) -> tuple[Array, dict[str, Array]]:
    """What `loss` returns, given each row's. Those with no alignment are left out and counted."""
    in_row = jnp.count_nonzero(batch.frames, axis=1)
    counted = jnp.where(aligned, in_row, 0).sum()
    metrics = {"unaligned": in_row.sum() - counted, "frames": batch.frames.sum()}
    return losses.sum() / jnp.maximum(counted, 1), metrics


def parameter_count(model: SpeechModel) -> int:
    return value_count(model.weight_shapes)


def trained_count(model: SpeechModel) -> int:
    layers = named_leaves(model.weight_shapes)
    return parameter_count(model) - sum(layers[name].size for name in model.frozen)
