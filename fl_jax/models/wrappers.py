"""The paper's recogniser or a user's own, with adapters or with features made on the devices."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.models import adapters
from fl_jax.models.selection import Selection
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Batch
from fl_jax.speech.features.front_end import FrontEnd
from fl_jax.speech.features.log_mel import Hops, with_log_mels
from fl_jax.trees.layers import from_named_leaves, named_leaves


class AdaptedModel:
    """A `SpeechModel` whose weights are {name: array}. In all else it is the plain one.

    Each step merges the adapters into the kernels, so the plain model need not know of them.
    """

    def __init__(
        self,
        plain: SpeechModel,
        lora: adapters.Lora,
        selection: Selection,
        rng: np.random.Generator,
    ) -> None:
        self._plain, shapes = plain, named_leaves(plain.weight_shapes)
        matrices = {n: x.shape for n, x in shapes.items() if n.endswith(".kernel") and x.ndim == 2}
        self._factors = lora.factors(matrices, rng)
        self.weight_shapes = shapes | jax.eval_shape(lambda: self._factors)
        self.frozen = selection.frozen(sorted(self.weight_shapes))

    @property
    def made_from(self) -> object:
        return self._plain, self.weight_shapes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def init(self, key: PRNGKeyArray) -> PyTree:
        return named_leaves(self._plain.init(key)) | self._factors

    def for_round(self, params: PyTree) -> PyTree:
        return params

    def loss(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Array, dict[str, Array]]:
        return self._plain.loss(self._merged(params), batch, key)

    def best_tokens(self, params: PyTree, batch: Batch) -> Array:
        return self._plain.best_tokens(self._merged(params), batch)

    def _merged(self, params: Mapping[str, Array]) -> PyTree:
        return from_named_leaves(self._plain.weight_shapes, adapters.merged(params))


class WithDeviceFeatures:
    """A `SpeechModel` of log-mels whose loss takes samples. It is not for decoding."""

    def __init__(self, model: SpeechModel) -> None:
        self._model = model
        self.front_end: FrontEnd = Hops(model.front_end.stride)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def loss(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Array, dict[str, Array]]:
        return self._model.loss(params, with_log_mels(batch, self.front_end.stride), key)
