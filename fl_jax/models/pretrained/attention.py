"""Multi-head attention, for all the pretrained networks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fl_jax.models import fused_attention
from fl_jax.models.pretrained.layers import Context, Linear
from fl_jax.models.products import product
from fl_jax.performance import traced_performance

Heads = Float[Array, "heads rows positions width"]
Memory = tuple[Heads, Heads]  # The keys and values.

# Past this many for one head, a CPU is twice as fast if it takes the heads in turn.
_MOST_SCORES_IN_CACHE = 500**2
# Finite, so that a row of padding alone gives no NaN.
_UNSEEN = -1e30


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, *, key_bias: bool) -> None:
        self.heads, self.head_width = heads, head_width(width, heads)
        self.q_proj, self.k_proj = Linear(width, width), Linear(width, width, bias=key_bias)
        self.v_proj, self.out_proj = Linear(width, width), Linear(width, width)

    def memory(self, source: Array) -> Memory:
        return by_head(self.k_proj(source), self.heads), by_head(self.v_proj(source), self.heads)

    def __call__(
        self, x: Array, context: Context, memory: Memory | None = None, *, is_causal: bool = False
    ) -> Array:
        """Without a `memory`, `x` attends to itself."""
        memory, lengths = memory or self.memory(x), context.lengths
        heads = (by_head(self.q_proj(x), self.heads), *memory)
        if context.is_fused and traced_performance().cudnn:
            query, key, value = (jnp.moveaxis(part, 0, 2) for part in heads)
            attended = fused_attention.by_lengths(query, key, value, lengths, is_causal)
            return self.out_proj(attended.reshape(x.shape))
        return self.out_proj(attend(heads, lengths, is_causal=is_causal))


def head_width(width: int, heads: int) -> int:
    if width % heads:
        raise ValueError(f"its width of {width} is no multiple of its {heads} heads")
    return width // heads


def by_head(x: Float[Array, "rows positions channels"], heads: int) -> Heads:
    return jnp.moveaxis(x.reshape(*x.shape[:2], heads, -1), 2, 0)


def attend(
    heads: tuple[Heads, Heads, Heads],
    lengths: Int[Array, " rows"] | None,
    *,
    is_causal: bool = False,
    bias: Callable[..., Array] | None = None,
    own: tuple[Array, ...] = (),
) -> Float[Array, "rows positions channels"]:
    """A query sees its row's first `lengths` keys and, if `is_causal`, none after its own.

    Args:
      heads: The queries, keys and values.
      bias: From one head's scaled queries, and its part of `own`, to what is added to its scores.
      own: Arrays that have the heads first.
    """
    (_, rows, query_count, _), key_count, dtype = heads[0].shape, heads[1].shape[2], heads[0].dtype

    def one_head(head: tuple[Array, ...]) -> Array:
        queries, keys, values, *more = head
        queries *= queries.shape[-1] ** -0.5
        scores = product("rqc,rkc->rqk", queries, keys)
        scores = scores.astype(jnp.promote_types(dtype, jnp.float32))
        if bias is not None:
            scores += bias(queries, *more)
        if lengths is not None:
            is_seen = jnp.arange(key_count)[None, None] < lengths[:, None, None]
            scores = jnp.where(is_seen, scores, _UNSEEN)
        if is_causal:
            scores = jnp.where(jnp.tri(query_count, dtype=bool)[None], scores, _UNSEEN)
        shares = jax.nn.softmax(scores).astype(dtype)
        return product("rqk,rkc->rqc", shares, values).astype(dtype)

    is_large = query_count * key_count > _MOST_SCORES_IN_CACHE
    in_turn = is_large and traced_performance().cache_sized_pieces
    each = (*heads, *own)
    attended = jax.lax.map(one_head, each) if in_turn else jax.vmap(one_head)(each)
    return jnp.moveaxis(attended, 0, 2).reshape(rows, query_count, -1)
