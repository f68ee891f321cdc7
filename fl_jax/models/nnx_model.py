"""What the models share that are written in Flax NNX, and begin with random weights."""

from collections.abc import Callable

from flax import nnx
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from fl_jax.models.selection import Selection
from fl_jax.models.speech_model import RowLengths, SpeechModel
from fl_jax.speech.batch import Batch, Timeline
from fl_jax.speech.features.front_end import FrontEnd
from fl_jax.speech.tokenizer import Tokenizer
from fl_jax.trees.layers import layer_names


class NnxModel(SpeechModel):
    """`build(rngs)` makes its module."""

    tokenizer: Tokenizer
    # Attention's memory grows with the square of a row, so audio past 61 s is decoded in pieces.
    row_lengths = RowLengths(shortest=64, longest=2048, at_once_on_cpu=2048, overlap=64)

    def __init__(
        self,
        build: Callable[[nnx.Rngs], nnx.Module],
        front_end: FrontEnd,
        tokenizer: Tokenizer,
        selection: Selection | None,
    ) -> None:
        self._build, self.front_end, self.tokenizer = build, front_end, tokenizer
        self._graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
        if others := [path for path, x in nnx.to_flat_state(state) if not isinstance(x, nnx.Param)]:
            raise ValueError(
                f"{'.'.join(map(str, others[0]))} is not an nnx.Param. Running statistics would "
                "bypass clipping, and randomness must come from the `key` argument."
            )
        self.weight_shapes: PyTree = nnx.to_pure_dict(state)
        self.frozen = selection.frozen(layer_names(self.weight_shapes)) if selection else ()

    def init(self, key: PRNGKeyArray) -> PyTree:
        return nnx.to_pure_dict(nnx.state(self._build(nnx.Rngs(key))))

    def real(self, batch: Batch) -> Bool[Array, "rows positions"]:
        return self.timeline(batch).real

    def timeline(self, batch: Batch) -> Timeline:
        return Timeline.of(batch, self.front_end.stride)
