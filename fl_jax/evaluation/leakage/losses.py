"""Each speaker's loss under a run's trained model, and under the model that it began from."""

import dataclasses
import functools

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from fl_jax.config.parts.limits import learnable
from fl_jax.config.settings import Limits
from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.evaluation.decoding.batching import RowMapper
from fl_jax.evaluation.on_devices import arranged
from fl_jax.execution.placement import Placement
from fl_jax.progress import progress_bar
from fl_jax.runs.sources.model_source import ModelSource
from fl_jax.speech.batch import Batch


class SpeakerLosses:
    """For any weights that fit the network of `content`."""

    def __init__(self, content: ModelSource, limits: Limits, placement: Placement) -> None:
        model = self._model = content.for_inference()
        front_end, self._placement = model.front_end, placement
        # A loss cannot be taken in pieces, so an utterance must fit one row.
        row_seconds = model.row_lengths.longest * front_end.stride / front_end.frames_per_second
        self._limits = dataclasses.replace(limits, seconds=min(limits.seconds, row_seconds))

        def row_losses(params: PyTree, batch: Batch) -> Float[Array, "rows 1"]:
            alone = jax.tree.map(lambda x: x[:, None], batch)
            return jax.vmap(lambda row: model.loss(params, row, None)[0])(alone)[:, None]

        self._row_losses = RowMapper(row_losses, model, placement)

    def __call__(
        self, content: ModelSource, speech: Utterances, label: str = "utterances"
    ) -> Float[np.ndarray, " speakers"]:
        """The loss per token of each speaker who has an utterance that a run would train on."""
        front_end, targets = self._model.front_end, learnable(speech, self._model, self._limits)
        if not targets:
            raise UsageError("All of these speakers' utterances are past the run's `limits`.")
        frames = {index: int(front_end.frame_count(speech.samples[index])) for index in targets}
        params = self._placement.replicate(arranged(self._model, content.weights))
        read = functools.partial(speech.features, front_end)
        losses, tokens = np.zeros((2, len(speech.speakers)))
        with progress_bar(label) as show:
            each = self._row_losses(params, frames, read, targets)
            for done, (index, (loss,)) in enumerate(each, start=1):
                losses[speech.speaker_index[index]] += loss
                tokens[speech.speaker_index[index]] += len(targets[index])
                show(done, len(targets))
        if not np.isfinite(losses).all():
            raise UsageError("The model has diverged: its loss is not finite.")
        return losses[tokens > 0] / tokens[tokens > 0]
