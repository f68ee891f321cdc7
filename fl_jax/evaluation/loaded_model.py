"""A stored model on the devices, ready to transcribe."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError, users_mistake
from fl_jax.evaluation.decoding.decoder import Decoder, beam_search, from_logits
from fl_jax.execution.compile_cache import use_compile_cache
from fl_jax.execution.placement import Placement
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.models.speech_model import SpeechModel
from fl_jax.progress import progress_bar
from fl_jax.runs.sources.model_source import ModelSource, Weights
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.runs.stored_run import TrainedRun
from fl_jax.speech.decoding.beam_search import Beam, chosen_beam
from fl_jax.speech.features.front_end import SAMPLE_RATE
from fl_jax.trees.layers import from_named_leaves

log = logging.getLogger(__name__)

Clip = TypeVar("Clip")

_CLIPS_AT_ONCE = 256
_SAMPLES_AT_ONCE = 600 * SAMPLE_RATE


def load_model(
    model: str | Path,
    *,
    language: str | None = None,
    beam: int | None = None,
    lm: str | Path | None = None,
    lm_weight: float | None = None,
    word_bonus: float | None = None,
) -> "LoadedModel":
    """Opens a run, an export, a folder of transformers or PEFT, or hf:ORG/NAME[@REVISION].

    Args:
      model: Any of those.
      language: For Whisper or MMS, by any usual code or name.
      beam: For a CTC model, the width of a beam search. With neither this nor `lm`, it is greedy.
      lm: An ARPA or binary KenLM model of words, letters or pieces. No ε covers it.
      lm_weight: The factor on its log-probability.
      word_bonus: What each word adds to a path's score.

    Raises:
      UsageError: There is no such model, or it is of a kind that is not supported.
    """
    search = chosen_beam(beam, lm, lm_weight, word_bonus)
    return LoadedModel(place(StoredModel(model), search, language)[1])


class OnDevices(NamedTuple):
    decoder: Decoder
    params: PyTree

    @classmethod
    def of(
        cls,
        content: ModelSource,
        name: str,
        placement: Placement,
        beam: Beam | None = None,
        *,
        is_private: bool = False,
    ) -> Self:
        """Without a `beam`, decoding is greedy."""
        with users_mistake(f"{name}: "):
            model = content.for_inference()
        decoder = Decoder(
            model, placement, beam_search(model, beam) if beam else None, is_private=is_private
        )
        return cls(decoder, placement.place(arranged(model, content.weights)))

    def hypotheses(
        self, utterances: Utterances, run: TrainedRun | None = None, label: str = "utterances"
    ) -> list[str]:
        """If it is the model of a `run`, that run's clients keep their local layers."""

        def weights(model_of: Callable[[], ModelSource]) -> PyTree:
            return arranged(self.decoder.model, model_of().weights)

        models = run.personal_models(utterances.speakers) if run else {}
        own = {speaker: functools.partial(weights, x) for speaker, x in models.items()}
        total = len(self.decoder.placement.own_share(range(len(utterances))))
        with progress_bar(label) as show:
            done = itertools.count(1)
            return self.decoder.of_split(
                self.params, utterances, own, lambda: show(next(done), total)
            )


def arranged(model: SpeechModel, weights: Weights) -> PyTree:
    """Weights by name, as the model takes them."""
    return model.for_round(from_named_leaves(model.weight_shapes, weights))


def place(
    stored: StoredModel, beam: Beam | None, language: str | None, usual_language: str | None = None
) -> tuple[ModelSource, OnDevices]:
    """On all devices. `language` is the one that the user asked for, and the other a corpus's."""
    stored.require_unaltered()
    use_compile_cache()
    content = as_stored = stored.content()
    if told := language or usual_language:
        content = content.in_language(told, is_asked=bool(language))
    if language and content is as_stored:
        log.warning("%s knows only one language, so --language changes nothing.", stored.name)
    if beam and beam.lm and stored.speaker_uses():
        log.warning("The ε of %s does not cover the language model.", stored.name)
    return content, OnDevices.of(content, stored.name, Placement.on_first(None), beam)


class LoadedModel:
    """A clip is a float array of mono audio at 16 kHz, with full scale at ±1."""

    def __init__(self, placed: OnDevices) -> None:
        self._decoder, self._params = placed

    def transcribe(self, clips: Iterable[ArrayLike]) -> list[str]:
        """One transcript for each clip, of any length."""
        batches = in_batches(clips, np.size)
        return [text for batch in batches for text in self._decode(self._decoder, batch)]

    def logits(self, clip: ArrayLike) -> Float[np.ndarray, "frames tokens"]:
        """A CTC model's scores for each token in each frame of its output, before the softmax."""
        return self._decode(self._logits, [clip])[0]

    def _decode(self, decoder: Decoder, clips: list[ArrayLike]) -> list[Any]:
        features = dict(enumerate(map(self._features, clips)))
        return decoder(self._params, [len(x) for x in features.values()], lambda _: features)

    @functools.cached_property
    def _logits(self) -> Decoder:
        model, placement = self._decoder.model, self._decoder.placement
        if not isinstance(model, CtcTraining):
            raise UsageError("Only a CTC model has logits for each frame. Use `transcribe`.")
        return Decoder(model, placement, from_logits(model, np.asarray))

    def _features(self, clip: ArrayLike) -> np.ndarray:
        audio = np.asarray(clip)
        if audio.ndim != 1 or not jnp.issubdtype(audio.dtype, jnp.floating):
            raise UsageError(
                f"A clip is one row of floats, and this is {audio.dtype} of shape {audio.shape}. "
                "`transcribe` takes a list of clips, and `logits` one clip."
            )
        if not np.isfinite(audio).all():
            raise UsageError("A clip has samples that are NaN or infinite.")
        return self._decoder.model.front_end(audio.astype(np.float32))


def in_batches(clips: Iterable[Clip], samples: Callable[[Clip], int]) -> Iterator[list[Clip]]:
    """Enough at a time to fill the devices, and so few that memory stays flat."""
    batch, held = [], 0
    for clip in clips:
        batch.append(clip)
        held += samples(clip)
        if len(batch) == _CLIPS_AT_ONCE or held >= _SAMPLES_AT_ONCE:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch
