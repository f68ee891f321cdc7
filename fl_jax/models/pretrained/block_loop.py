"""A network's blocks as one loop, which an accelerator compiles once however deep it is."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fl_jax.models.pretrained.layers import PRODUCT, WIDE_PRODUCT

# The MLPs' products take four times what the blocks' inputs do. Past this, they are computed again.
_MOST_INPUT_BYTES = 1.5e9

# (a block, its input, its place among the blocks of the loop) -> its output
BlockFn = Callable[[Any, Array, Array], Array]


def loop_over(blocks: Sequence[Any], apply: BlockFn, x: Array, *, remat: bool) -> Array:
    """The blocks must be frozen alike: a loop computes a gradient for all of them or for none.

    The backward pass keeps only the products with weights, or with `remat` only each block's
    input. Attention's scores are computed again: Whisper's would take most of a GPU's memory.
    """

    def stacked(*tensors: Array) -> Array:
        """A matrix is used in the input's type, so this copy serves as its conversion too."""
        stack = jnp.stack(tensors)
        return stack.astype(x.dtype) if tensors[0].ndim > 1 else stack

    def turn(x: Array, block_and_place: tuple[Any, Array]) -> tuple[Array, None]:
        block, place = block_and_place
        return apply(block, x, place), None

    has_room = len(blocks) * x.nbytes <= _MOST_INPUT_BYTES
    kept = [] if remat else [PRODUCT, WIDE_PRODUCT] if has_room else [PRODUCT]
    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    each = (jax.tree.map(stacked, *blocks), jnp.arange(len(blocks)))
    return jax.lax.scan(jax.checkpoint(turn, policy=policy, prevent_cse=False), x, each)[0]
