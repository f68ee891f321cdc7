"""Training with the features computed on the devices."""

from typing import Any

from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Batch
from fl_jax.speech.features.device_log_mel import Hops, with_log_mels


class WithDeviceFeatures:
    """A `SpeechModel` of log-mels whose loss takes samples. It is not for decoding."""

    def __init__(self, model: SpeechModel) -> None:
        self._model, self.front_end = model, Hops(model.front_end.stride)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def loss(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Array, dict[str, Array]]:
        return self._model.loss(params, with_log_mels(batch, self.front_end.stride), key)
