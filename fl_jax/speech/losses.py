"""The losses as a user's own model takes them: with the blank first, and labels from 1."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fl_jax.speech import ctc, transducer


def ctc_loss(
    logits: Float[Array, "utterances positions tokens"],
    lengths: Int[Array, " utterances"],
    labels: Int[Array, "utterances labels"],
) -> Float[Array, " utterances"]:
    """Each utterance's −log p(labels | logits). One that is too short for its labels gets 0.

    Args:
      logits: The model's output, before the softmax. Token 0 is the blank.
      lengths: How many positions of each are real.
      labels: Those of `SpeechClients`: tokens from 1, and then padding of 0 or less.
    """
    real = jnp.arange(logits.shape[1])[None] < jnp.asarray(lengths)[:, None]
    return ctc.ctc_loss(logits, real, jnp.maximum(labels, 0), blank=0)[0]


def transducer_loss(
    logits: Float[Array, "utterances positions ..."],
    lengths: Int[Array, " utterances"],
    labels: Int[Array, "utterances labels"],
    durations: Sequence[int] | None = None,
    *,
    joint: Callable[[Array], Array] = lambda logits: logits,
) -> Float[Array, " utterances"]:
    """Each utterance's −log p(labels) under RNN-T or, with `durations`, TDT. With no path it is 0.

    Args:
      logits: [utterances, positions, labels + 1, outputs], before the softmax: at each position,
        after each number of labels. The outputs are the tokens, of which 0 is the blank, and then
        one for each duration.
      lengths: How many positions of each are real.
      labels: Tokens from 1, and then padding of 0 or less. One that has no logit gives NaN.
      durations: How many positions a token may last, such as (0, 1, 2, 3, 4).
      joint: Give it so that the logits are never held whole. `logits` is then the encoder's output,
        and `joint` turns one position of that, [utterances, width], into that position's logits.
    """
    timed = (
        () if durations is None or not len(durations) else transducer.require_durations(durations)
    )
    logits, lengths, labels = map(jnp.asarray, (logits, lengths, labels))
    given = (logits, jnp.minimum(lengths, logits.shape[1]), jnp.where(labels > 0, labels, -1))
    return transducer.transducer_loss(*given, blank=0, durations=timed, joint=joint)[0]
