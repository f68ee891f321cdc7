"""The recogniser: a transformer encoder from log-mel features to CTC logits."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from fl_jax.models.recognizer.architecture import Architecture
from fl_jax.models.recognizer.block_loop import BlockFn, run_kept_blocks
from fl_jax.models.recognizer.layer_norm import Activations
from fl_jax.models.recognizer.layers import (
    KEPT,
    Block,
    Subsampling,
    biased_linear,
    layer_norm,
    position_encoding,
)
from fl_jax.performance import traced_performance
from fl_jax.speech.augment import SpecAugment, visible_features
from fl_jax.speech.batch import Timeline
from fl_jax.speech.draws import Seeds, derive, dropout, survives

# Deeper models run their blocks in a loop, which compiles once but copies more.
MOST_UNROLLED_BLOCKS = 4


class Recognizer(nnx.Module):
    """Each tensor of each block is a leaf of its own, and so a layer to clipping and to LAMB.

    A new loop begins at each block in `cuts`. A loop computes a gradient for all of its blocks or
    for none, so blocks that are frozen differently belong in different loops.
    """

    def __init__(
        self,
        architecture: Architecture,
        augment: SpecAugment,
        tokens: int,
        rngs: nnx.Rngs,
        cuts: Sequence[int] = (),
    ) -> None:
        self.architecture, self.augment, self.cuts = architecture, augment, tuple(cuts)
        self.front_end = Subsampling(architecture, rngs)
        blocks = (Block(architecture, rngs) for _ in range(architecture.size.blocks))
        # If `is_stacked`, there is one for each loop, whose tensors have an axis of blocks.
        self.blocks, self.is_stacked = nnx.List(blocks), False
        self.norm = layer_norm(architecture, rngs)
        self.head = biased_linear(architecture.size.width, tokens, architecture, rngs)

    def __call__(
        self,
        features: Float[Array, "rows frames mels"],
        timeline: Timeline,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "rows positions tokens"]:
        """With a key it trains: SpecAugment, CAPE's shift, dropout and layer drop are on."""
        architecture, blocks = self.architecture, self.architecture.size.blocks
        seeds = None if key is None else Seeds.of(key, timeline)
        features = features.astype(architecture.dtype)
        x = self.front_end(visible_features(features, timeline, self.augment, seeds))
        x = dropout(x, architecture.dropout, _dropout_seeds(seeds, blocks))
        x += position_encoding(architecture, timeline, None if seeds is None else seeds.shift)
        return self.head(self.norm(self._encode(x, timeline, seeds)))

    def _encode(self, x: Activations, timeline: Timeline, seeds: Seeds | None) -> Activations:
        layer_drop, blocks = self.architecture.layer_drop, self.architecture.size.blocks
        drops, kept = seeds is not None and layer_drop > 0, jnp.ones(blocks, bool)
        if seeds is not None and drops:
            kept = survives(derive(seeds.layer_drop, jnp.arange(blocks)), layer_drop)
        shared = (timeline, seeds)
        apply: BlockFn
        # Only the dearest values are kept for the backward pass, and the rest is computed again. A
        # loop copies all that it keeps, and attention's scores would crowd clients out of a chunk.
        remat = self.architecture.remat
        policy = None if remat else jax.checkpoint_policies.save_only_these_names(KEPT)

        if not self.is_stacked and blocks <= MOST_UNROLLED_BLOCKS:
            apply = functools.partial(_apply_block, 0)
            if remat or traced_performance().checkpoint_every_block:
                apply = jax.checkpoint(apply, policy=policy)
            for place, block in enumerate(self.blocks):
                run = functools.partial(_with_input, apply, block, place, shared)
                x = jax.lax.cond(kept[place], run, lambda x: x, x) if drops else run(x)
            return x
        for loop, (start, end) in enumerate(itertools.pairwise((0, *self.cuts, blocks))):
            apply = functools.partial(_apply_block, start)
            apply = jax.checkpoint(apply, policy=policy, prevent_cse=False)
            stack = self.blocks[loop] if self.is_stacked else _stacked(self.blocks[start:end])
            x = run_kept_blocks(apply, stack, x, kept[start:end], shared)
        return x


def _apply_block(
    first: int, block: Block, x: Activations, place: Array | int, shared: PyTree
) -> Activations:
    timeline, seeds = shared
    return block(x, timeline, _dropout_seeds(seeds, first + place))


def _with_input(apply: BlockFn, block: Block, place: int, shared: PyTree, x: Array) -> Array:
    return apply(block, x, place, shared)


def _dropout_seeds(seeds: Seeds | None, place: Array | int) -> Array | None:
    return None if seeds is None else derive(seeds.dropout, place)


def _stacked(blocks: Sequence[Block]) -> Block:
    return jax.tree.map(lambda *tensors: jnp.stack(tensors), *blocks)
