"""What the public models share as a `SpeechModel`: an encoder that can be cut.

The stages before the lowest trained layer are the prefix. It has no dropout and never changes, so
its output can be computed once, and `after_prefix` is the model that takes that for its features.
"""

import abc
import copy
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from fl_jax.errors import UsageError
from fl_jax.models import adapters, fused_attention
from fl_jax.models.pretrained.attention import Attention
from fl_jax.models.pretrained.block_loop import loop_over
from fl_jax.models.pretrained.checkpoint import CONFIG, Checkpoint
from fl_jax.models.pretrained.layers import Context, Linear, Stage
from fl_jax.models.selection import Selection
from fl_jax.performance import traced_performance
from fl_jax.speech.batch import Batch, Timeline
from fl_jax.speech.draws import Seeds
from fl_jax.speech.features.front_end import FrontEnd
from fl_jax.speech.features.stored_features import StoredFeatures
from fl_jax.trees.layers import from_named_leaves, named_leaves

Weights = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Tuning:
    """How a checkpoint is trained.

    Attributes:
      selection: None where nothing is trained.
      dropout: On each branch's output, after the prefix.
      blank_bonus, temperature: A CTC loss adds the first to the blank's logit, and then divides
        all logits by the second.
    """

    selection: Selection | None = dataclasses.field(default_factory=Selection)
    dropout: float = 0.0
    dtype: str = "float32"
    remat: bool = False
    fused_attention: bool = False
    blank_bonus: float = 0.0
    temperature: float = 1.0


class PretrainedModel(abc.ABC):
    """Its weights are {name: array}. `network` has `stages()`, and holds shapes alone."""

    packs_rows = False

    def __init__(
        self, checkpoint: Checkpoint, network: Any, front_end: FrontEnd, tuning: Tuning
    ) -> None:
        self.checkpoint, self.front_end, self._tuning = checkpoint, front_end, tuning
        modules = {".".join(map(str, path)): x for path, x in nnx.iter_modules(network)}
        self.matrices: dict[str, tuple[int, int]] = {}
        for name, module in modules.items():
            if isinstance(module, Linear):
                self.matrices[f"{name}.weight"] = module.weight.shape[::-1]
                if (factor := checkpoint.weights.get(name + adapters.RANDOM_FACTOR)) is not None:
                    module.add_adapter(rank=factor.shape[1])
            if isinstance(module, Attention) and tuning.fused_attention:
                fused_attention.require_usable(tuning.dtype, module.head_width)
        self._graph, state = nnx.split(network)
        self._tree = nnx.to_pure_dict(state)
        self.weight_shapes = self._all_shapes = named_leaves(self._tree)
        self._check_weights()
        names = list(self.weight_shapes)
        never = set(filter(self._is_fixed, names))
        self.frozen = tuning.selection.frozen(names, never) if tuning.selection else tuple(names)

        name_of, stages = {id(module): name for name, module in modules.items()}, network.stages()
        in_stages = [tuple(f"{name_of[id(x)]}." for x in stage.modules) for stage in stages]
        self._layers_of_stages = [[n for n in names if n.startswith(own)] for own in in_stages]
        self._widths = [stage.width for stage in stages]
        is_trained = [not set(own) <= set(self.frozen) for own in self._layers_of_stages]
        self.prefix_stages, self._first_stage = [*is_trained, True].index(True), 0
        if self.prefix_stages and stages[self.prefix_stages - 1].is_cheap:
            self.prefix_stages -= 1  # So runs share a cache, whether or not they train that stage.

    @abc.abstractmethod
    def _is_fixed(self, name: str) -> bool:
        """Whether no run may train this layer."""

    @abc.abstractmethod
    def _marks_of_features(self, batch: Batch) -> Shaped[Array, "rows positions"]:
        """What the later stages need to know of the front end's output: where it is real."""

    @property
    def made_from(self) -> object:
        """All that a trace sees of it. The weights are arguments, and a cache's folder is not."""
        settings = (self.checkpoint.config, self.checkpoint.preprocessor, self._tuning)
        return settings, self._all_shapes, self.frozen, self._first_stage, self._special_tokens

    @property
    @abc.abstractmethod
    def _special_tokens(self) -> object:
        """What the loss and decoding know of the vocabulary."""

    def init(self, key: PRNGKeyArray) -> dict[str, np.ndarray]:
        return {name: self.checkpoint.weights[name] for name in self.weight_shapes}

    def for_round(self, params: Weights) -> Weights:
        """Frozen matrices are converted here once, and not in every step."""
        fixed = self.matrices.keys() & set(self.frozen)
        return {
            name: x.astype(jnp.dtype(self._tuning.dtype), copy=False) if name in fixed else x
            for name, x in params.items()
        }

    def require_independence_of_padding(self) -> None:  # noqa: B027
        """It is built that way, and its tests hold it to that."""

    def real(self, batch: Batch) -> Bool[Array, "rows positions"]:
        """The positions of the encoder's output that are not padding."""
        return self._marks(batch) > 0

    def prefix_weights(self) -> dict[str, np.ndarray]:
        stages = self._layers_of_stages[: self.prefix_stages]
        return {name: self.checkpoint.weights[name] for layers in stages for name in layers}

    def prefix_digest(self) -> str:
        """It stands for all that the prefix's output depends on, but the audio."""
        config = self.checkpoint.config
        above = ("vocab_size", "num_hidden_layers", "architectures")
        settings = sorted((k, v) for k, v in config.items() if k not in above and "token" not in k)
        arithmetic = (self._tuning.dtype, self._tuning.fused_attention)
        digest = hashlib.sha256(repr((settings, self.front_end, arithmetic)).encode())
        for name, array in self.prefix_weights().items():
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def prefix(self, params: Weights, batch: Batch) -> Float[Array, "rows positions channels"]:
        """The features of `after_prefix`. The last channel has `_marks`."""
        x, _ = self._encode(self._network(params), batch, None, until=self.prefix_stages)
        marks = self._marks(batch)[..., None]
        return jnp.concatenate([x, marks], axis=-1, dtype=StoredFeatures.dtype)

    def after_prefix(self, folder: Path) -> Self:
        rest, behind = copy.copy(self), self.prefix_weights()
        rest._first_stage = self.prefix_stages
        channels = self._widths[self.prefix_stages - 1] + 1
        rest.front_end = StoredFeatures(self.front_end, channels, folder)
        rest.weight_shapes = {k: x for k, x in self.weight_shapes.items() if k not in behind}
        rest.frozen = tuple(name for name in self.frozen if name not in behind)
        return rest

    def _marks(self, batch: Batch) -> Shaped[Array, "rows positions"]:
        return batch.features[..., -1] if self._first_stage else self._marks_of_features(batch)

    def _network(self, params: Weights) -> Any:
        """Stages that will not run keep their shapes, in place of weights."""
        weights = self._all_shapes | {name: jnp.asarray(x) for name, x in params.items()}
        return nnx.merge(self._graph, from_named_leaves(self._tree, weights))

    def _encode(
        self, network: Any, batch: Batch, key: PRNGKeyArray | None, until: int | None = None
    ) -> tuple[Array, Array]:
        """The output of the stages, and which of its positions are real."""
        x = batch.features[..., :-1] if self._first_stage else batch.features
        x, real = jnp.asarray(x, self._tuning.dtype), self.real(batch)
        plain = training = self._context(batch, real)
        if key is not None and self._tuning.dropout:
            seeds = Seeds.of(key, Timeline.of(batch, self.front_end.stride)).dropout
            training = plain._replace(dropout=self._tuning.dropout, seeds=seeds)
        stages = network.stages()[:until]
        cut = min(self.prefix_stages, len(stages))
        x = self._run_stages(network, range(self._first_stage, cut), x, plain)
        return self._run_stages(network, range(cut, len(stages)), x, training), plain.real

    def _context(self, batch: Batch, real: Array) -> Context:
        frames = jnp.asarray(batch.frames[:, 0])
        return Context(frames, jnp.asarray(real), is_fused=self._tuning.fused_attention)

    def _run_stages(self, network: Any, numbers: range, x: Array, context: Context) -> Array:
        """An accelerator loops over like blocks. A CPU would spend its time slicing weights."""
        stages, blocks = network.stages(), network.encoder.layers
        performance = traced_performance()
        loops = performance.loop_over_like_blocks
        block_of = _whole_blocks(stages, blocks, numbers) if loops else {}

        def loop_kind(number: int) -> object:
            return number in block_of and self._block_kind(f"encoder.layers.{block_of[number]}.")

        for is_loop, group in itertools.groupby(numbers, key=loop_kind):
            run = list(group)
            if is_loop:
                alike = blocks[block_of[run[0]] : block_of[run[-1]] + 1]
                apply = functools.partial(_apply_block, context, run[0])
                x = loop_over(alike, apply, x, remat=self._tuning.remat)
                continue
            for number in run:
                stage_fn = stages[number].apply
                if stages[number].is_bulky and performance.cache_sized_pieces:
                    is_frozen = number < self.prefix_stages
                    stage_fn = _row_by_row(stages[number].modules[0], is_frozen)
                x = self._rematerialised(stage_fn, context.child(number))(x)
        return x

    def _block_kind(self, prefix: str) -> dict[str, bool]:
        """Whether each of a block's layers is frozen. Blocks of one kind can share a loop."""
        layers = (name for name in self._all_shapes if name.startswith(prefix))
        return {name.removeprefix(prefix): name in self.frozen for name in layers}

    def _rematerialised(self, apply: Any, *arguments: Any) -> Any:
        def applied(x: Array) -> Array:
            return apply(x, *arguments)

        return jax.checkpoint(applied) if self._tuning.remat else applied

    def _product_operations(self, name: str) -> int:
        """For one position: forward, backward to the input, and backward to a trained weight."""
        in_stage = (i for i, layers in enumerate(self._layers_of_stages) if name in layers)
        is_in_prefix = next(in_stage, self.prefix_stages) < self.prefix_stages
        passes = 1 if is_in_prefix else 2 if name in self.frozen else 3
        return 2 * passes * self._all_shapes[name].size if name in self.weight_shapes else 0

    def _check_weights(self) -> None:
        for name, wanted in self.weight_shapes.items():
            found = self.checkpoint.weights.get(name)
            if found is None or found.shape != wanted.shape:
                raise UsageError(
                    f"The weights of {self.checkpoint.source.name} do not fit its {CONFIG}: {name} "
                    f"is {'missing' if found is None else found.shape}, not {wanted.shape}."
                )


def _whole_blocks(stages: Sequence[Stage], blocks: Sequence[Any], numbers: range) -> dict[int, int]:
    """From a stage's number to its block's, for the blocks that lie wholly within `numbers`."""
    number_of = {id(stage.modules[0]): number for number, stage in enumerate(stages)}
    found: dict[int, int] = {}
    for place, block in enumerate(blocks):
        own = [number_of[id(stage.modules[0])] for stage in block.stages()]
        if own[0] in numbers and own[-1] in numbers:
            found |= dict.fromkeys(own, place)
    return found


def _apply_block(context: Context, first_stage: int, block: Any, x: Array, place: Array) -> Array:
    stages = block.stages()
    for offset, stage in enumerate(stages):
        x = stage.apply(x, context.child(first_stage + place * len(stages) + offset))
    return x


def _row_by_row(module: nnx.Module, is_frozen: bool) -> Callable[[Array, Context], Array]:
    """For a stage without dropout. Where it needs no gradient, clients take their turns too."""
    graph, state = nnx.split(module)
    # Convolutions transpose their weights. This way that is done once, and not for every row.
    state = jax.lax.optimization_barrier(jax.tree.map(jnp.transpose, state))

    # The weights are an argument: inside a loop, `sequential_vmap` cannot close over them.
    def each(state: Any, *rows: Array) -> Array:
        def one(row: tuple[Array, Array, Array]) -> Array:
            x, frames, real = (part[None] for part in row)
            apply: Any = nnx.merge(graph, jax.tree.map(jnp.transpose, state))
            return apply(x, Context(frames, real))[0]

        return jax.lax.map(one, rows)

    in_turn = jax.custom_batching.sequential_vmap(each) if is_frozen else each
    return lambda x, context: in_turn(state, x, context.frames, context.real)
