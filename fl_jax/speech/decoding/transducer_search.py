"""Greedy decoding of RNN-T and TDT, for a whole batch in one loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree


class _Progress(NamedTuple):
    """Of each row: its position, its symbols there, and the predictor's output and state."""

    position: Array
    symbols: Array
    predicted: tuple[Array, PyTree]
    tokens: Array


def greedy(
    heard: Float[Array, "rows positions width"],
    lengths: Int[Array, " rows"],
    *,
    predict: Callable[[Array, Any], tuple[Array, PyTree]],
    joint: Callable[[Array, Array], Array],
    blank: int,
    durations: tuple[int, ...],
    most_symbols: int,
) -> Int[Array, "rows positions most_symbols"]:
    """The tokens that are written at each position, and then blanks.

    Each row moves at its own pace, so the loop has as many turns as the slowest row has choices.

    Args:
      predict: From tokens [rows, 1] and a state, or None at first, to its output and next state.
      joint: From a position and that output to the logits of the tokens, and then of `durations`.
    """
    rows, positions, _ = heard.shape
    row = jnp.arange(rows)

    def advance(now: _Progress) -> _Progress:
        said, state = now.predicted
        logits = joint(heard[row, jnp.minimum(now.position, positions - 1)], said[:, 0])
        for_tokens, for_durations = jnp.split(logits, [logits.shape[1] - len(durations)], axis=1)
        token = jnp.where(now.position < lengths, for_tokens.argmax(axis=1), blank)
        is_label = token != blank
        step = jnp.array(durations)[for_durations.argmax(axis=1)] if durations else 0
        step = jnp.maximum(step, ~is_label | (now.symbols + 1 == most_symbols))

        def where_written(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(is_label, range(1, new.ndim)), new, old)

        def after_labels() -> PyTree:
            return jax.tree.map(where_written, predict(token[:, None], state), now.predicted)

        return _Progress(
            now.position + step,
            jnp.where(step > 0, 0, now.symbols + 1),
            jax.lax.cond(is_label.any(), after_labels, lambda: now.predicted),
            now.tokens.at[row, now.position, now.symbols].set(token, mode="drop"),
        )

    zeros, blanks = jnp.zeros(rows, int), jnp.full((rows, positions, most_symbols), blank, int)
    start = _Progress(zeros, zeros, predict(blanks[:, 0, :1], None), blanks)
    return jax.lax.while_loop(lambda now: (now.position < lengths).any(), advance, start).tokens
