"""The paper's recogniser: a transformer encoder from log-mel features to CTC logits."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from fl_jax.execution.sharding import with_rows_divided
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.models.nnx_model import NnxModel
from fl_jax.models.recognizer.architecture import Architecture
from fl_jax.models.recognizer.block_loop import run_kept_blocks
from fl_jax.models.recognizer.layers import (
    KEPT,
    KERNEL,
    STRIDE,
    Activations,
    Block,
    LayerNorm,
    Subsampling,
    activation_type,
    linear,
    position_encoding,
)
from fl_jax.models.selection import Selection
from fl_jax.models.speech_model import parameter_count
from fl_jax.performance import traced_performance
from fl_jax.speech.augment import SpecAugment, visible_features
from fl_jax.speech.batch import Batch, Timeline
from fl_jax.speech.draws import Seeds, derive, dropout, survives
from fl_jax.speech.features.log_mel import MELS, LogMel
from fl_jax.speech.tokenizer import Tokenizer
from fl_jax.trees.layers import layer_names
from fl_jax.trees.stacks import Stack, is_stack, stack_like

# Deeper models run their blocks in a loop, which compiles once but copies more.
_MOST_UNROLLED_BLOCKS = 4
_MATRIX_AFTER = {"attention_norm": "qkv", "mlp_norm": "up", "norm": "head"}


class RecognizerModel(NnxModel, CtcTraining):
    """A deep one loops over its blocks, and holds them stacked.

    Args:
      selection: The layers that will be trained. The default is all.
    """

    packs_rows = True

    def __init__(
        self,
        architecture: Architecture,
        augment: SpecAugment,
        tokenizer: Tokenizer,
        *,
        selection: Selection | None = None,
    ) -> None:
        build = functools.partial(Recognizer, architecture, augment, tokenizer.size)
        super().__init__(build, LogMel(STRIDE), tokenizer, selection)
        self._architecture, self.attention_length = architecture, 4 * architecture.size.width
        self._group_sizes = self._alike_blocks(selection or Selection())
        self.made_from = (architecture, augment, tokenizer.size, tokenizer.blank, self._group_sizes)

    def for_round(self, params: PyTree) -> PyTree:
        if self._architecture.size.blocks <= _MOST_UNROLLED_BLOCKS:
            return params
        groups = (None,) * len(self._group_sizes)
        return stack_like({**params, "blocks": Stack(groups, self._group_sizes)}, params)

    def logits(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None = None
    ) -> Float[Array, "rows positions tokens"]:
        graph = self._graph
        if not is_stack(params["blocks"]):
            params = self.for_round(jax.tree.map(jnp.asarray, params))
        if is_stack(blocks := params["blocks"]):
            graph, params = self._stacked_graph, params | {"blocks": dict(enumerate(blocks.groups))}
        return nnx.merge(graph, params)(batch.features, self.timeline(batch), key)

    def step_operations(self, rows: int, positions: int) -> float:
        """Dropped blocks do not count."""
        blocks, width, mlp = self._architecture.size
        convolution, block = KERNEL * MELS * 2 * width, 4 * width**2 + 2 * width * mlp
        rest = parameter_count(self) - convolution - blocks * block
        kept = blocks * (1 - self._architecture.layer_drop) * (block + 2 * positions * width)
        # Forward, and backward to weights and to inputs; the features need no gradient.
        return rows * positions * (4 * convolution + 6 * (kept + rest))

    def require_independence_of_padding(self) -> None:
        """It is built that way, and its tests hold it to that."""

    @functools.cached_property
    def _stacked_graph(self) -> nnx.GraphDef:
        """One block for each group. A graph holds no shapes, so it takes stacked tensors."""
        model: Any = nnx.merge(self._graph, self.weight_shapes)
        model.blocks, model.is_stacked = nnx.List(model.blocks[: len(self._group_sizes)]), True
        return nnx.graphdef(model)

    def _alike_blocks(self, selection: Selection) -> tuple[int, ...]:
        """The size of each loop. One computes a gradient for all of its blocks or for none."""
        names = layer_names(self.weight_shapes)
        frozen, local = set(self.frozen), selection.local_among(names)

        def roles(block: int) -> list[tuple[bool, bool]]:
            return [(x in frozen, x in local) for x in names if x.startswith(f"blocks.{block}.")]

        groups = itertools.groupby(range(self._architecture.size.blocks), key=roles)
        return tuple(len(list(blocks)) for _, blocks in groups)


class Recognizer(nnx.Module):
    """Each tensor of each block is a leaf of its own, and so a layer to clipping and to LAMB."""

    def __init__(
        self, architecture: Architecture, augment: SpecAugment, tokens: int, rngs: nnx.Rngs
    ) -> None:
        self.architecture, self.augment, width = architecture, augment, architecture.size.width
        self.front_end = Subsampling(architecture, rngs)
        blocks = (Block(architecture, rngs) for _ in range(architecture.size.blocks))
        # If `is_stacked`, there is one for each loop, whose tensors have an axis of blocks.
        self.blocks, self.is_stacked = nnx.List(blocks), False
        self.norm = LayerNorm(width, architecture.dtype, rngs)
        self.head = linear(architecture, rngs, width, tokens, bias=True)

    def __call__(
        self,
        features: Float[Array, "rows frames mels"],
        timeline: Timeline,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "rows positions tokens"]:
        """With a key it trains: SpecAugment, CAPE's shift, dropout and layer drop are on."""
        architecture, blocks = self.architecture, self.architecture.size.blocks
        seeds = None if key is None else Seeds.of(key, timeline)
        features = features.astype(activation_type(architecture.dtype))
        x = self.front_end(visible_features(features, timeline, self.augment, seeds))
        x = dropout(x, architecture.dropout, _dropout_seeds(seeds, blocks))
        x += position_encoding(architecture, timeline, None if seeds is None else seeds.shift)
        return with_rows_divided(self.head(self.norm(self._encode(x, timeline, seeds))))

    def _encode(self, x: Activations, timeline: Timeline, seeds: Seeds | None) -> Activations:
        layer_drop, blocks = self.architecture.layer_drop, self.architecture.size.blocks
        drops, kept = seeds is not None and layer_drop > 0, jnp.ones(blocks, bool)
        if seeds is not None and drops:
            kept = survives(derive(seeds.layer_drop, jnp.arange(blocks)), layer_drop)
        shared = (timeline, seeds)
        # Only the dearest values are kept for the backward pass, and the rest is computed again. A
        # loop copies all that it keeps, and attention's scores would crowd clients out of a chunk.
        remat = self.architecture.remat
        policy = None if remat else jax.checkpoint_policies.save_only_these_names(KEPT)

        if not self.is_stacked:
            apply: Any = functools.partial(_apply_block, 0)
            places: Sequence[Array | int] = range(blocks)
            if traced_performance().blocks_share_kernels:
                apply = _apply_block_traced_once
                if seeds is not None and self.architecture.dropout:
                    places, stored = _opaque((list(places), seeds.dropout))
                    shared = (timeline, seeds._replace(dropout=stored))
            if remat or traced_performance().checkpoint_every_block:
                apply = jax.checkpoint(apply, policy=policy)
            for number, (place, block) in enumerate(zip(places, self.blocks, strict=True)):
                run = functools.partial(apply, block, place=place, shared=shared)
                x = jax.lax.cond(kept[number], run, lambda x: x, x) if drops else run(x)
            return x
        end = 0
        for stack in self.blocks:
            start, end = end, end + stack.qkv.kernel.shape[0]
            apply = functools.partial(_apply_block, start)
            apply = jax.checkpoint(apply, policy=policy, prevent_cse=False)
            x = run_kept_blocks(apply, stack, x, kept[start:end], shared)
        return x


def _apply_block(
    first: int, block: Block, x: Activations, place: Array | int, shared: PyTree
) -> Activations:
    timeline, seeds = shared
    return block(x, timeline, _dropout_seeds(seeds, first + place))


_apply_block_traced_once = jax.jit(functools.partial(_apply_block, 0))


def _opaque(values: PyTree) -> PyTree:
    """The same integers, but hidden from XLA, so that the kernels which read them are all alike.

    For a CPU it sees through an `optimization_barrier`, a loop of one turn, and an unchanged value.
    """
    values = jax.tree.map(jnp.asarray, values)
    others = jax.tree.map(lambda x: jnp.full_like(x, jnp.iinfo(x.dtype).max), values)
    return jax.lax.fori_loop(0, 2, lambda *_: values, others)


def _dropout_seeds(seeds: Seeds | None, place: Array | int) -> Array | None:
    return None if seeds is None else derive(seeds.dropout, place)


def with_norms_shrunk(weights: Mapping[str, np.ndarray], factor: float) -> dict[str, np.ndarray]:
    """Moves scale between each pre-LayerNorm and the matrix after it, which changes no output.

    A norm's gradient grows by `factor` and its matrix's shrinks by it.
    """

    def scale(name: str) -> float:
        module = name.split(".")[-2]
        # The head's bias is added after its matrix.
        if module in _MATRIX_AFTER.values() and name != "head.bias":
            return factor
        return 1 / factor if module in _MATRIX_AFTER else 1

    return {name: x * np.float32(scale(name)) for name, x in weights.items()}
