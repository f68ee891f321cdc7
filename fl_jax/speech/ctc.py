"""Connectionist temporal classification: the loss, with its own gradient, and greedy decoding."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from fl_jax.performance import traced_performance
from fl_jax.speech.batch import NO_LABEL, SEPARATOR

IMPOSSIBLE = -1e30
# On an accelerator the recursion takes this many positions at a time. That divides its launches by
# as much, for about nine times the arithmetic. Longer stretches cost too much in a wide chunk.
_STRETCH = 4
# There a loop's counter and copies are launches too, so a turn takes this many steps.
_UNROLLED = 4


def positions_needed(targets: np.ndarray) -> int:
    """The shortest input that can be aligned: a blank must part two equal labels."""
    return len(targets) + int(np.count_nonzero(targets[1:] == targets[:-1]))


def ctc_loss(
    logits: Float[Array, "rows positions tokens"],
    real: Bool[Array, "rows positions"],
    labels: Int[Array, "rows labels"],
    blank: int,
) -> tuple[Float[Array, " rows"], Bool[Array, " rows"]]:
    """Each row's −log p(labels | logits), and whether any alignment exists.

    A row with none has loss 0 and gradient 0. A row of several utterances is aligned as one, in
    which the gaps between them, and nothing else, emit SEPARATOR: its loss is the sum of theirs.
    """
    if real.shape != logits.shape[:2] or labels.shape[:-1] != logits.shape[:1]:
        raise ValueError(
            f"logits {logits.shape} do not fit the mask {real.shape} and the labels {labels.shape}"
        )
    labels = jnp.where(labels == NO_LABEL, blank, labels)
    log_probs = jax.nn.log_softmax(logits.astype(jnp.promote_types(logits.dtype, "float32")))
    # A blank before, between and after the labels.
    states = jax.lax.pad(labels, jnp.asarray(blank, labels.dtype), [(0, 0, 0), (1, 1, 1)])
    loss = _negative_log_likelihood(blank, log_probs, real, states)
    aligned = ~(loss > -IMPOSSIBLE / 2)  # NaN is a fault to report, not a missing alignment.
    return jnp.where(aligned, loss, 0), aligned


def collapse(best_tokens: np.ndarray, blank: int) -> list[int]:
    """Greedy decoding of each position's best token: merges repeats, then drops blanks."""
    return [token for token, _ in itertools.groupby(best_tokens.tolist()) if token != blank]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _negative_log_likelihood(blank: int, log_probs: Array, real: Array, states: Array) -> Array:
    return _forward_backward(blank, log_probs, real, states)[0]


def _forward_backward(
    blank: int, log_probs: Array, real: Array, states: Array
) -> tuple[Array, Array]:
    """The loss and its gradient, which is minus each token's posterior at each position."""
    rows, positions, tokens = log_probs.shape
    position = jnp.arange(positions)[None]
    live = position <= jnp.max(jnp.where(real, position, -1), axis=1, keepdims=True)
    last_state = 2 * jnp.count_nonzero(states != blank, axis=1)

    token_of_state = jax.nn.one_hot(states, tokens, dtype=log_probs.dtype)
    emitted = jnp.einsum("rpt,rst->rps", log_probs, token_of_state, precision="highest")
    allowed = real[..., None] != (states == SEPARATOR)[:, None]
    emitted = jnp.where(allowed, jnp.where(real[..., None], emitted, 0), IMPOSSIBLE)

    # Backward is forward on the mirrored problem, so one loop computes both.
    arriving = _arrivals(
        jnp.concatenate([emitted, emitted[:, ::-1, ::-1]]),
        jnp.concatenate([live, live[:, ::-1]]),
        jnp.concatenate([states, states[:, ::-1]]),
        jnp.concatenate([jnp.zeros_like(last_state), states.shape[1] - 1 - last_state]),
        blank,
    )
    through = arriving[:rows] + emitted + arriving[rows:, ::-1, ::-1]
    no_input = jnp.where(last_state == 0, 0, -IMPOSSIBLE)
    loss = jnp.where(live[:, 0], -jax.nn.logsumexp(through[:, 0], axis=-1), no_input)
    posterior = jnp.where(real[..., None], jax.nn.softmax(through), 0)
    return loss, -jnp.einsum("rps,rst->rpt", posterior, token_of_state, precision="highest")


def _arrivals(emitted: Array, live: Array, states: Array, first_state: Array, blank: int) -> Array:
    """The log-probability of all paths that arrive in each state, before it emits."""
    may_skip = (states != blank) & (states != _shifted(states, 2, blank))
    is_first = jnp.arange(states.shape[1])[None] == first_state[:, None]
    start = jnp.where(is_first, 0, IMPOSSIBLE).astype(emitted.dtype)
    by_stretches = traced_performance().ctc_by_stretches
    recurse = _stretch_by_stretch if by_stretches else _position_by_position
    return recurse(start, emitted.swapaxes(0, 1), live.T, may_skip).swapaxes(0, 1)


def _position_by_position(start: Array, emitted: Array, live: Array, may_skip: Array) -> Array:
    """`emitted`, `live` and the result have the positions first."""

    # The carry starts with two impossible states, so that its shifts are slices, which vectorise.
    def advance(paths: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        (emitted, live), stay = inputs, paths[..., 2:]
        skip = jnp.where(may_skip, paths[..., :-2], IMPOSSIBLE)
        arrived = log_sum(stay, paths[..., 1:-1], skip)
        return _after(2, jnp.where(live[..., None], arrived + emitted, stay), IMPOSSIBLE), arrived

    unroll = traced_performance().ctc_unroll
    return jax.lax.scan(advance, _after(2, start, IMPOSSIBLE), (emitted, live), unroll=unroll)[1]


def _stretch_by_stretch(start: Array, emitted: Array, live: Array, may_skip: Array) -> Array:
    """The same in few steps, since each costs an accelerator a launch however little it does.

    First, for all stretches at once, what each does to the paths. Then the paths at the start of
    each stretch, in turn. Last, the positions within all stretches at once.
    """
    positions, count = len(live), -(-len(live) // _STRETCH)

    def by_stretch(x: Array) -> Array:
        """From [positions, ...] to [positions of a stretch, stretches, ...]."""
        x = jnp.pad(x, [(0, count * _STRETCH - positions)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(count, _STRETCH, *x.shape[1:]).swapaxes(0, 1)

    emitted, live = by_stretch(emitted), by_stretch(live)

    def cross(paths: Array, moves: Array) -> tuple[Array, Array]:
        ways = (_shifted(paths, n, IMPOSSIBLE) + move for n, move in enumerate(moves))
        return log_sum(*ways), paths

    _, starts = jax.lax.scan(
        cross, start, _moves(emitted, live, may_skip).swapaxes(0, 1), unroll=_UNROLLED
    )
    arrivals = _position_by_position(starts, emitted, live, may_skip[None])
    return arrivals.swapaxes(0, 1).reshape(-1, *start.shape)[:positions]


def _moves(emitted: Array, live: Array, may_skip: Array) -> Array:
    """[n, stretches, rows, states]: the log-probability of ending there from n states before."""
    impossible = jnp.asarray(IMPOSSIBLE, emitted.dtype)
    moves = jnp.zeros((1, *emitted.shape[1:]), emitted.dtype)
    for own, is_live in zip(emitted[:, None], live[:, None], strict=True):
        # A position moves a path by two states at most.
        stay, step, skip = (
            jax.lax.pad(moves, impossible, [(n, 2 - n, 0), (0, 0, 0), (0, 0, 0), (n, -n, 0)])
            for n in range(3)
        )
        arrived = log_sum(stay, step, jnp.where(may_skip[None, None], skip, IMPOSSIBLE))
        moves = jnp.where(is_live[..., None], arrived + own, stay)
    return moves


def log_sum(*terms: Array) -> Array:
    top = functools.reduce(jnp.maximum, terms)
    return top + jnp.log(sum(jnp.exp(term - top) for term in terms))


def _after(count: int, x: Array, fill: float) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(count, 0)], constant_values=fill)


def _shifted(x: Array, count: int, fill: float) -> Array:
    widths = [(0, 0, 0)] * (x.ndim - 1) + [(count, -count, 0)]
    return jax.lax.pad(x, jnp.asarray(fill, x.dtype), widths)


_negative_log_likelihood.defvjp(
    _forward_backward, lambda blank, gradient, scale: (gradient * scale[:, None, None], None, None)
)
