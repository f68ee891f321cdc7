"""The paper's recogniser as a `SpeechModel`."""

import functools
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from fl_jax.models.ctc_model import CtcModel
from fl_jax.models.recognizer.architecture import Architecture
from fl_jax.models.recognizer.layers import KERNEL, STRIDE
from fl_jax.models.recognizer.network import MOST_UNROLLED_BLOCKS, Recognizer
from fl_jax.models.selection import Selection
from fl_jax.models.speech_model import parameter_count
from fl_jax.speech.augment import SpecAugment
from fl_jax.speech.batch import Batch
from fl_jax.speech.features.log_mel import MELS, LogMel
from fl_jax.speech.tokenizer import Tokenizer
from fl_jax.trees.layers import layer_names
from fl_jax.trees.stacks import Stack, is_stack, stack_like


class RecognizerModel(CtcModel):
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
        cuts = (
            _changes_in_training(build, selection)
            if selection and (selection.train or selection.freeze or selection.local)
            else []
        )
        super().__init__(functools.partial(build, cuts=cuts), LogMel(STRIDE), tokenizer, selection)
        self._architecture, self.attention_length = architecture, 4 * architecture.size.width
        self._group_sizes = tuple(np.diff([0, *cuts, architecture.size.blocks]).tolist())
        self.made_from = (architecture, augment, tokenizer.size, tokenizer.blank, cuts)

    def for_round(self, params: PyTree) -> PyTree:
        is_deep = self._architecture.size.blocks > MOST_UNROLLED_BLOCKS
        return self.stacked(params) if is_deep else params

    def stacked(self, params: PyTree) -> PyTree:
        groups = (None,) * len(self._group_sizes)
        return stack_like({**params, "blocks": Stack(groups, self._group_sizes)}, params)

    def logits(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None = None
    ) -> Float[Array, "rows positions tokens"]:
        graph = self._graph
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


def _changes_in_training(build: Any, selection: Selection) -> list[int]:
    """The blocks whose frozen or local tensors are other than those of the block before."""
    shapes = nnx.to_pure_dict(nnx.state(nnx.eval_shape(lambda: build(nnx.Rngs(0)))))
    names = layer_names(shapes)
    frozen, local = set(selection.frozen(names)), selection.local_among(names)

    def roles(block: int) -> list[tuple[bool, bool]]:
        return [(x in frozen, x in local) for x in names if x.startswith(f"blocks.{block}.")]

    return [i for i in range(1, len(shapes["blocks"])) if roles(i) != roles(i - 1)]
