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
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from fl_jax.errors import UsageError
from fl_jax.models import adapters, fused_attention
from fl_jax.models.pretrained.attention import Attention
from fl_jax.models.pretrained.checkpoint import CONFIG, Checkpoint, shareable
from fl_jax.models.pretrained.layers import PRODUCT, WIDE_PRODUCT, Context, Linear
from fl_jax.models.selection import Selection
from fl_jax.models.speech_model import SpeechModel
from fl_jax.performance import traced_performance
from fl_jax.speech.augment import SpecAugment
from fl_jax.speech.batch import Batch, Shape, Timeline
from fl_jax.speech.draws import Seeds
from fl_jax.speech.features.front_end import FrontEnd
from fl_jax.speech.features.stored_features import StoredFeatures
from fl_jax.trees.layers import from_named_leaves, named_leaves

Weights = Mapping[str, Any]
# (a block, its input, its number) -> its output
BlockFn = Callable[[Any, Array, Array], Array]

# The MLPs' products take four times what the blocks' inputs do. Past this, they are computed again.
_MOST_INPUT_BYTES = 1.5e9


@dataclasses.dataclass(frozen=True)
class Tuning:
    """How a checkpoint is trained.

    Attributes:
      selection: None where nothing is trained.
      dropout: On each branch's output, after the prefix.
      blank_bonus, temperature: As `softened` takes them.
    """

    selection: Selection | None = dataclasses.field(default_factory=Selection)
    dropout: float = 0.0
    dtype: str = "float32"
    remat: bool = False
    fused_attention: bool = False
    blank_bonus: float = 0.0
    temperature: float = 1.0
    augment: SpecAugment | None = None


class PretrainedModel(SpeechModel):
    """Its weights are {name: array}. `network` has `stages()`, and holds shapes alone."""

    _never_trained: tuple[str, ...]  # The endings of those layers' names.
    _stages_before_masks = 0  # Those of SpecAugment.

    def __init__(
        self, checkpoint: Checkpoint, network: Any, front_end: FrontEnd, tuning: Tuning
    ) -> None:
        self.checkpoint, self.front_end, self._tuning = checkpoint, front_end, tuning
        self.blank_bonus, self.temperature = tuning.blank_bonus, tuning.temperature
        modules = {".".join(map(str, path)): x for path, x in nnx.iter_modules(network)}
        self.matrices: dict[str, tuple[int, int]] = {}
        self._factors = {f"{name}.weight" for name, x in modules.items() if isinstance(x, Linear)}
        for name, module in modules.items():
            if type(module) is Linear:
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
        never = [name for name in names if name.endswith(self._never_trained)]
        self.frozen = tuning.selection.frozen(names, never) if tuning.selection else tuple(names)

        name_of, stages = {id(module): name for name, module in modules.items()}, network.stages()
        in_stages = [tuple(f"{name_of[id(x)]}." for x in stage.modules) for stage in stages]
        self._layers_of_stages = [[n for n in names if n.startswith(own)] for own in in_stages]
        is_trained = [not set(own) <= set(self.frozen) for own in self._layers_of_stages]
        self.prefix_stages = [*is_trained, True].index(True)
        if tuning.augment:
            self.prefix_stages = min(self.prefix_stages, self._stages_before_masks)
        self._first_stage = self._stored_width = 0  # Until `after_prefix`.
        if self.prefix_stages and stages[self.prefix_stages - 1].is_cheap:
            self.prefix_stages -= 1  # So runs share a cache, whether or not they train that stage.

    @abc.abstractmethod
    def _products_per_position(self, name: str) -> int:
        """How often this layer is a factor in a matrix product, for each position of audio."""

    @abc.abstractmethod
    def _marks_of_features(self, batch: Batch) -> Shaped[Array, "rows positions"]:
        """What the later stages need to know of the front end's output: where it is real."""

    @property
    def made_from(self) -> object:
        """All that a trace sees of it. The weights are arguments, and a cache's folder is not."""
        settings = (self.checkpoint.config, self.checkpoint.preprocessor, self._tuning)
        return settings, self._all_shapes, self.frozen, self._first_stage

    def init(self, key: PRNGKeyArray) -> dict[str, np.ndarray]:
        return {name: self.checkpoint.weights[name] for name in self.weight_shapes}

    def for_round(self, params: Weights) -> Weights:
        """Frozen matrices are converted here once, and not in every step."""
        fixed, dtype = self._factors.intersection(self.frozen), jnp.dtype(self._tuning.dtype)

        def converted(x: Any) -> Any:
            is_copied_on_host = isinstance(x, np.ndarray) and x.dtype != dtype
            return shareable(x, dtype) if is_copied_on_host else x.astype(dtype, copy=False)

        return {name: converted(x) if name in fixed else x for name, x in params.items()}

    def require_independence_of_padding(self) -> None:
        """It is built that way, and its tests hold it to that."""

    def step_operations(self, rows: int, positions: int) -> float:
        total = 0
        for name, layer in self.weight_shapes.items():
            if count := self._products_per_position(name):
                operations = 2 * count * self._passes(name) * layer.size
                total += operations
                if name.endswith(("q_proj.weight", "linear_q.weight")):  # Attention's own two.
                    total += 2 * count * positions * operations // layer.shape[0]
        return rows * positions * total

    def real(self, batch: Batch) -> Bool[Array, "rows positions"]:
        """The positions of the encoder's output that are not padding."""
        return self._marks(batch) > 0

    def prefix_weights(self) -> dict[str, np.ndarray]:
        stages = self._layers_of_stages[: self.prefix_stages]
        return {name: self.checkpoint.weights[name] for layers in stages for name in layers}

    def prefix_digest(self) -> str:
        """It stands for all that the prefix's output depends on, but the audio."""
        config = self.checkpoint.encoder_config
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
        marks = self._marks(batch)
        x = self._prefix_output(params, batch).reshape(*marks.shape, -1)
        return jnp.concatenate([x, marks[..., None]], axis=-1, dtype=StoredFeatures.dtype)

    def after_prefix(self, folder: Path) -> Self:
        rest, behind, positions = copy.copy(self), self.prefix_weights(), self.row_lengths.shortest
        row = Batch.outline(Shape(1, positions, slots=1, labels=0), self.front_end)
        output = jax.eval_shape(self._prefix_output, self.weight_shapes, row)
        rest._first_stage, rest._stored_width = self.prefix_stages, output.shape[-1]
        channels = output.size // positions + 1
        rest.front_end = StoredFeatures(self.front_end, channels, folder)
        rest.weight_shapes = {k: x for k, x in self.weight_shapes.items() if k not in behind}
        rest.frozen = tuple(name for name in self.frozen if name not in behind)
        return rest

    def _prefix_output(self, params: Weights, batch: Batch) -> Array:
        return self._encode(self._network(params), batch, None, until=self.prefix_stages)

    def _marks(self, batch: Batch) -> Shaped[Array, "rows positions"]:
        return batch.features[..., -1] if self._first_stage else self._marks_of_features(batch)

    def _network(self, params: Weights) -> Any:
        """Stages that will not run keep their shapes, in place of weights."""
        weights = self._all_shapes | {name: jnp.asarray(x) for name, x in params.items()}
        return nnx.merge(self._graph, from_named_leaves(self._tree, weights))

    def _encode(
        self, network: Any, batch: Batch, key: PRNGKeyArray | None, until: int | None = None
    ) -> Array:
        """The output of the stages."""
        x = jnp.asarray(batch.features, self._tuning.dtype)
        if self._first_stage:
            x = x[..., :-1].reshape(len(x), -1, self._stored_width)
        plain = training = self._context(batch)
        if key is not None and self._tuning.dropout:
            seeds = Seeds.of(key, Timeline.of(batch, self.front_end.stride)).dropout
            training = plain._replace(dropout=self._tuning.dropout, seeds=seeds)
        cut, end = self.prefix_stages, len(network.stages()[:until])
        x = self._run_stages(network, range(self._first_stage, cut), x, plain)
        if key is not None and (augment := self._tuning.augment):
            x = self._run_stages(network, range(cut, self._stages_before_masks), x, training)
            cut = self._stages_before_masks
            x = augment.of_rows(x, *self._extent_of_masks(batch), batch.numbers, key)
        return self._run_stages(network, range(cut, end), x, training)

    def _extent_of_masks(self, batch: Batch) -> tuple[Int[Array, " rows"], int]:
        """Where SpecAugment masks: each row's real steps, and the frames of 10 ms in a step."""
        return jnp.asarray(batch.frames[:, 0]), 1

    def _context(self, batch: Batch) -> Context:
        frames, real = jnp.asarray(batch.frames[:, 0]), jnp.asarray(self.real(batch))
        return Context(frames, real, is_fused=self._tuning.fused_attention)

    def _run_stages(self, network: Any, numbers: range, x: Array, context: Context) -> Array:
        """An accelerator loops over whole blocks. A CPU would spend its time slicing weights."""
        stages, blocks, performance = network.stages(), network.encoder.layers, traced_performance()
        first = [stage.modules for stage in stages].index(blocks[0].stages()[0].modules)
        each = len(blocks[0].stages())

        def singly(start: int, stop: int, x: Array) -> Array:
            for number in range(start, stop):
                apply = stages[number].apply
                if stages[number].is_bulky and performance.cache_sized_pieces:
                    apply = _row_by_row(stages[number].modules[0], number < self.prefix_stages)
                x = self._rematerialised(apply, context.child(number))(x)
            return x

        def apply_block(block: Any, x: Array, number: Any, *, remat: bool = False) -> Array:
            for offset, stage in enumerate(block.stages()):
                own = context.child(first + number * each + offset)
                x = self._rematerialised(stage.apply, own)(x) if remat else stage.apply(x, own)
            return x

        starts = [first + number * each for number in range(len(blocks))]
        whole = [n for n, at in enumerate(starts) if numbers.start <= at <= numbers.stop - each]
        if not whole:
            return singly(numbers.start, numbers.stop, x)
        x = singly(numbers.start, starts[whole[0]], x)
        if performance.loop_over_like_blocks:
            x = self._in_loops(network, "encoder", whole, apply_block, x)
        else:
            traced_once = jax.jit(functools.partial(apply_block, remat=self._tuning.remat))
            for number in whole:
                x = traced_once(blocks[number], x, number)
        return singly(starts[whole[-1]] + each, numbers.stop, x)

    def _in_loops(
        self, network: Any, side: str, numbers: Sequence[int], apply: BlockFn, x: Array
    ) -> Array:
        """Blocks that are frozen alike share a loop, which has a gradient for all or for none."""

        def frozen_in(number: int) -> dict[str, bool]:
            prefix = f"{side}.layers.{number}."
            layers = (name for name in self._all_shapes if name.startswith(prefix))
            return {name.removeprefix(prefix): name in self.frozen for name in layers}

        for _, alike in itertools.groupby(numbers, key=frozen_in):
            blocks = {number: getattr(network, side).layers[number] for number in alike}
            x = _loop_over(blocks, apply, x, remat=self._tuning.remat)
        return x

    def _rematerialised(self, apply: Any, *arguments: Any) -> Any:
        def applied(x: Array) -> Array:
            return apply(x, *arguments)

        return jax.checkpoint(applied) if self._tuning.remat else applied

    def _passes(self, name: str) -> int:
        """Forward, backward to the input, and backward to a trained weight."""
        if any(name in layers for layers in self._layers_of_stages[: self.prefix_stages]):
            return 1
        return 2 if name in self.frozen else 3

    def _check_weights(self) -> None:
        for name, wanted in self.weight_shapes.items():
            found = self.checkpoint.weights.get(name)
            if found is None or found.shape != wanted.shape:
                raise UsageError(
                    f"The weights of {self.checkpoint.source.name} do not fit its {CONFIG}: {name} "
                    f"is {'missing' if found is None else found.shape}, not {wanted.shape}."
                )


def _loop_over(blocks: Mapping[int, Any], apply: BlockFn, x: Array, *, remat: bool) -> Array:
    """One loop, which an accelerator compiles once however many blocks it has.

    The backward pass keeps only the products with weights, or with `remat` only each block's
    input. Attention's scores are computed again: Whisper's would take most of a GPU's memory.
    """

    def stacked(*tensors: Array) -> Array:
        """A matrix is used in the input's type, so this copy serves as its conversion too."""
        stack = jnp.stack(tensors)
        return stack.astype(x.dtype) if tensors[0].ndim > 1 else stack

    def turn(x: Array, block_and_number: tuple[Any, Array]) -> tuple[Array, None]:
        block, number = block_and_number
        return apply(block, x, number), None

    has_room = len(blocks) * x.nbytes <= _MOST_INPUT_BYTES
    kept = [] if remat else [PRODUCT, WIDE_PRODUCT] if has_room else [PRODUCT]
    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    each = (jax.tree.map(stacked, *blocks.values()), jnp.array(list(blocks)))
    return jax.lax.scan(jax.checkpoint(turn, policy=policy, prevent_cse=False), x, each)[0]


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
