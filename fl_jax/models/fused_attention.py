"""Attention in one kernel of cuDNN's, which never holds the scores in memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Heads = Float[Array, "rows positions heads width"]


def widest_head(device: Any) -> int:
    """That cuDNN can train on this device. It is 0 but for NVIDIA's GPUs from Ampere on."""
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not generation.isdecimal() or int(generation) < 8:
        return 0
    return 256 if generation == "9" else 128  # Only Hopper has wider ones.


def require_usable(dtype: str, head_width: int) -> None:
    if dtype != "bfloat16" or head_width % 8:
        raise ValueError("attention=cudnn needs bfloat16, and heads that are a multiple of 8 wide")


def by_lengths(
    query: Heads, key: Heads, value: Heads, lengths: Int[Array, " rows"] | None, is_causal: bool
) -> Heads:
    """Each query sees the first `lengths` keys of its row, or all. cuDNN skips the others."""
    count, query, options = query.shape[1], _even(query), {}
    if is_causal or lengths is not None:  # Then no query sees a key that is added.
        key, value = _even(key), _even(value)
    if lengths is not None:
        lengths = jnp.maximum(lengths, 1).astype("int32")  # Every query needs a key.
        # So that nothing rests on what cuDNN leaves in the gradient of a key that it skips.
        is_seen = (jnp.arange(key.shape[1])[None] < lengths[:, None])[..., None, None]
        key, value = jnp.where(is_seen, key, 0), jnp.where(is_seen, value, 0)
        # Both are made from `lengths`: under vmap, JAX needs the mapped axis in each.
        all_queries = 0 * lengths + query.shape[1]
        options = {"query_seq_lengths": all_queries, "key_value_seq_lengths": lengths}
    return _attend(query, key, value, is_causal=is_causal, **options)[:, :count]


def by_mask(
    query: Heads, key: Heads, value: Heads, seen: Bool[Array, "rows queries keys"]
) -> Heads:
    """For rows of several utterances, which lengths cannot describe."""
    count = seen.shape[1]
    extra = (0, count % 2)
    # Every query needs a key.
    mask = jnp.pad(seen, [(0, 0), extra, extra]) | jnp.eye(count + count % 2, dtype=bool)[None]
    # Under vmap, JAX takes a mask only if it has an entry for each head.
    mask = jnp.repeat(mask[:, None], query.shape[2], axis=1)
    return _attend(_even(query), _even(key), _even(value), mask=mask)[:, :count]


def _attend(query: Heads, key: Heads, value: Heads, **options: Any) -> Heads:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn", **options)


def _even(x: Heads) -> Heads:
    """JAX trains with cuDNN only on an even number of positions."""
    return jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)])
