"""The loss of RNN-T (arXiv:1211.3711) and of TDT (arXiv:2304.06795), with its own gradient.

A path runs over nodes (t, u): t positions are heard, and u labels written. A blank moves t on, and
a label moves u on by one. In RNN-T, a blank lasts one position and a label none. In TDT the model
also chooses how long each lasts. A path ends with a blank that lands just past the last position.

Every arc raises t + u. So the nodes are kept by that sum, their diagonal, and each step of the
recursion takes a whole diagonal.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fl_jax.performance import traced_performance
from fl_jax.speech.ctc import IMPOSSIBLE, log_sum

_LONGEST_DURATION = 64

Move = tuple[int, int]  # How far an arc goes: in diagonals, and in labels.
Arcs = Float[Array, "moves rows diagonals labels+1"]  # Log-probabilities, by the node they leave.
Nodes = Float[Array, "rows diagonals labels+1"]


def require_durations(durations: Sequence[int]) -> tuple[int, ...]:
    allowed = set(range(_LONGEST_DURATION + 1)).intersection(durations)
    if len(allowed) < len(durations) or not any(allowed):
        raise ValueError(
            f"durations must be distinct whole numbers from 0 to {_LONGEST_DURATION}, with one "
            f"above 0; got {list(durations)}"
        )
    return tuple(map(int, durations))


def transducer_loss(
    heard: Float[Array, "rows positions ..."],
    lengths: Int[Array, " rows"],
    labels: Int[Array, "rows labels"],
    blank: int,
    durations: tuple[int, ...] = (),
    joint: Callable[[Array], Float[Array, "rows labels+1 outputs"]] = lambda logits: logits,
) -> tuple[Float[Array, " rows"], Bool[Array, " rows"]]:
    """Each row's −log p(labels), and whether any path exists. One with none has loss 0.

    Args:
      labels: Padded with negative numbers.
      joint: From one position of `heard` to the logits of the tokens, and then of `durations`. They
        are made for a few positions at a time, and again in the backward pass.
    """
    rows, positions = heard.shape[:2]
    logits = jax.eval_shape(joint, jax.ShapeDtypeStruct((rows, *heard.shape[2:]), heard.dtype))
    if logits.shape[:-1] != (rows, labels.shape[1] + 1) or lengths.shape != (rows,):
        raise ValueError(
            f"labels {labels.shape} need lengths ({rows},) and, at each position, logits "
            f"({rows}, {labels.shape[1] + 1}, tokens); got {lengths.shape} and {logits.shape}"
        )
    following = jnp.pad(jnp.maximum(labels, 0), [(0, 0), (0, 1)])
    counts = jnp.count_nonzero(labels >= 0, axis=1)

    @jax.checkpoint
    def chances(position: Array) -> tuple[Array, Array, Array]:
        return _chances(joint(position), following, blank, len(durations))

    at_once = max(traced_performance().joint_values // logits.size, 1)
    by_position = jax.lax.map(chances, heard.swapaxes(0, 1), batch_size=min(at_once, positions))
    of_blank, of_label, of_lasting = (x.swapaxes(0, 1) for x in by_position)
    arcs, moves = _arcs(of_blank, of_label, of_lasting, lengths, counts, durations)
    loss = _negative_log_likelihood(moves, arcs, lengths + counts, counts)
    aligned = ~(loss > -IMPOSSIBLE / 2)  # NaN is a fault to report, not a missing path.
    return jnp.where(aligned, loss, 0), aligned


def _chances(logits: Array, following: Array, blank: int, timed: int) -> tuple[Array, Array, Array]:
    """The log-probabilities of the blank, of the following label, and of each duration."""
    logits = logits.astype(jnp.promote_types(logits.dtype, "float32"))
    tokens, lasting = jnp.split(logits, [logits.shape[-1] - timed], axis=-1)
    total = jax.nn.logsumexp(tokens, axis=-1)
    # As a sum, whose gradient fuses with the softmax's. A gather's would be a scatter.
    is_label = jnp.arange(tokens.shape[-1])[None, None] == following[..., None]
    label = jnp.where(is_label, tokens, 0).sum(axis=-1)
    label = jnp.where(following < tokens.shape[-1], label, jnp.nan)
    lasting = jax.nn.log_softmax(lasting) if timed else jnp.zeros_like(total)[..., None]
    return tokens[..., blank] - total, label - total, lasting


def _arcs(
    blank: Float[Array, "rows positions labels+1"],
    label: Float[Array, "rows positions labels+1"],
    lasting: Float[Array, "rows positions labels+1 durations"],
    lengths: Array,
    counts: Array,
    durations: tuple[int, ...],
) -> tuple[Arcs, tuple[Move, ...]]:
    """Those that leave a row's own lattice are impossible."""
    t, u = jnp.arange(blank.shape[1])[None, :, None], jnp.arange(blank.shape[2])[None, None]
    end, last = lengths[:, None, None], counts[:, None, None]
    arcs: dict[Move, Array] = {}
    for number, duration in enumerate(durations or [1]):
        if duration:
            is_allowed = (t + duration < end + (u == last)) & (u <= last)
            arcs[duration, 0] = jnp.where(is_allowed, blank + lasting[..., number], IMPOSSIBLE)
    for number, duration in enumerate(durations or [0]):
        is_allowed = (t + duration < end) & (u < last)
        arcs[duration + 1, 1] = jnp.where(is_allowed, label + lasting[..., number], IMPOSSIBLE)
    return _by_diagonal(jnp.stack(list(arcs.values()))), tuple(arcs)


def _by_diagonal(x: Float[Array, "moves rows positions labels+1"]) -> Arcs:
    """In rows that are one shorter, each label's positions begin one later."""
    *leading, positions, states = x.shape
    diagonals = positions + states
    padded = jnp.pad(x.mT, [(0, 0)] * 3 + [(0, states + 1)], constant_values=IMPOSSIBLE)
    flat = padded.reshape(*leading, -1)[..., : states * diagonals]
    return flat.reshape(*leading, states, diagonals).mT


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _negative_log_likelihood(moves: tuple[Move, ...], arcs: Arcs, *end: Array) -> Array:
    return _forward_backward(moves, arcs, *end)[0]


def _forward_backward(
    moves: tuple[Move, ...], arcs: Arcs, last_diagonal: Array, last_label: Array
) -> tuple[Array, Arcs]:
    """The loss and its gradient, which is minus each arc's posterior."""
    _, rows, diagonals, states = arcs.shape
    diagonal, label = jnp.arange(diagonals)[None, :, None], jnp.arange(states)[None, None]
    is_end = (diagonal == last_diagonal[:, None, None]) & (label == last_label[:, None, None])
    is_start = jnp.broadcast_to((diagonal == 0) & (label == 0), is_end.shape)
    arriving = jnp.stack([_moved(own, *move) for own, move in zip(arcs, moves, strict=True)])

    # Backward is forward on the mirrored lattice, so one loop computes both.
    reached = _paths(
        jnp.concatenate([arriving, arcs[..., ::-1, ::-1]], axis=1),
        jnp.concatenate([is_start, is_end[:, ::-1, ::-1]]),
        moves,
    )
    before, after = reached[:rows], reached[rows:, ::-1, ::-1]
    total = after[:, :1, :1]
    through = jnp.stack([before + _moved(after, -far, -up) - total for far, up in moves]) + arcs
    has_path = total[None] > IMPOSSIBLE / 2
    return -total[:, 0, 0], -jnp.where(has_path, jnp.exp(through), 0)


def _paths(arriving: Arcs, is_source: Bool[Array, "..."], moves: tuple[Move, ...]) -> Nodes:
    """The log-probability of all paths from the source to each node."""
    _, rows, _, states = arriving.shape

    # The latest diagonals come first. Each starts with an impossible node, so shifts are slices.
    def advance(latest: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        arcs, is_source = inputs
        ways = (latest[far - 1, :, 1 - up : 1 - up + states] for far, up in moves)
        reached = log_sum(*(way + arc for way, arc in zip(ways, arcs, strict=True)))
        reached = jnp.where(is_source, 0, jnp.maximum(reached, IMPOSSIBLE))
        padded = jnp.pad(reached, [(0, 0), (1, 0)], constant_values=IMPOSSIBLE)
        return jnp.concatenate([padded[None], latest[:-1]]), reached

    none = jnp.full((max(far for far, _ in moves), rows, states + 1), IMPOSSIBLE, arriving.dtype)
    each = (jnp.moveaxis(arriving, 2, 0), is_source.swapaxes(0, 1))
    unroll = traced_performance().ctc_unroll
    return jax.lax.scan(advance, none, each, unroll=unroll)[1].swapaxes(0, 1)


def _moved(x: Nodes, diagonals: int, labels: int) -> Nodes:
    def shifted(x: Array, count: int, axis: int) -> Array:
        widths, most = [(0, 0, 0)] * x.ndim, x.shape[axis]
        count = max(min(count, most), -most)
        widths[axis] = (count, -count, 0)
        return jax.lax.pad(x, jnp.asarray(IMPOSSIBLE, x.dtype), widths)

    return shifted(shifted(x, diagonals, 1), labels, 2)


_negative_log_likelihood.defvjp(
    _forward_backward,
    lambda moves, gradient, scale: (gradient * scale[None, :, None, None], None, None),
)
